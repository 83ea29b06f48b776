"""The gate: run every graph of an artifact, let PyTorch score the same tokens, and judge.

Each graph, and then PyTorch, runs alone in a child process, so that peak memory is the largest of
them rather than their sum.
"""

import logging
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from math import inf
from pathlib import Path
from typing import Protocol

from onnxmill.artifact import ENGINE_GRAPH, GENAI_GRAPH, LOGITS_GRAPH, OPTIMUM_GRAPH, ModelSpec
from onnxmill.config.gate import GateLimits, GateSettings
from onnxmill.config.runtime import KernelPath
from onnxmill.engine.devices.finding import Device
from onnxmill.engine.limits import choose_limits
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.gate import answers, metrics, ties, verdict
from onnxmill.gate.cases import (
    SHORT_TOKENS,
    logit_bytes,
    probe_cases,
    prompt_cases,
    short_cases,
    text_case,
)
from onnxmill.gate.engine_graph import follow, run_engine
from onnxmill.gate.figures import ON_TARGET, OUR_KERNELS, LayerDeviation, Perplexity
from onnxmill.gate.kept_reference import KeptReference, SourceIdentity
from onnxmill.gate.layers import layers_graph, measure_layers
from onnxmill.gate.metrics import TraceDistances, UnscorableError
from onnxmill.gate.passes import Pass, ReferencePlan, Tie
from onnxmill.gate.plain_graphs import run_genai_graph, run_logits_graph
from onnxmill.gate.prompts import GatePrompt, choose_prompts, filler
from onnxmill.gate.reference import check_transformers, runs_remote_code
from onnxmill.gate.reference.scoring import ReferenceFindings, rerun_reference, run_reference
from onnxmill.gate.report import Report
from onnxmill.gate.target import find_target
from onnxmill.gate.traces import PROBE, TEXT, Case, Trace
from onnxmill.graph.read_back import UnknownGraphError, read_back
from onnxmill.kernels.library import KernelsUnavailable, load_library
from onnxmill.progress import Progress, silent
from onnxmill.store.manifest import MANIFEST
from onnxmill.system.isolation import ChildDiedError, ChildFailedError, run_isolated
from onnxmill.system.resources import require_disk

logger = logging.getLogger(__name__)


class _GraphCheck(Protocol):
    def __call__(
        self, artifact: Path, cases: list[Case], out: Path, progress: Progress
    ) -> list[Trace]: ...


# The first of these graphs that an artifact has answers the prompts; the others get short rows.
_GRAPH_CHECKS: dict[str, _GraphCheck] = {
    ENGINE_GRAPH: run_engine,
    OPTIMUM_GRAPH: run_engine,
    GENAI_GRAPH: run_genai_graph,
    LOGITS_GRAPH: run_logits_graph,
}


