"""new files → answers"""

from prefect import flow

from onnxmill.batch.inbox_config import Inbox
from onnxmill.batch.preflight import require_shared
from onnxmill.config.files import validated
from onnxmill.config.job import Format, JobSettings
from onnxmill.config.session import SessionSettings
from onnxmill.system.paths import default_store
from onnxmill.tasks.common import explained, require_lasting_paths
from onnxmill.tasks.generate import describe_parameters
from onnxmill.tasks.inbox import answer_new_files


@flow(name="inbox")
@explained
def inbox(
    inbox: str,
    outbox: str,
    model: str,
    store: str | None = None,
    *,
    defaults: JobSettings | None = None,
    format: Format = "jsonl",
    max_error_rate: float = 0.05,
    threads: int | None = None,
    memory: str | int | None = None,
    session_options: SessionSettings | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> dict[str, int]:
    """Answer each new or changed file in the inbox, once."""
    require_lasting_paths(store, inbox=inbox, outbox=outbox)
    store, defaults = store or default_store(), defaults or JobSettings()
    watched = validated(Inbox, locals(), "inbox")
    require_shared(watched, inbox=inbox, outbox=outbox, store=store)
    return answer_new_files(watched)


describe_parameters(inbox, Inbox)
