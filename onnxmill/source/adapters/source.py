"""An adapter and its base as one source, which fills one model folder."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from onnxmill.errors import BadInputError, UnsupportedModelError
from onnxmill.progress import Progress, silent
from onnxmill.source.adapters.bases import SET_BASE, resolve_base
from onnxmill.source.adapters.config import AdapterConfig
from onnxmill.source.download import Source
from onnxmill.source.files import ADAPTER_CONFIG, CONFIG, is_adapter
from onnxmill.source.quantization import check_quantization
from onnxmill.source.remote_code import needs_remote_code
from onnxmill.source.tokenizer_settings import read_json


@dataclass(frozen=True)
class AdaptedSource:
    """Its origin and revision are the adapter's. Its config.json and any code are the base's."""

    adapter: Source
    base: Source
    config: AdapterConfig
    user_named_base: bool

    @property
    def origin(self) -> str:
        return self.adapter.origin

    @property
    def revision(self) -> str:
        return self.adapter.revision

    @property
    def names(self) -> Collection[str]:
        return self.base.names

    def read(self, name: str) -> bytes:
        return self.base.read(name)

    def fetch_metadata(self, dest: Path) -> None:
        # Its bf16 library is slow to load, and judging a config needs none.
        from onnxmill.source.adapters.staging import add_adapter

        self.base.fetch_metadata(dest)
        self.check_base(dest)
        add_adapter(self.adapter, self.config, dest)

    def fetch_weights(self, dest: Path, progress: Progress = silent) -> None:
        self.adapter.fetch_weights(dest, progress)
        self.base.fetch_weights(dest, progress)

    def check_unchanged(self) -> None:
        self.adapter.check_unchanged()
        self.base.check_unchanged()

    def check_base(self, folder: Path) -> None:
        """`folder` holds the base's config.json."""
        try:
            check_quantization(read_json(folder / CONFIG))
        except UnsupportedModelError as error:
            raise UnsupportedModelError(
                f"The adapter's base is {self.base.origin}. {error} To do so, {SET_BASE}."
            ) from None
        # Trust is given to code that somebody has read, not to whatever an adapter points at.
        if needs_remote_code(folder) and not self.user_named_base:
            raise BadInputError(
                f"The adapter's base, {self.base.origin}, comes with Python code that would have "
                f"to run, and an adapter may not choose that. Read the code, then name the base "
                f"yourself ({SET_BASE}) and add --trust-remote-code."
            )


def with_base(source: Source, base: str | None) -> Source:
    """`source` itself, unless it is an adapter. `base` is the user's setting."""
    if is_adapter(source.names):
        config = AdapterConfig.parse(source.read(ADAPTER_CONFIG), source.origin)
        return AdaptedSource(source, resolve_base(config, base), config, bool(base))
    if base:
        raise BadInputError(
            f"`base` is for a LoRA adapter, and {source.origin} holds a whole model. Remove it."
        )
    return source