def validate(
    artifact: Path,
    model: Path,
    settings: GateSettings,
    work: Path,
    *,
    prompts: list[GatePrompt] | None = None,
    trust_remote_code: bool = False,
    source: SourceIdentity | None = None,
    progress: Progress = silent,
) -> Report:
    """Compare the artifact with the Hugging Face folder `model`. A refusal is a report too.

    A caller that has already read the prompts that `settings` name passes them as `prompts`.
    With `source`, PyTorch's results are kept in the cache, or taken from it.
    """
    # Refuse what PyTorch cannot run before the long part.
    check_transformers(model)
    runs_remote_code(model, trust_remote_code)
    spec = ModelSpec.read(artifact)
    target, off_target = find_target(spec.provider, settings)
    tokenizer = Tokenizer(artifact)
    prompts = prompts or choose_prompts(settings)
    encoded = [(one.name, one.kind, one.encode(tokenizer, spec.vocab_size)) for one in prompts]
    cases = prompt_cases(encoded, spec, settings)
    fill = partial(filler, tokenizer)
    probes, notes = probe_cases(fill, spec, settings)
    notes += [off_target] if off_target else []
    rows = [*cases, *probes, text_case(fill, spec, settings)]
    # Judge by what will really be scored: a file may hold few prompts, or the context be short.
    scored = {"prompt_count": len(cases), "positions": sum(case.new_tokens for case in cases)}
    limits = settings.limits(spec.precision)

    def rerun(passes: list[Pass]) -> list[list[Tie]]:
        return run_isolated(rerun_reference, model, trust_remote_code, passes, progress=progress)

    def run(passes: list[Pass]) -> ReferenceFindings:
        arguments = (artifact, model, prompts, passes, trust_remote_code)
        return run_isolated(run_reference, *arguments, progress=progress)

    sizes = {file.name: file.stat().st_size for file in _model_files(artifact)}
    kept = KeptReference(source, rows, spec)
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gate-", dir=work) as folder, kept.opened():
        scratch = Path(folder)
        _check_room(artifact, scratch, spec, rows)
        traces, failures = _run_graphs(artifact, spec, target, kept.rows, scratch, progress)
        unchecked = _why_not_our_kernels(artifact, spec) if ENGINE_GRAPH in traces else []
        if ENGINE_GRAPH in traces and not unchecked:
            try:
                traces[OUR_KERNELS] = _follow(artifact, traces[ENGINE_GRAPH], scratch, progress)
            except (ChildFailedError, BadInputError) as error:
                failures.append(f"{OUR_KERNELS} failed: {error}")
        generated = next(iter(traces.values()), None) or _unanswered(cases, spec, scratch)
        short = [case.trace(scratch) for case in short_cases(generated, spec)]
        plan = ReferencePlan([*chain(*traces.values()), *short], spec.rope_switch, scratch)
        for trace in short:
            plan.keep_stream(trace)
        findings = kept.findings(plan.passes, run)
        scores, perplexity, unscorable = _score_graphs(traces, plan, spec, progress)
        generator = next(iter(traces), "")
        # Publishing needs room for a copy of the artifact.
        kept.keep(plan.passes, scores.get(generator, []), spare_disk=sum(sizes.values()))
        if spec.precision == "fp32" and any(findings.ties):
            suspects = _suspects(scores, plan, findings.ties, limits)
            settled = ties.settle(suspects, rerun, scratch, spec.masked_token_ids)
            nearest = (row.score for row in settled)
            scores = {graph: list(islice(nearest, len(own))) for graph, own in scores.items()}
            notes += ties.notes(settled)
        layers, unmeasured = _measure_layers(artifact, spec, short, plan, progress)
        shown = answered = [one for one in scores.get(generator, []) if one.trace.kind != PROBE]
        if borrowed := kept.borrowed(answered):
            try:
                again = partial(_generate, list(traces), target, artifact, scratch, progress)
                shown = answers.answered_again(answered, again)
            except (ChildFailedError, BadInputError) as error:
                failures.append(f"The sample answers failed: {error}")
                shown = []

    for warning in unchecked + findings.warnings:
        logger.warning("%s", warning)
    figures = {graph: metrics.summarize(of_graph) for graph, of_graph in scores.items()}
    breaches = {graph: verdict.breaches(graph, figures[graph], limits) for graph in figures}
    too_far = {graph: figures[graph] for graph in figures if breaches[graph]}
    peak = findings.peak_activation if spec.float_type == "float16" else None
    reasons = [
        *findings.tokenizer_faults,
        *failures,
        *unscorable,
        *chain(*breaches.values()),
        *(verdict.overflow(*peak) if peak else []),
    ]
    advice = verdict.advice(spec, too_far, limits, layers) if reasons else []
    if findings.tokenizer_faults:
        advice.append(verdict.TOKENIZER_REMEDY)
    if target and (not traces or set(too_far) == {ON_TARGET}):
        advice.append(verdict.TARGET_REMEDY)
    if not advice and (failures or unscorable):
        advice = [verdict.NO_LIMIT_HELPS]

    eos_ids = spec.eos_token_ids
    return Report(
        model_type=spec.model_type,
        precision=spec.precision,
        provider=spec.provider,
        device=target and target.name,
        software_adapter=bool(target and target.is_software),
        limits=limits,
        sizes=sizes,
        checkpoint_size=findings.checkpoint_size,
        reasons=reasons,
        advice=advice,
        loosened=settings.model_copy(update=scored).loosened(spec.precision),
        notes=notes + borrowed + unmeasured + unchecked + findings.warnings,
        graph_failed=bool(failures or unscorable),
        figures=figures.get(generator),
        graphs=figures,
        kinds=metrics.summarize_by_kind(scores.get(generator, [])),
        by_position=metrics.summarize_by_position(answered) if answered else [],
        perplexity=perplexity,
        endings=answers.endings(answered, eos_ids) if answered and not borrowed else None,
        samples=answers.samples(shown, tokenizer, eos_ids) if shown else [],
        borrowed_answers=bool(borrowed),
        layers=layers,
        tokenizer_cases=findings.tokenizer_cases,
        peak_activation=peak[0] if peak else None,
        reference=findings.description,
    )


