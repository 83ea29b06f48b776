"""What must hold before a job goes to the workers of a remote scheduler."""

from pathlib import Path

from onnxmill.batch.order import Handling
from onnxmill.errors import BadInputError
from onnxmill.store import is_remote


def require_shared(handling: Handling, **places: str) -> None:
    if handling.scheduler is None:
        return
    if (handling.workers or 1) > 1:
        raise BadInputError("Give --workers or --scheduler, not both: a scheduler has its own.")
    model = handling.model
    local = [f"the {name} {uri}" for name, uri in places.items() if not is_remote(uri)]
    if "/" in model or Path(model).is_dir():
        local.append(f"the model {model}")
    if local:
        raise BadInputError(
            f"A scheduler's workers share only the object store, and cannot see {', '.join(local)}"
            ". Use s3:// locations and a model in that store, or --workers N for this machine."
        )
