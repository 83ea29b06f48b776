"""What an inbox watches and how it answers, as flow parameters or as a YAML file."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field

from onnxmill.batch.preflight import lies_within, refuse_linked_output, require_shared
from onnxmill.config.files import beside, model_beside, read_keys, validated
from onnxmill.config.job import JobRunOptions, JobSettings
from onnxmill.config.schedule import Schedule
from onnxmill.errors import BadInputError
from onnxmill.prompts.requests import RequestMaker


class Inbox(JobRunOptions):
    inbox: str = Field(min_length=1, description="The folder or s3:// prefix to watch.")
    outbox: str = Field(min_length=1, description="Where answers go, in KEY/HASH/.")
    defaults: JobSettings = Field(JobSettings(), description="For what a row leaves out.")

    def check(self) -> None:
        RequestMaker(self.defaults)
        if self.defaults.split is not None:
            raise BadInputError(
                "An inbox answers each file by itself, so it takes no `split`. Remove it, and put "
                "only that split's folder in the inbox."
            )
        require_shared(self, inbox=self.inbox, outbox=self.outbox)
        if lies_within(self.outbox, self.inbox):
            raise BadInputError(
                f"The outbox {self.outbox} is inside its inbox {self.inbox}, so answers would be "
                "read as prompts. Put them side by side."
            )
        refuse_linked_output(self.inbox, self.outbox)


class InboxConfig(Inbox):
    """An inbox's YAML file."""

    name: str
    schedule: Schedule | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        keys = read_keys(path)
        defaults = keys.get("defaults")
        if isinstance(defaults, dict) and isinstance(defaults.get("response_format"), dict):
            # Our YAML leaves every value as text, so a schema's `false` and `5` would be lost.
            raise BadInputError(
                f"{path}: `defaults.response_format` must be JSON text. Put it in single quotes, "
                "or on indented lines after `response_format: |`."
            )
        config = validated(cls, {"name": path.stem} | keys, path)
        places = {name: getattr(config, name) for name in ("inbox", "outbox", "store")}
        absolute = {name: beside(path, place) for name, place in places.items() if place}
        config = config.model_copy(update=absolute | {"model": model_beside(path, config.model)})
        try:
            config.check()
        except BadInputError as error:
            raise BadInputError(f"{path}: {error}") from None
        return config

    def parameters(self) -> dict[str, Any]:
        """For the inbox flow."""
        return self.model_dump(mode="json", exclude={"name", "schedule"}, exclude_defaults=True)
