"""What a run of ours says in Prefect's logs, which `prefect deployment run --watch` follows."""

import logging
from typing import Any

from prefect import get_run_logger
from prefect.context import FlowRunContext, TaskRunContext
from prefect.logging.handlers import APILogHandler
from rich.markup import escape

from onnxmill.errors import OnnxmillError
from onnxmill.system.debug import debugging

_FINISHED = "Finished in state "

# The flows of whoever imports us log as they always did.
_our_runs: set[str] = set()


class _RunLog(APILogHandler):
    def prepare(self, record: logging.LogRecord) -> dict[str, Any]:
        """`--watch` takes a log for Rich's markup, and would end on a model's `[/INST]`."""
        log = super().prepare(record)
        return log | {"message": escape(log["message"])}


_run_log = _RunLog()


def quieten_this_run() -> None:
    if (context := FlowRunContext.get()) and context.flow_run and not debugging():
        _our_runs.add(str(context.flow_run.id))


def log_outcome(text: str, level: int = logging.INFO) -> None:
    """A result or an error. A command prints its own, so this does not go to our loggers."""
    if FlowRunContext.get():
        get_run_logger().log(level, "%s", text, extra={"send_to_api": False})  # to the console
        _run_log.handle(logging.LogRecord("onnxmill", level, __file__, 0, text, None, None))
        _run_log.flush()  # `--watch` leaves three seconds after the final state.


def _is_worth_reading(record: logging.LogRecord) -> bool:
    """Prefect would tell of a refusal three times over, once with a traceback."""
    if str(getattr(record, "flow_run_id", "")) in _our_runs:
        if record.exc_info and isinstance(record.exc_info[1], OnnxmillError):
            return False
        if record.getMessage().startswith(_FINISHED):
            record.msg, record.args = record.getMessage().partition("(")[0], ()
            return record.name == "prefect.flow_runs"
    return True


def set_up_logs() -> None:
    """The library logs without knowing Prefect; within a run, the UI shows that too."""
    _run_log.addFilter(lambda _: bool(FlowRunContext.get() or TaskRunContext.get()))
    library = logging.getLogger("onnxmill")
    library.addHandler(_run_log)
    if library.level == logging.NOTSET:
        library.setLevel(logging.INFO)
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_is_worth_reading)