def _unanswered(cases: list[Case], spec: ModelSpec, scratch: Path) -> list[Trace]:
    """If nothing could be generated, the prompts alone can still show what is at fault."""
    last_id = spec.vocab_size - 1  # A wrong tokenizer may go beyond it.
    return [
        Trace(
            case.name, case.kind, [min(token, last_id) for token in case.prompt] or [0], 0, scratch
        )
        for case in cases
    ]


def _model_files(artifact: Path) -> list[Path]:
    """A published version's folder also holds its manifest and reports."""
    return [file for file in sorted(artifact.iterdir()) if file.is_file() and file.name != MANIFEST]


def _check_room(artifact: Path, scratch: Path, spec: ModelSpec, cases: list[Case]) -> None:
    """Fail now on a small machine, which would otherwise look like a fault of the artifact."""
    choose_limits(spec, sum(file.stat().st_size for file in artifact.iterdir()))
    positions = sum(case.new_tokens for case in cases)
    # PyTorch's residual stream is at most 2 × heads × head size wide.
    stream = 4 * (spec.layers + 1) * SHORT_TOKENS * 2 * spec.heads * spec.head_size
    needed = logit_bytes(positions, len(spec.graphs), spec.vocab_size) + stream
    require_disk("The gate's logits need", needed, scratch.parent, "choose another --work-dir")


def _run_graphs(
    artifact: Path,
    spec: ModelSpec,
    target: Device | None,
    cases: list[Case],
    scratch: Path,
    progress: Progress,
) -> tuple[dict[str, list[Trace]], list[str]]:
    """Each graph's traces, the generating one first, and a reason for each graph that failed."""
    graphs = [graph for graph in _GRAPH_CHECKS if graph in spec.graphs]
    if set(spec.graphs) - set(graphs) or graphs in ([], [LOGITS_GRAPH]):
        return {}, [f"The gate cannot check an artifact with the graphs {list(spec.graphs)}."]

    traces: dict[str, list[Trace]] = {}
    failures = []
    if target:
        (out := scratch / ON_TARGET).mkdir()
        try:
            traces[ON_TARGET] = run_isolated(
                run_engine, artifact, cases, out, progress=progress, target=target
            )
        except (ChildFailedError, BadInputError) as error:
            return {}, [f"The engine failed on {target}: {error}"]
        except OnnxmillError as error:  # A full GPU or a crashed driver is no verdict.
            raise OnnxmillError(
                f"The gate could not run on {target}. {error} With `gate: {{on_target: never}}` "
                "in the recipe, it judges on the CPU."
            ) from error
    for graph in graphs:
        (scratch / graph).mkdir()
        rows = short_cases(next(iter(traces.values())), spec) if traces else cases
        try:
            traces[graph] = run_isolated(
                _GRAPH_CHECKS[graph], artifact, rows, scratch / graph, progress=progress
            )
        except (ChildFailedError, BadInputError) as error:
            failures.append(f"{graph} failed: {error}")
            if not traces:
                break
    return traces, failures


