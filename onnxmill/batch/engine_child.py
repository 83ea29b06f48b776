"""The process that holds the model. `supervisor` starts it, feeds it rows, and outlives it."""

import signal
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from multiprocessing.connection import Connection

from onnxmill.batch.job import JobIdentity
from onnxmill.batch.lines import line_formatter
from onnxmill.engine.model import Model
from onnxmill.engine.request import Request, RequestError
from onnxmill.errors import OnnxmillError
from onnxmill.prompts.rows import PromptRow, RowError
from onnxmill.system.children import exit_with_parent


def serve(parent: Connection) -> None:
    try:
        folder, runtime = parent.recv()
        model = Model(folder, runtime=runtime)
        while True:
            parent.send("idle")
            _answer(model, parent, parent.recv())
    except OnnxmillError as error:
        parent.send(error)


def _answer(model: Model, parent: Connection, job: JobIdentity) -> None:
    formatter = line_formatter(job)
    rows: dict[int, PromptRow] = {}

    def requests() -> Iterator[tuple[int, Request]]:
        while True:
            parent.send("more")
            if not (lines := parent.recv()):
                return
            for index, line in lines:
                row = rows[index] = PromptRow.model_validate_json(line)
                assert row.request is not None
                yield index, job.request_of(row.request, row.id)

    # Some chat templates print the date, and a job that runs past midnight must not notice.
    now = datetime.fromtimestamp(formatter.created, UTC)
    for index, outcome in model.run(requests(), now=now):
        if isinstance(outcome, RequestError):
            parent.send(formatter.error(index, rows.pop(index), RowError.of(outcome)))
        else:
            parent.send(formatter.result(index, rows.pop(index), outcome))


if __name__ == "__main__":
    # Signals to the whole group are for the parent, which has rows to save first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    exit_with_parent()
    serve(Connection(int(sys.argv[1])))
