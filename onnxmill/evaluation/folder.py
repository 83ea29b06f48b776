"""An evaluation's output: a job for each model under `models/`, and the scores beside them."""

from os.path import realpath, relpath

from onnxmill.errors import BadInputError
from onnxmill.evaluation.result import EVALUATION, PAGE, Evaluation
from onnxmill.prompts.files import is_on_hub
from onnxmill.prompts.folders import matching, split_pattern
from onnxmill.store import open_storage
from onnxmill.store.documents import StoredDocument

_UNFINISHED = "unfinished.json"


class _Unfinished(StoredDocument):
    # The version that each reference meant when the evaluation began, since a tag may move.
    versions: dict[str, str]


class EvaluationFolder:
    def __init__(self, uri: str) -> None:
        self.storage = open_storage(uri)
        self.uri = self.storage.uri().rstrip("/")

    def job_of(self, name: str, version: str) -> str:
        return f"{self.uri}/models/{name}-{version}"

    def refuse_to_be_read_as(self, input: str) -> None:
        """Each job checks its own files, which lie deeper than ours."""
        if is_on_hub(input):
            return
        folder, pattern = split_pattern(input)
        ours = (realpath(self.storage.uri(name)) for name in (EVALUATION, PAGE, _UNFINISHED))
        names = (relpath(path, realpath(folder.uri())) for path in ours)
        if pattern and matching([name for name in names if not name.startswith("../")], pattern):
            raise BadInputError(
                f"The input {input} would match the scores in {self.uri}, so they would be read "
                "as prompts. Choose another --output."
            )

    def refuse_to_replace_users_files(self) -> None:
        if taken := next(filter(self.storage.stat, (EVALUATION, PAGE)), None):
            foreign = BadInputError(
                f"{self.storage.uri(taken)} is damaged, or is not onnxmill's. "
                "Move it, or choose another --output."
            )
            if taken != EVALUATION:
                raise foreign
            Evaluation.decode(self.storage.read(taken), self.storage.uri(taken), damaged=foreign)

    def versions_begun_with(self) -> dict[str, str]:
        unfinished = _Unfinished.read(self.storage, _UNFINISHED)
        return unfinished.versions if unfinished else {}

    def begin(self, versions: dict[str, str]) -> None:
        _Unfinished(versions=versions).write(self.storage, _UNFINISHED)

    def conclude(self, evaluation: Evaluation, page: str) -> None:
        """The scores go first, since they show that the page beside them is ours."""
        self.storage.write(EVALUATION, evaluation.encode())
        self.storage.write(PAGE, page.encode(errors="replace"))
        self.storage.delete(_UNFINISHED)