def _generate(
    ran: list[str],
    target: Device | None,
    artifact: Path,
    scratch: Path,
    progress: Progress,
    cases: list[Case],
) -> list[Trace]:
    """On our kernels if they `ran`, which load sooner and are faster on a few rows."""
    (out := scratch / "samples").mkdir()
    if ran[0] == GENAI_GRAPH:
        return run_isolated(run_genai_graph, artifact, cases, out, progress=progress)
    kernels: KernelPath = "onnxmill" if OUR_KERNELS in ran and not target else "stock"
    arguments = (artifact, cases, out)
    return run_isolated(
        run_engine, *arguments, progress=progress, kernels=kernels, target=target, slots=len(cases)
    )


def _why_not_our_kernels(artifact: Path, spec: ModelSpec) -> list[str]:
    try:
        load_library()
        read_back(artifact, spec)
    except (KernelsUnavailable, UnknownGraphError) as error:
        return [f"onnxmill's kernels were not checked, only the stock operators. {error}"]
    except BadInputError:
        pass  # The artifact is damaged, and loading it on our kernels will refuse it for that.
    return []


def _follow(artifact: Path, stock: list[Trace], scratch: Path, progress: Progress) -> list[Trace]:
    (out := scratch / OUR_KERNELS).mkdir()
    rows = [trace for trace in stock if trace.kind != TEXT]
    return run_isolated(follow, artifact, rows, "onnxmill", out, progress=progress)


def _score_graphs(
    traces: dict[str, list[Trace]], plan: ReferencePlan, spec: ModelSpec, progress: Progress
) -> tuple[dict[str, list[TraceDistances]], Perplexity | None, list[str]]:
    scores, perplexity, unscorable = {}, None, []
    masked = spec.masked_token_ids
    for done, (graph, of_graph) in enumerate(traces.items()):
        progress("Comparing logits", done, len(traces))
        try:
            scores[graph] = [
                metrics.score(trace, plan.expected(trace), masked)
                for trace in of_graph
                if trace.kind != TEXT
            ]
            for trace in of_graph:
                if trace.kind == TEXT:
                    perplexity = metrics.perplexity(trace, plan.expected(trace), masked)
        except UnscorableError as error:
            unscorable.append(f"{graph} could not be scored: {error}.")
        progress("Comparing logits", done + 1, len(traces))
    return scores, perplexity, unscorable


def _suspects(
    scores: dict[str, list[TraceDistances]],
    plan: ReferencePlan,
    found: Sequence[list[Tie]],
    limits: GateLimits,
) -> list[ties.Suspect]:
    # With a looser limit on logits, a tie could still break the limits on KL.
    limit = min(one.max_logit_error or inf for one in (limits, GateSettings().limits("fp32")))
    return [
        ties.Suspect(score, found[plan.pass_number(score.trace)], limit)
        for score in chain(*scores.values())
    ]


def _measure_layers(
    artifact: Path, spec: ModelSpec, rows: list[Trace], plan: ReferencePlan, progress: Progress
) -> tuple[list[LayerDeviation], list[str]]:
    """The errors, or a note on why there are none. They explain a verdict, and never decide it."""
    if spec.exporter != "native":
        return [], ["Error by layer is measured only for the native exporter."]
    notes = []
    if layers_graph(spec) == LOGITS_GRAPH and spec.precision != "fp32":
        notes = [f"Error by layer is that of {LOGITS_GRAPH}, which rounds only the weights."]
    try:
        return run_isolated(measure_layers, artifact, rows, plan, progress=progress), notes
    except (ChildFailedError, ChildDiedError) as error:
        return [], [f"Error by layer could not be measured: {error}"]
