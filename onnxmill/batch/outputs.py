"""Puts a job's files in its folder, and never over anything but our own unchanged work.

A file is ours if `summary.json` has its hash. A run may die before it writes that, so each hash
is first noted as an empty object, `parts/written/NAME.SHA256.KEY`.
"""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

from onnxmill.batch.folder import ANSWER_FILES, JOB, SUMMARY, JobConflictError, JobFolder
from onnxmill.batch.job import JobIdentity
from onnxmill.batch.summary import ERRORS, RESULTS
from onnxmill.errors import BadInputError
from onnxmill.prompts.files import InputFile
from onnxmill.store import Entry, MissingObjectError
from onnxmill.store.disk import file_sha256
from onnxmill.store.manifest import FileDigest

_NOTES = "parts/written"
_KEPT = "kept"
_EMPTY = hashlib.sha256().hexdigest()

logger = logging.getLogger(__name__)


def files_of(job: JobIdentity) -> list[str]:
    return [RESULTS, ERRORS] + ([] if job.format == "jsonl" else [f"results.{job.format}"])


def refuse_to_replace_input(folder: JobFolder, files: Iterable[InputFile]) -> None:
    """Links can give one file several paths, so local files are compared by identity."""
    names = [name for name in (*ANSWER_FILES, JOB, SUMMARY) if folder.storage.stat(name)]
    outputs = {_identity(uri := folder.storage.uri(name)): uri for name in names}
    for file in files if outputs else ():
        uri = file.uri
        if output := outputs.get(_identity(uri)):
            alias = "" if output == uri else f", which is {output}"
            raise BadInputError(
                f"The job would write over its input {uri}{alias}. Choose another --output."
            )


def refuse_to_replace_users_files(folder: JobFolder, job: JobIdentity) -> None:
    settled, summary = folder.job_of_results(), folder.summary()
    hashed = summary.sha256 if summary else {}
    # Format 1 noted no hashes. Its files may well be ours, and the merge keeps a copy of them.
    unproven = files_of(settled) if settled and settled.format_version == 1 and not hashed else []
    for name in files_of(job):
        if name not in unproven and _foreign_hash(folder, name):
            raise _in_the_way(folder, name, edited=name in hashed)
    # A summary with no job is another's, since our runs write the job first.
    if _is_foreign_json(folder, SUMMARY) or (summary and not folder.job()):
        raise _in_the_way(folder, SUMMARY, edited=False)


def upload_results(
    folder: JobFolder, job: JobIdentity, paths: list[Path], work: Path
) -> dict[str, str]:
    """Upload the files, and return the hash of each file in the folder that we have written."""
    hashes = {path.name: file_sha256(path) for path in paths}
    for name, sha256 in hashes.items():
        if _foreign_hash(folder, name) not in (None, sha256):
            _keep(folder, name, work)
    for name in (JOB, SUMMARY):
        if _is_foreign_json(folder, name):
            _keep(folder, name, work)
    for path in paths:
        folder.storage.write(f"{_NOTES}/{path.name}.{hashes[path.name]}.{job.key}", b"")
        folder.storage.upload(path.name, path)

    # A table that an earlier run asked for holds good for as long as the answers are the same.
    earlier = summary.sha256 if (summary := folder.summary()) else {}
    same_answers = all(earlier.get(name) == hashes[name] for name in (RESULTS, ERRORS))
    for name in ANSWER_FILES:
        if name in hashes or not (stored := _stored_hash(folder, name)):
            continue
        if same_answers and name in earlier:
            hashes[name] = earlier[name]
        elif _is_ours(folder, name, stored):
            logger.info("Removing %s, which had the earlier answers. --format makes one.", name)
            folder.storage.delete(name)
        else:
            logger.warning("%s is left as it is, and is no part of these results.", name)
    return hashes


def has_written(folder: JobFolder, job: JobIdentity) -> bool:
    """Whether an unfinished job has begun to put its files in place."""
    return any(note.key.endswith(job.key) for note in _notes(folder))


def _in_the_way(folder: JobFolder, name: str, edited: bool) -> JobConflictError:
    cause = "was changed after onnxmill wrote it" if edited else "no job there made"
    return JobConflictError(
        f"{folder.uri} has a {name}, which {cause}. Move it, or choose another --output. "
        f"--overwrite starts again, and copies what is not ours to {_KEPT}/."
    )


def _foreign_hash(folder: JobFolder, name: str) -> str | None:
    """The hash of the file, if it holds anything that we did not write."""
    sha256 = _stored_hash(folder, name)
    return None if sha256 in (None, _EMPTY) or _is_ours(folder, name, str(sha256)) else sha256


def _is_ours(folder: JobFolder, name: str, sha256: str) -> bool:
    # In this order: a run writes the note, the file and the summary, and then removes the note.
    if any(note.key.startswith(f"{_NOTES}/{name}.{sha256}.") for note in _notes(folder)):
        return True
    summary = folder.summary()
    return summary is not None and summary.sha256.get(name) == sha256


def _is_foreign_json(folder: JobFolder, name: str) -> bool:
    read = folder.job_of_results if name == JOB else folder.summary
    return bool(folder.storage.stat(name)) and read() is None


def _keep(folder: JobFolder, name: str, work: Path) -> None:
    folder.storage.download(name, copy := work / _KEPT)
    folder.storage.upload(key := f"{_KEPT}/{file_sha256(copy)[:16]}/{name}", copy)
    logger.warning("The earlier %s may hold your work. A copy is %s", name, folder.storage.uri(key))


def _notes(folder: JobFolder) -> Iterable[Entry]:
    return folder.storage.list(_NOTES)


def _stored_hash(folder: JobFolder, name: str) -> str | None:
    try:
        return FileDigest.of(folder.storage, name).sha256
    except MissingObjectError:
        return None


def _identity(uri: str) -> object:
    if "://" in uri:
        return uri
    status = Path(uri).stat()
    return status.st_dev, status.st_ino
