"""A source model's part in an evaluation: PyTorch's answers, saved a piece at a time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from onnxmill.batch.job import Job
from onnxmill.config.names import VERSION_LENGTH
from onnxmill.engine.completion import Completion
from onnxmill.engine.request import Request
from onnxmill.errors import BadInputError, RequestError
from onnxmill.evaluation.answers import Answer
from onnxmill.evaluation.jobs import Entry
from onnxmill.evaluation.result import Contestant
from onnxmill.progress import Progress
from onnxmill.prompts.rows import PromptRow
from onnxmill.store import Storage
from onnxmill.store.documents import StoredDocument
from onnxmill.store.manifest import Manifest, fingerprint

ANSWERING = "Answering in PyTorch"
# Each piece loads the model again, and an interrupted one is lost.
PIECE_ROWS = 256

Answerer: TypeAlias = Callable[[list[Request], Progress], Sequence[Completion | RequestError]]

logger = logging.getLogger(__name__)


class _Piece(StoredDocument):
    ids: list[str]
    answers: list[Answer]


def published(entry: Entry) -> Manifest:
    if entry.manifest is None:
        raise BadInputError(
            f"{entry.model.requested} has no manifest, so its source is not known. "
            "Give a published or a pulled model, or drop --pytorch."
        )
    return entry.manifest


def source_key(manifest: Manifest) -> str:
    """The same for all builds of one model, whatever their names and precisions."""
    made = manifest.provenance
    revisions = [made.revision, made.base_revision]
    patches = [made.patches, made.setting("patches")]
    return fingerprint(revisions=revisions, patches=patches)[:VERSION_LENGTH]


@dataclass(frozen=True)
class SourceAnswers:
    """To the requests of `job`, which is that of one of the source's builds."""

    entry: Entry
    job: Job
    output: Storage

    @property
    def key(self) -> str:
        return source_key(published(self.entry))

    @property
    def storage(self) -> Storage:
        settings = self.job.settings.model_dump(exclude_defaults=True)
        requests = fingerprint(input=self.job.input_sha256, settings=settings)[:VERSION_LENGTH]
        return self.output.child(f"pytorch/{self.key}/{requests}")

    def contestant(self, title: str) -> Contestant:
        made = published(self.entry).provenance
        return Contestant(
            model=made.source,
            title=title,
            version=made.revision,
            runtime="pytorch",
            precision="fp32",
            output=self.storage.uri().rstrip("/"),
        )

    def missing_pieces(self) -> list[int]:
        """By their first rows."""

        def is_done(start: int) -> bool:
            answers = self._piece(start)
            retried = self.entry.job.retry_errors and any(answer.error for answer in answers)
            return len(answers) == min(PIECE_ROWS, self.job.rows - start) and not retried

        return [start for start in range(0, self.job.rows, PIECE_ROWS) if not is_done(start)]

    def complete(
        self,
        rows: Iterator[PromptRow],
        open_pytorch: Callable[[], AbstractContextManager[Answerer]],
        progress: Progress,
    ) -> None:
        if not (missing := set(self.missing_pieces())):
            return
        logger.info("Answering with %s in PyTorch.", published(self.entry).provenance.source)
        with open_pytorch() as answer:
            for start in range(0, self.job.rows, PIECE_ROWS):
                piece = list(islice(rows, PIECE_ROWS))
                if start in missing:
                    answers = self._answer(start, piece, answer, progress)
                    ids = [row.id for row in piece]
                    _Piece(ids=ids, answers=answers).write(self.storage, _key(start))

    def read(self) -> Iterator[Answer]:
        for start in range(0, self.job.rows, PIECE_ROWS):
            yield from self._piece(start)

    def _answer(
        self, start: int, rows: list[PromptRow], answer: Answerer, progress: Progress
    ) -> list[Answer]:
        def overall(activity: str, done: int, total: int) -> None:
            progress(ANSWERING, start + (done if activity == ANSWERING else 0), self.job.rows)

        requests = [self.job.request_of(row.request, row.id) for row in rows if row.request]
        outcomes = iter(answer(requests, overall))
        return [
            Answer(error=row.fault.message) if row.fault else Answer.of_outcome(next(outcomes))
            for row in rows
        ]

    def _piece(self, start: int) -> list[Answer]:
        piece = _Piece.read(self.storage, _key(start))
        return piece.answers[: self.job.rows - start] if piece else []


def _key(start: int) -> str:
    return f"{start:09}.json"
