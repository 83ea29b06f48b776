"""The mistakes in a job that show before anything is written, or a server is started."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnxmill.batch import outputs
from onnxmill.batch.folder import JOB, SUMMARY, JobConflictError, JobFolder
from onnxmill.batch.job import Job, PinnedModel
from onnxmill.batch.summary import ERRORS, RESULTS
from onnxmill.config.job import JobParameters, JobRunOptions
from onnxmill.config.reading import Format
from onnxmill.errors import BadInputError, PassingFaultError
from onnxmill.prompts.chat_check import check_chat_flags
from onnxmill.prompts.files import InputFile, is_on_hub, list_input
from onnxmill.prompts.folders import matching, split_pattern
from onnxmill.prompts.quiet import unlogged
from onnxmill.prompts.readers.detect import LATER_SUFFIXES, suffix_of
from onnxmill.prompts.requests import RequestMaker
from onnxmill.prompts.rows import read_rows
from onnxmill.prompts.system_file import with_system_text
from onnxmill.store import is_remote, open_storage
from onnxmill.store.cache import identify_model
from onnxmill.system.paths import default_store

# Some formats are fetched whole for their first row, so a larger file is left to the job itself.
_MOST_BYTES_TRIED = 32 * 2**20


def check_job(params: JobParameters) -> None:
    params = with_system_text(params)
    store = params.store or default_store()
    require_shared(params, input=params.input, output=params.output, store=store)
    with suppress(PassingFaultError), unlogged():  # The flow waits out faults, and warns.
        (first, *_), begun, model = find_input_job_and_model(params)
        if params.overwrite or not begun:
            check_chat_flags(params.settings, model.ref, params.store)
            if first.size <= _MOST_BYTES_TRIED:
                list(read_rows([first], params.settings, limit=1))


def _check_parameters(params: JobParameters) -> None:
    """The mistakes that show without reading anything."""
    RequestMaker(params.settings)
    _refuse_output_in_input(params.input, params.output, params.format)


def _refuse_output_in_input(input: str, output: str, format: Format) -> None:
    if is_on_hub(input):
        return
    folder, pattern = split_pattern(input)
    if not lies_within(output, folder.uri()):
        return
    below = _real(output).removeprefix(_real(folder.uri()))
    written = [below + name for name in (JOB, SUMMARY, RESULTS, ERRORS, f"results.{format}")]
    if not pattern or matching(written, pattern):
        raise BadInputError(
            f"The output {output} is inside the input {input}, so answers would be "
            "read as prompts. Choose an --output outside it."
        )


def refuse_linked_output(input: str, output: str) -> None:
    if is_remote(input) or is_on_hub(input):
        return
    root = Path(open_storage(input).uri())
    for link in root.rglob("*") if root.is_dir() else ():
        followed = link.is_symlink() and link.is_dir() and not lies_within(str(root), str(link))
        if followed and lies_within(output, str(link)):
            raise BadInputError(
                f"The input's link {link} leads to the output, so answers would be read as "
                "prompts. Remove the link, or choose another output."
            )


def lies_within(inner: str, outer: str) -> bool:
    return _real(inner).startswith(_real(outer))


def _real(uri: str) -> str:
    whole = open_storage(uri).uri()
    return (whole if is_remote(whole) else str(Path(whole).resolve())).rstrip("/") + "/"


def find_input_job_and_model(
    params: JobParameters,
) -> tuple[list[InputFile], Job | None, PinnedModel]:
    """The input's files, the job that the output holds, and the model. It writes nothing."""
    _check_parameters(params)
    folder = JobFolder(params.output)
    files = list_input(params.input, params.split)
    outputs.refuse_to_replace_input(folder, files)
    refuse_linked_output(params.input, params.output)
    try:
        old = folder.job()
    except JobConflictError:
        if not params.overwrite:
            raise
        old = None
    if old and not (old.returns_columns or params.overwrite):
        files = _as_earlier_releases_read(files)
    if old and old.model.requested == params.model and old.model.in_store and not params.overwrite:
        return files, old, old.model  # even if its tag has moved
    name, version, ref = identify_model(params.model, params.store)
    return files, old, PinnedModel(requested=params.model, name=name, version=version, ref=ref)


def _as_earlier_releases_read(files: list[InputFile]) -> list[InputFile]:
    """They skipped a folder's workbooks and Arrow files, and gave labels as their numbers."""
    read = [file for file in files if suffix_of(file.name) not in LATER_SUFFIXES]
    return [replace(file, names_classes=False) for file in read or files]


def require_shared(settings: JobRunOptions, **places: str) -> None:
    if settings.scheduler is None:
        return
    if (settings.workers or 1) > 1:
        raise BadInputError("Give --workers or --scheduler, not both: a scheduler has its own.")
    model = settings.model
    local = [f"the {name} {uri}" for name, uri in places.items() if "://" not in uri]
    if "/" in model or Path(model).is_dir():
        local.append(f"the model {model}")
    if local:
        raise BadInputError(
            f"A scheduler's workers share only the object store, and cannot see {', '.join(local)}"
            ". Use s3:// locations and a model in that store, or --workers N for this machine."
        )
