"""From a Hugging Face language model to finished answers in a bucket."""

from pathlib import Path
from typing import TYPE_CHECKING

from onnxmill.telemetry import opt_out

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

    from onnxmill.engine.model import Model

__version__ = "0.1.0"

# The libraries read these variables as they are imported, so nothing may come earlier.
opt_out()


def load(
    ref: str | Path,
    store: str | None = None,
    threads: int | None = None,
    session_options: "SessionOptions | None" = None,
    *,
    memory: int | str | None = None,
) -> "Model":
    """Open `name`, `name:tag`, `name@version` or a pulled folder, for generation."""
    # Imported here, so that `import onnxmill` and `onnxmill --help` stay quick.
    import weakref
    from contextlib import ExitStack

    from onnxmill.engine.model import Model
    from onnxmill.store.cache import open_model

    with ExitStack() as stack:
        local = stack.enter_context(open_model(str(ref), store))
        model = Model(local.folder, threads, memory, session_options)
        # The weights are mapped from the cache, which must keep them while the model lives.
        weakref.finalize(model, stack.pop_all().close)
    return model
