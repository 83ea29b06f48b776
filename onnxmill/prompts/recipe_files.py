"""The prompt files that a recipe names, for the gate or for calibration."""

from onnxmill.engine.request import Request
from onnxmill.errors import BadInputError

_ROWS_READ = 10_000


def read_prompt_file(key: str, uri: str, wanted: int = 0) -> list[Request]:
    """The first rows, and more if more are `wanted`. Errors name the recipe's `key`."""
    # Here, since child processes import our callers and would start more slowly.
    from onnxmill.prompts.rows import read_requests

    try:
        requests = read_requests(uri, limit=max(_ROWS_READ, wanted))
    except BadInputError as error:
        raise type(error)(f"{key}: {error}") from None
    if not requests:
        raise BadInputError(f"{key} names {uri}, which holds no prompts. Add some.")
    return requests
