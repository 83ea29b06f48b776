"""What must hold before a job goes to the workers of a remote scheduler."""

from pathlib import Path

from onnxmill.config.job import RunSettings
from onnxmill.errors import BadInputError
from onnxmill.store import is_remote


def require_shared(settings: RunSettings, **places: str) -> None:
    if settings.scheduler is None:
        return
    if (settings.workers or 1) > 1:
        raise BadInputError("Give --workers or --scheduler, not both: a scheduler has its own.")
    model = settings.model
    local = [f"the {name} {uri}" for name, uri in places.items() if not is_remote(uri)]
    if "/" in model or Path(model).is_dir():
        local.append(f"the model {model}")
    if local:
        raise BadInputError(
            f"A scheduler's workers share only the object store, and cannot see {', '.join(local)}"
            ". Use s3:// locations and a model in that store, or --workers N for this machine."
        )
