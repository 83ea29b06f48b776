"""Generates through the engine that users will run, and records the logits that it samples from."""

from pathlib import Path

from onnxmill.engine.model import Model
from onnxmill.engine.request import Request, RequestError
from onnxmill.errors import BadInputError
from onnxmill.parity.traces import Case, Logits, Trace, append_logits
from onnxmill.progress import Progress


def run_engine(artifact: Path, cases: list[Case], out: Path, progress: Progress) -> list[Trace]:
    # With fewer slots than rows, some rows start in a slot that another has used.
    model = Model(artifact, max_slots=max(len(cases) * 3 // 4, 1))
    requests = [
        Request(
            prompts=(tuple(case.prompt),),
            max_tokens=case.new_tokens,
            temperature=0.0,
            ignore_eos=True,
        )
        for case in cases
    ]
    total = sum(case.new_tokens for case in cases)
    done = 0

    def record(index: int, position: int, logits: Logits) -> None:
        nonlocal done
        done += 1
        append_logits(out / f"{index}.f32", logits)

    def report() -> None:
        progress("Generating for the gate", done, total)

    traces = {}
    for index, answer in model.run(enumerate(requests), observe=record, on_step=report):
        case = cases[index]
        if isinstance(answer, RequestError):
            raise BadInputError(f"{answer} (The prompt was {case.name}.)")
        tokens = [*case.prompt, *answer.token_ids[:-1]]
        traces[index] = Trace(
            case.name, case.kind, tokens, len(case.prompt) - 1, out / f"{index}.f32"
        )
    report()
    return [traces[index] for index in range(len(cases))]
