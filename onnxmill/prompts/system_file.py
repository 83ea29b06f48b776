"""A system message from a file. A job keeps the text, so an edited file makes another job."""

import io
from typing import TypeVar

from onnxmill.config.job import JobParameters
from onnxmill.errors import BadInputError
from onnxmill.store import split_uri

MAX_BYTES = 2**20

Parameters = TypeVar("Parameters", bound=JobParameters)


def with_system_text(params: Parameters) -> Parameters:
    text = system_text(params.system, params.system_file)
    return params.model_copy(update={"system": text, "system_file": None})


def system_text(system: str | None, system_file: str | None) -> str | None:
    if system_file is None:
        return system
    if system is not None:
        raise BadInputError("Give --system or --system-file, not both.")

    def refusal(problem: str) -> BadInputError:
        return BadInputError(f"--system-file: {system_file} {problem}.")

    storage, key = split_uri(system_file)
    if not (entry := key and storage.stat(key)):
        raise refusal("is not a file. Check the path")
    if entry.size > MAX_BYTES:
        raise refusal(f"has over {MAX_BYTES:,} bytes. Check that it is the file you meant")
    try:
        text = io.TextIOWrapper(io.BytesIO(storage.read(key)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise refusal("is not UTF-8 text. Save it as that") from None
    if not text.strip():
        raise refusal("is empty. Write the system message in it")
    return text.rstrip("\n")  # as "$(cat FILE)" would have it
