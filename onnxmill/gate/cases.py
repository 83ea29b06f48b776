"""Chooses the rows that each graph is given: prompts, probes past boundaries, and short rows."""

from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest

from onnxmill.artifact import ModelSpec
from onnxmill.config.gate import GateSettings
from onnxmill.gate.traces import PROBE, TEXT, Case, Trace

_PROBE_TOKENS = 32
# How far past a window a probe goes, so that enough keys are hidden to matter. With Phi-3-small's
# blocks of 64, this reaches each of its eight vertical patterns.
_WINDOW_MARGIN = 512
# A prompt that the engine prefills in three calls or more, carrying a state from each to the next.
_STATE_PROMPT = 600
_SHORT_ROWS = 4
_SHORT_ROW_TOKENS = 96
_SHORT_ROW_POSITIONS = 32
_SHORT_POSITIONS = _SHORT_ROWS * _SHORT_ROW_POSITIONS
SHORT_TOKENS = _SHORT_ROWS * _SHORT_ROW_TOKENS
_TEXT_TOKENS = (16, 512)


def logit_bytes(positions: int, graphs: int, vocab_size: int) -> int:
    """On disk, in float32: ours on both kinds of kernels, and PyTorch's."""
    return 4 * 3 * (positions + _SHORT_POSITIONS * graphs) * vocab_size


def prompt_cases(
    prompts: list[tuple[str, str, list[int]]], spec: ModelSpec, settings: GateSettings
) -> list[Case]:
    """Share the positions among (name, kind, token ids), cutting prompts that would not fit.

    The first half get longer answers, so that rows leave the batch while others go on.
    """
    longest = min(spec.context_length, settings.max_length)
    share = -(-settings.positions // len(prompts))
    cases = []
    for index, (name, kind, token_ids) in enumerate(prompts):
        spread = share // 4 if 2 * index < len(prompts) else -(share // 4)
        new_tokens = min(share + spread, longest * 3 // 4)
        cases.append(Case(name, kind, token_ids[: longest - new_tokens], new_tokens))
    return cases


def probe_cases(
    filler: Callable[[int], list[int]], spec: ModelSpec, settings: GateSettings
) -> tuple[list[Case], list[str]]:
    """Rows that pass each boundary within the context, and a note on every such boundary.

    A long row is the gate's greatest cost, so one that passes several boundaries serves them all.
    """
    longest = min(spec.context_length, settings.max_length)
    boundaries = {
        "RoPE switch": spec.rope_switch,
        "sliding window": spec.sliding_window,
        "sparse window": spec.sparse_window,
        "growth of queries": spec.query_period,
    }
    probes: list[Case] = []
    notes = []
    for name, boundary in boundaries.items():
        # The last token generated is never fed back, so a row must have two beyond the boundary.
        if boundary is None or boundary + 2 > spec.context_length:
            continue
        if boundary + 2 > longest:
            notes.append(
                f"The {name} at {boundary:,} tokens was not probed. To probe it, put "
                f"`gate: {{max_length: {boundary + _WINDOW_MARGIN + _PROBE_TOKENS}}}` in a recipe."
            )
            continue
        if name == "RoPE switch":
            # The answer crosses the switch, so the cache has to be rebuilt on the way.
            start = max(boundary - _PROBE_TOKENS // 2, 1)
            end = min(start + _PROBE_TOKENS, longest)
        else:
            # The prompt crosses the window, so prefill and decoding both have to honour it.
            end = min(boundary + min(boundary, _WINDOW_MARGIN) + _PROBE_TOKENS, longest)
            start = max(end - _PROBE_TOKENS, boundary + 1)
        if _reach(probes) < end:
            probes.append(Case(f"probe/{name}", PROBE, filler(start), end - start))
        notes.append(f"The {name} at {boundary:,} tokens was probed to {_reach(probes):,}.")
    if spec.state_shapes:
        end = min(_STATE_PROMPT + _PROBE_TOKENS, longest)
        start = max(end - _PROBE_TOKENS, 1)
        if _reach(probes) < end:
            probes.append(Case("probe/state", PROBE, filler(start), end - start))
        notes.append(f"The layers' states were probed to {_reach(probes):,} tokens.")
    return probes, notes


def _reach(probes: list[Case]) -> int:
    return max((len(probe.prompt) + probe.new_tokens for probe in probes), default=0)


def text_case(filler: Callable[[int], list[int]], spec: ModelSpec, settings: GateSettings) -> Case:
    """A row for perplexity. On its own answers, the artifact would always seem the better."""
    wanted = text_tokens(settings)
    first, *rest = filler(
        min(wanted, spec.context_length - 1, settings.max_length, spec.rope_switch or wanted)
    )
    return Case("text", TEXT, [first], len(rest) + 1, rest)


def text_tokens(settings: GateSettings) -> int:
    fewest, most = _TEXT_TOKENS
    return min(max(settings.positions // 4, fewest), most)


def short_cases(generated: list[Trace], spec: ModelSpec) -> list[Case]:
    """Beginnings of generated rows, for the other graphs; PyTorch scores them at no extra cost.

    Their lengths differ and leave room for padding, and none reaches the RoPE switch.
    """
    width = min(_SHORT_ROW_TOKENS, spec.context_length, spec.rope_switch or _SHORT_ROW_TOKENS)
    by_kind: dict[str, list[Trace]] = {}
    for trace in generated:
        if trace.kind not in (PROBE, TEXT):
            by_kind.setdefault(trace.kind, []).append(trace)
    varied = [trace for turn in zip_longest(*by_kind.values()) for trace in turn if trace]

    rows = [
        replace(trace, tokens=trace.tokens[: max(width - 1 - index, 1)])
        for index, trace in enumerate(varied[:_SHORT_ROWS])
    ]
    scored = min(_SHORT_ROW_POSITIONS, *(max(len(row.tokens) - 1, 1) for row in rows))
    cases = []
    for row in rows:
        split = len(row.tokens) - scored + 1
        cases.append(Case(row.name, row.kind, row.tokens[:split], scored, row.tokens[split:]))
    return cases
