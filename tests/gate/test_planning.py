"""The gate's decisions, which need no model: rows, PyTorch passes, metrics, limits and report."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from onnxmill.artifact import ModelSpec
from onnxmill.config.gate import GateSettings
from onnxmill.errors import BadInputError
from onnxmill.gate import verdict
from onnxmill.gate.cases import probe_cases, prompt_cases, short_cases, text_case
from onnxmill.gate.figures import Figures, LayerDeviation
from onnxmill.gate.metrics import (
    UnscorableError,
    kl_divergence,
    perplexity,
    score,
    summarize,
    summarize_by_position,
)
from onnxmill.gate.passes import ReferencePlan
from onnxmill.gate.prompts import choose_prompts
from onnxmill.gate.report import Report
from onnxmill.gate.traces import Trace, append_logits

LOWEST = np.finfo(np.float32).min
FIGURES = Figures(
    prompts=32,
    positions=2048,
    mean_kl=0.004,
    p99_kl=0.02,
    worst_prompt="code/c",
    worst_prompt_kl=0.01,
    top1_agreement=0.97,
    max_logit_error=1.5,
)


def make_spec(**changes):
    sizes = {"vocab_size": 8, "layers": 1, "heads": 1, "kv_heads": 1, "head_size": 16}
    fields = {"model_type": "llama", "precision": "int8", "graphs": (), "context_length": 8192}
    return ModelSpec(**sizes | fields | changes)


def make_trace(folder, logits, name="row"):
    append_logits(folder / name, np.array(logits))
    return Trace(name, "kind", [0] * len(logits), 0, folder / name)


def probes_of(gate=None, **changes):
    probes, notes = probe_cases(lambda n: [1] * n, make_spec(**changes), gate or GateSettings())
    return [(len(probe.prompt), len(probe.prompt) + probe.new_tokens) for probe in probes], notes


def test_defaults_score_32_varied_prompts_and_2048_positions():
    prompts = choose_prompts(GateSettings())
    cases = prompt_cases([(p.name, p.kind, [1]) for p in prompts], make_spec(), GateSettings())

    assert len({prompt.text for prompt in prompts}) == 32
    assert {p.kind for p in prompts[:5]} == {"chat", "prose", "code", "arithmetic", "languages"}
    assert sum(case.new_tokens for case in cases) == 2048


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 3000), st.integers(16, 5000))
def test_rows_fit_the_context_and_give_the_positions_if_they_can(count, positions, context):
    prompts = [("name", "kind", [1] * 300)] * count
    cases = prompt_cases(
        prompts, make_spec(context_length=context), GateSettings(positions=positions)
    )

    assert all(case.prompt and len(case.prompt) + case.new_tokens <= context for case in cases)
    assert sum(case.new_tokens for case in cases) >= min(positions, count * (context * 9 // 16 - 1))


def test_probes_pass_each_boundary_in_as_few_rows_as_possible():
    assert probes_of()[0] == []
    assert probes_of(sparse_window=1024)[0] == [(1536, 1568)]
    assert probes_of(sliding_window=2047, context_length=2100)[0] == [(2068, 2100)]
    assert probes_of(sliding_window=262144, rope_switch=4096)[0] == [(4080, 4112)]

    rows, notes = probes_of(sparse_window=1024, rope_switch=8192, context_length=131072)
    assert rows == [(8176, 8208)]
    assert len(notes) == 2


def test_probes_pass_the_growth_of_queries_and_carry_a_state_through_chunks():
    assert probes_of(query_period=8192, context_length=131072)[0] == [(8704, 8736)]
    assert "not probed" in probes_of(query_period=16384, context_length=131072)[1][0]

    memories = [{"states": {"convolution": (8, 2)}}]
    assert probes_of(memories=memories)[0] == [(600, 632)]
    assert probes_of(memories=memories, sliding_window=1024)[0] == [(1536, 1568)]
    assert probes_of(GateSettings(max_length=16), memories=memories)[0] == [(1, 16)]


def test_a_boundary_beyond_max_length_is_reported():
    rows, notes = probes_of(GateSettings(max_length=1000), sliding_window=4096)
    assert rows == []
    assert "not probed" in notes[0]


def test_short_rows_are_uneven_prefixes_within_the_rope_switch():
    traces = [Trace(f"{i}", f"{i // 3}", list(range(200)), 9, Path()) for i in range(12)]
    cases = short_cases(traces, make_spec(rope_switch=64))

    assert [case.prompt + case.script for case in cases] == [
        list(range(n)) for n in (63, 62, 61, 60)
    ]
    assert len({case.kind for case in cases}) == 4


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=9), st.integers(0, 8)),
        min_size=1,
        max_size=5,
    ),
    st.none() | st.integers(1, 9),
)
def test_each_position_gets_the_logits_of_a_pass_that_ends_there(tmp_path_factory, rows, switch):
    def model(tokens):
        long = switch is not None and len(tokens) > switch
        return [
            [int("1" + "".join(map(str, tokens[: end + 1])), 2), long] for end in range(len(tokens))
        ]

    traces = [Trace("", "", tokens, first % len(tokens), Path()) for tokens, first in rows]
    plan = ReferencePlan(traces + traces, switch, tmp_path_factory.mktemp("passes"))
    for one in plan.passes:
        append_logits(one.file, np.array(model(one.tokens))[one.positions])

    assert len(plan.passes) <= len(traces) * (1 if switch is None else 2)
    for trace in traces:
        wanted = [model(trace.tokens[: position + 1])[-1] for position in trace.positions]
        assert [row.tolist() for row in plan.expected(trace)] == wanted


def test_kl_is_from_the_reference_and_ignores_a_shift():
    p, q = np.array([0.7, 0.2, 0.1]), np.array([0.3, 0.3, 0.4])
    measured = kl_divergence(np.log(p).astype(np.float32), np.log(q).astype(np.float32) + 5)
    assert measured == pytest.approx((p * np.log(p / q)).sum(), rel=1e-5)


def test_masked_ids_count_in_no_metric(tmp_path):
    expected = np.array([[1, 2, LOWEST], [1, 2, LOWEST]], np.float32)
    good = make_trace(tmp_path, [[1, 2, -65504], [1, 2, -np.inf]], "good")
    bad = make_trace(tmp_path, [[1, 2, LOWEST], [3, 2, LOWEST]], "bad")

    figures = summarize([score(trace, expected, [2]) for trace in (good, bad)])

    assert (figures.top1_agreement, figures.max_logit_error) == (0.75, 2)
    assert (figures.worst_prompt, figures.worst_prompt_kl) == ("bad", 2 * figures.mean_kl)


def test_top_tokens_keep_their_ids_past_a_masked_one(tmp_path):
    result = score(make_trace(tmp_path, [[LOWEST, 1, 2]]), np.array([[LOWEST, 2, 1]], "f4"), [0])
    assert (result.ours, result.theirs) == ([2], [1])


def test_perplexity_is_of_the_tokens_that_follow(tmp_path):
    def logits(*chances):
        return np.array([[LOWEST, *np.log([p, 1 - p])] for p in chances], np.float32)

    append_logits(tmp_path / "text", logits(0.25, 0.75, 0.5))
    trace = Trace("text", "text", [2, 1, 2], 0, tmp_path / "text")

    measured = perplexity(trace, logits(0.5, 0.5, 0.9), [0])

    assert (measured.tokens, measured.reference, measured.ratio) == pytest.approx((2, 2, 2))


@pytest.mark.parametrize(
    ("changes", "length"), [({}, 512), ({"rope_switch": 48}, 48), ({"context_length": 64}, 63)]
)
def test_the_text_stays_within_every_bound(changes, length):
    case = text_case(lambda n: list(range(n)), make_spec(**changes), GateSettings())
    assert (case.tokens, case.new_tokens) == (list(range(length)), length)


def test_bands_of_positions_cover_uneven_answers(tmp_path):
    flat = np.zeros((41, 2), np.float32)
    late = make_trace(tmp_path, [[0, 0]] * 39 + [[0, 9]] * 2, "late")
    scores = [score(make_trace(tmp_path, flat[:5]), flat[:5]), score(late, flat)]

    *early, last = summarize_by_position(scores)

    assert [(band.first, band.mean_kl) for band in early] == [(n, 0) for n in range(1, 40, 3)]
    assert (last.first, last.last, last.mean_kl) == (40, 41, scores[1].kl[-1])


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ([1, 2, LOWEST], [1, np.nan, LOWEST], "it gave NaN"),
        ([1, np.inf, LOWEST], [1, 2, LOWEST], "PyTorch gave NaN"),
        ([1, 2, LOWEST], [1, 2, 3], "it did not mask"),
        ([1, 2, 3], [1, 2, LOWEST], "PyTorch did not mask"),
        ([1, 2, LOWEST], [1, 2], "it gave 2 logits"),
    ],
)
def test_meaningless_logits_get_no_score(tmp_path, theirs, ours, message):
    with pytest.raises(UnscorableError, match=message):
        score(make_trace(tmp_path, [ours]), np.array([theirs], np.float32), [2])


@pytest.mark.parametrize(
    ("precision", "limit"), [("fp32", 1e-5), ("fp16", 0.002), ("int8", 0.015), ("int4", 0.1)]
)
def test_default_limits(precision, limit):
    assert GateSettings().limits(precision).max_kl == limit
    assert GateSettings().loosened(precision) == []
    assert GateSettings(max_kl=limit / 2, positions=4096).loosened(precision) == []


@pytest.mark.parametrize(
    "change",
    [
        {"max_kl": 1},
        {"max_prompt_kl": 1},
        {"max_logit_error": 1},
        {"prompt_count": 31},
        {"positions": 2047},
        {"max_length": 512},
    ],
)
def test_every_way_to_loosen_is_flagged(change):
    assert GateSettings(**change).loosened("fp32")[0].startswith(*change)


@pytest.mark.parametrize("limit", [0, -1, float("nan"), float("inf")])
def test_a_limit_must_be_a_positive_number(limit):
    with pytest.raises(ValidationError):
        GateSettings(max_kl=limit)


@pytest.mark.parametrize(
    ("figure", "key"),
    [
        ("mean_kl", "max_kl"),
        ("worst_prompt_kl", "max_prompt_kl"),
        ("max_logit_error", "max_logit_error"),
    ],
)
def test_each_limit_refuses_alone(figure, key):
    limits = GateSettings(max_logit_error=2).limits("int8")
    assert verdict.breaches("graph", FIGURES, limits) == []
    [reason] = verdict.breaches("graph", FIGURES.model_copy(update={figure: 3.0}), limits)
    assert f"gate.{key} " in reason


def advise(errors=(), gate=None, figures=FIGURES, graphs=("engine.onnx",), **changes):
    spec = make_spec(**changes)
    layers = [LayerDeviation(name=f"layer {n}", error=error) for n, error in enumerate(errors)]
    limits = GateSettings(**gate or {"max_kl": 1e-9}).limits(spec.precision)
    return " ".join(verdict.advice(spec, dict.fromkeys(graphs, figures), limits, layers))


def test_the_cache_is_suspected_only_if_the_graphs_without_it_pass():
    assert "--kv-cache" in advise(kv_type="int8")
    assert "--kv-cache" not in advise(kv_type="int8", graphs=("engine.onnx", "logits.onnx"))
    assert "--kv-cache" not in advise()


def test_advice_for_ortquantizer_names_both_ways_out():
    advice = advise(exporter="optimum", batchable=False)
    assert "exclude_nodes" in advice
    assert "max_kl: 0.0044" in advice


@pytest.mark.parametrize(
    "gate",
    [
        {"max_kl": 1e-9},
        {"max_kl": 1e-9, "max_prompt_kl": 1e-9},
        {"max_prompt_kl": 0.001},
        {"max_logit_error": 1},
    ],
)
def test_the_limits_that_are_suggested_do_pass(gate):
    figures = FIGURES.model_copy(update={"mean_kl": 2e-5})
    suggested = yaml.safe_load(re.search("`(gate: .*)`", advise([], gate, figures))[1])["gate"]
    limits = GateSettings.model_validate(gate | suggested, strict=True).limits("int8")
    assert verdict.breaches("graph", figures, limits) == []


def test_advice_for_int4_names_the_worst_layers_and_each_remedy():
    advice = advise([0.02, 0.09, 0.01, 0.12, 0.03], precision="int4")

    assert "layer 3 (12%), layer 1 (9%), layer 4 (3%); the median is 3%" in advice
    for remedy in ("method: gptq", "--max-size", "calibration: {prompts", "--precision int8"):
        assert remedy in advice


@pytest.mark.parametrize("error", [0.9, None])
def test_a_damaged_layer_is_not_answered_with_a_looser_limit(error):
    advice = advise([0.01, error])
    assert "suspect a fault" in advice
    assert "looser" not in advice


def test_report_is_read_back_and_keeps_foreign_text_inert(tmp_path):
    report = Report(
        model_type="llama",
        precision="fp16",
        provider="cuda",
        limits=GateSettings().limits("fp16"),
        reasons=["<b>bold</b>\n# [link](x) in max_kl"],
        figures=FIGURES,
        graphs={"model.onnx": FIGURES},
    )
    report.write(tmp_path)
    stored, page = (tmp_path / "parity.json").read_bytes(), (tmp_path / "README.md").read_text()

    assert Report.parse(stored) == report
    assert json.loads(stored)["passed"] is False
    assert r"- \<b\>bold\</b\> \# \[link\](x) in max_kl" in page
    assert "not run on target" in page
    with pytest.raises(BadInputError, match="Upgrade"):
        Report.parse(b'{"format_version": 2}')
    with pytest.raises(BadInputError, match="damaged"):
        Report.parse(stored[:-9])
