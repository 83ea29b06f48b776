"""The gate: run every graph of an artifact, let PyTorch score the same tokens, and judge.

Each graph, and then PyTorch, runs alone in a child process, so that peak memory is the largest of
them rather than their sum.
"""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Protocol

from onnxmill.artifact import ENGINE_GRAPH, GENAI_GRAPH, LOGITS_GRAPH, OPTIMUM_GRAPH, ModelSpec
from onnxmill.engine.limits import choose_limits
from onnxmill.engine.tokenizer import Tokenizer
from onnxmill.errors import BadInputError, OnnxmillError
from onnxmill.isolation import ChildFailedError, run_isolated
from onnxmill.parity import verdict
from onnxmill.parity.cases import SHORT_POSITIONS, probe_cases, prompt_cases, short_cases
from onnxmill.parity.engine_graph import run_engine
from onnxmill.parity.metrics import Score, UnscorableError, score, summarize, summarize_by_kind
from onnxmill.parity.passes import ReferencePlan
from onnxmill.parity.plain_graphs import run_genai_graph, run_logits_graph
from onnxmill.parity.prompts import choose_prompts, filler
from onnxmill.parity.reference import runs_remote_code
from onnxmill.parity.reference.job import run_reference
from onnxmill.parity.report import Report
from onnxmill.parity.settings import GateSettings
from onnxmill.parity.traces import Case, Trace
from onnxmill.progress import Progress, silent
from onnxmill.resources import format_size


class _GraphRunner(Protocol):
    def __call__(
        self, artifact: Path, cases: list[Case], out: Path, progress: Progress
    ) -> list[Trace]: ...


# The first of these that an artifact has generates; the others get short rows.
_RUNNERS: dict[str, _GraphRunner] = {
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
    trust_remote_code: bool = False,
    progress: Progress = silent,
) -> Report:
    """Compare the artifact with the Hugging Face folder `model`. A refusal is a report too."""
    runs_remote_code(model, trust_remote_code)  # Refuse untrusted code before the long part.
    spec = ModelSpec.read(artifact)
    tokenizer = Tokenizer(artifact)
    prompts = choose_prompts(settings)
    encoded = [(one.name, one.kind, one.encode(tokenizer, spec.vocab_size)) for one in prompts]
    cases = prompt_cases(encoded, spec, settings)
    probes, notes = probe_cases(partial(filler, tokenizer), spec, settings)
    # Judge by what will really be scored: a file may hold few prompts, or the context be short.
    scored = {"prompt_count": len(cases), "positions": sum(case.new_tokens for case in cases)}
    limits = settings.limits(spec.precision)
    report = partial(
        Report,
        model_type=spec.model_type,
        precision=spec.precision,
        provider=spec.provider,
        limits=limits,
        loosened=settings.model_copy(update=scored).loosened(spec.precision),
        notes=notes,
    )

    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gate-", dir=work) as folder:
        scratch = Path(folder)
        _check_room(artifact, scratch, spec, cases + probes)
        traces, failures = _run_graphs(artifact, spec, cases + probes, scratch, progress)
        if not traces:
            return report(reasons=failures)
        every_trace = [trace for of_graph in traces.values() for trace in of_graph]
        plan = ReferencePlan(every_trace, spec.rope_switch, scratch)
        findings = run_isolated(
            run_reference,
            artifact,
            model,
            prompts,
            plan.passes,
            trust_remote_code,
            progress=progress,
        )
        scores, unscorable = _score_graphs(traces, plan, spec, progress)

    figures = {graph: summarize(of_graph) for graph, of_graph in scores.items()}
    breaches = {graph: verdict.breaches(graph, figures[graph], limits) for graph in figures}
    too_far = [figures[graph] for graph in figures if breaches[graph]]
    generator = next(iter(traces))
    peak = findings.peak_activation
    return report(
        reasons=[
            *findings.tokenizer_faults,
            *failures,
            *unscorable,
            *(reason for of_graph in breaches.values() for reason in of_graph),
            *(verdict.overflow(*peak) if peak else []),
        ],
        advice=[verdict.advice(spec, too_far)] if too_far else [],
        figures=figures.get(generator),
        graphs=figures,
        kinds=summarize_by_kind(scores.get(generator, [])),
        tokenizer_cases=findings.tokenizer_cases,
        peak_activation=peak[0] if peak else None,
        reference=findings.description,
    )


def _check_room(artifact: Path, scratch: Path, spec: ModelSpec, cases: list[Case]) -> None:
    """Fail now on a small machine, which would otherwise look like a fault of the artifact."""
    choose_limits(spec, sum(file.stat().st_size for file in artifact.iterdir()))
    positions = sum(case.new_tokens for case in cases) + SHORT_POSITIONS * len(spec.graphs)
    needed = 2 * positions * spec.vocab_size * 4  # Ours and PyTorch's, in fp32.
    free = shutil.disk_usage(scratch).free
    if needed > free:
        raise OnnxmillError(
            f"The gate needs {format_size(needed)} for logits in {scratch.parent}, and "
            f"{format_size(free)} is free. Free some space, or choose another --work-dir."
        )


def _run_graphs(
    artifact: Path, spec: ModelSpec, cases: list[Case], scratch: Path, progress: Progress
) -> tuple[dict[str, list[Trace]], list[str]]:
    """Each graph's traces, the generating one first, and a reason for each graph that failed."""
    graphs = [graph for graph in _RUNNERS if graph in spec.graphs]
    if set(spec.graphs) - set(graphs) or graphs in ([], [LOGITS_GRAPH]):
        return {}, [f"The gate cannot check an artifact with the graphs {list(spec.graphs)}."]

    traces: dict[str, list[Trace]] = {}
    failures = []
    for graph in graphs:
        (scratch / graph).mkdir()
        rows = short_cases(traces[graphs[0]], spec) if traces else cases
        try:
            traces[graph] = run_isolated(
                _RUNNERS[graph], artifact, rows, scratch / graph, progress=progress
            )
        except (ChildFailedError, BadInputError) as error:
            failures.append(f"{graph} failed: {error}")
            if not traces:
                break
    return traces, failures


def _score_graphs(
    traces: dict[str, list[Trace]], plan: ReferencePlan, spec: ModelSpec, progress: Progress
) -> tuple[dict[str, list[Score]], list[str]]:
    scores = {}
    unscorable = []
    for done, (graph, of_graph) in enumerate(traces.items()):
        progress("Comparing logits", done, len(traces))
        try:
            scores[graph] = [
                score(trace, plan.expected(trace), spec.masked_token_ids) for trace in of_graph
            ]
        except UnscorableError as error:
            unscorable.append(f"{graph} could not be scored: {error}.")
    progress("Comparing logits", len(traces), len(traces))
    return scores, unscorable
