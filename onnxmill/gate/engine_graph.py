"""Generates through the engine that users will run, and records the logits that it samples from."""

from dataclasses import replace
from pathlib import Path

from onnxmill.config.runtime import KernelPath, RuntimeSettings
from onnxmill.engine.devices.finding import Device
from onnxmill.engine.limits import TooLittleMemoryError
from onnxmill.engine.model import Model
from onnxmill.engine.request import Request, RequestError
from onnxmill.errors import NON_FINITE, BadInputError, OnnxmillError
from onnxmill.gate.traces import TEXT, Case, Logits, Trace, append_logits
from onnxmill.progress import Progress

_PROGRESS_EVERY = 32


def _crowded(rows: int) -> int:
    """Fewer slots than rows, so that some start in a cache that another has used."""
    return max(rows * 3 // 4, 1)


def _load(artifact: Path, slots: int, kernels: KernelPath, target: Device | None = None) -> Model:
    runtime = RuntimeSettings(device=target.number if target else None)
    try:
        return Model(artifact, max_slots=slots, kernels=kernels, runtime=runtime)
    except TooLittleMemoryError:  # which does not count against the artifact
        raise OnnxmillError(
            "Too little memory is free for the weights. Free some, or use a smaller precision."
        ) from None


def run_engine(
    artifact: Path,
    cases: list[Case],
    out: Path,
    progress: Progress,
    kernels: KernelPath = "stock",
    target: Device | None = None,
    slots: int | None = None,
) -> list[Trace]:
    decoded = {index: case for index, case in enumerate(cases) if case.kind != TEXT}
    generated = {index: case for index, case in decoded.items() if case.script is None}
    model = _load(artifact, slots or _crowded(len(decoded)), kernels, target)
    requests = {
        index: Request(
            prompts=(tuple(case.prompt),),
            max_tokens=case.new_tokens,
            temperature=0.0,
            ignore_eos=True,
        )
        for index, case in generated.items()
    }
    total = sum(case.new_tokens for case in generated.values())
    done = 0

    def record(index: int, position: int, logits: Logits) -> None:
        nonlocal done
        done += 1
        append_logits(out / f"{index}.f32", logits)
        if done % _PROGRESS_EVERY == 0 or done == total:
            progress("Generating for the gate", done, total)

    traces = {i: case.trace(out / f"{i}.f32") for i, case in decoded.items() if i not in generated}
    if traces:
        _decode(model, list(traces.values()), "Decoding for the gate", progress)
    for index, answer in model.run(requests.items(), observe=record):
        case = cases[index]
        if isinstance(answer, RequestError):
            raise _explain(answer, case)
        tokens = [*case.prompt, *answer.token_ids[:-1]]
        traces[index] = Trace(
            case.name, case.kind, tokens, len(case.prompt) - 1, out / f"{index}.f32"
        )
    for index, case in enumerate(cases):
        if case.kind == TEXT:
            traces[index] = case.trace(out / f"{index}.f32")
            try:
                append_logits(traces[index].file, model.logits(case.tokens, case.new_tokens))
            except RequestError as error:
                raise _explain(error, case) from None
    return [traces[index] for index in range(len(cases))]


def follow(
    artifact: Path, generated: list[Trace], kernels: KernelPath, out: Path, progress: Progress
) -> list[Trace]:
    """Decodes the tokens that another run chose, so that PyTorch's logits serve both."""
    model = _load(artifact, _crowded(len(generated)), kernels)
    traces = [replace(trace, file=out / f"{i}.f32") for i, trace in enumerate(generated)]
    _decode(model, traces, "Checking onnxmill's kernels", progress)
    return traces


def _decode(model: Model, traces: list[Trace], activity: str, progress: Progress) -> None:
    total = sum(len(trace.positions) for trace in traces)
    try:
        steps = model.follow([(trace.tokens, trace.first + 1) for trace in traces])
        for done, (index, logits) in enumerate(steps, 1):
            append_logits(traces[index].file, logits)
            if done % _PROGRESS_EVERY == 0 or done == total:
                progress(activity, done, total)
    except RequestError as error:
        raise _explain(error, max(traces, key=lambda trace: len(trace.tokens))) from None


def _explain(error: RequestError, case: Case | Trace) -> OnnxmillError:
    """A BadInputError counts against the artifact; a lack of memory does not."""
    if error.code == "insufficient_memory":
        return OnnxmillError(
            f"There is too little free memory for the gate's row {case.name}. Free some, or set "
            f"gate.max_length below {len(case.tokens)}."
        )
    fault = "it gave NaN or infinite logits." if error.code == NON_FINITE else error
    return BadInputError(f"on {case.name}, {fault}")
