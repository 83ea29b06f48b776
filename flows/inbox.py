"""new files → answers"""

from typing import Any

from prefect import flow

from onnxmill.batch.inbox_config import Inbox
from onnxmill.batch.preflight import require_shared
from onnxmill.config.files import validated
from onnxmill.config.job import JobSettings
from onnxmill.flows.parameters import with_parameters
from onnxmill.system.paths import default_store
from onnxmill.tasks.common import require_lasting_paths, with_failure_states
from onnxmill.tasks.inbox import answer_new_files


@flow(name="inbox")
@with_failure_states
@with_parameters(Inbox, positional=("inbox", "outbox", "model", "store"))
def inbox(store: str | None, defaults: JobSettings | None, **given: Any) -> dict[str, int]:
    """Answer each new or changed file in the inbox, once."""
    places = {name: given[name] for name in ("inbox", "outbox")}
    require_lasting_paths(store, **places)
    store = store or default_store()
    watched = validated(Inbox, given | {"store": store, "defaults": defaults or {}}, "inbox")
    require_shared(watched, **places, store=store)
    return answer_new_files(watched)
