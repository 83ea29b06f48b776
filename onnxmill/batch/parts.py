"""A job's work in progress.

    parts/KEY/rows/BLOCK.gz                          up to 500 rows, so no shard reads the input
    parts/KEY/rows/BLOCK.arrow.gz                    their cells as Arrow, for `results.parquet`
    parts/KEY/answers/BLOCK.KIND.SINCE-UNTIL.MASK    result or error lines for some of them

MASK has a bit for each row of the block. A listing therefore tells exactly which rows are done,
even where two runs answered the same ones. All parts are gzip, whose checksum guards them.
"""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from onnxmill.batch.lines import OutputLine, row_index
from onnxmill.errors import OnnxmillError
from onnxmill.store import MissingObjectError, Storage

BLOCK_ROWS = 500
BLOCK_BYTES = 4 * 2**20

_ANSWERS = re.compile(r"answers/(\d+)\.(results|errors)\.(\d+)-(\d+)\.([0-9a-f]+)")
_READS = 3


class LostPartError(OnnxmillError):
    """A part is damaged or gone. It is also gone once another run has finished the job."""


@dataclass(frozen=True, slots=True)
class AnswerPart:
    block: int
    ok: bool
    # The time that went into it, in Unix milliseconds.
    since: int
    until: int
    mask: int

    @property
    def key(self) -> str:
        kind = "results" if self.ok else "errors"
        return f"answers/{self.block:07}.{kind}.{self.since}-{self.until}.{self.mask:x}"

    @classmethod
    def parse(cls, key: str) -> Self | None:
        if not (found := _ANSWERS.fullmatch(key)):
            return None
        block, kind, since, until, mask = found.groups()
        return cls(int(block), kind == "results", int(since), int(until), int(mask, 16))


class Ledger:
    """Which rows are done. A row that has both a result and an error counts as answered."""

    def __init__(self, parts: Iterable[AnswerPart]) -> None:
        self.parts: dict[int, list[AnswerPart]] = defaultdict(list)
        self._done: dict[int, int] = defaultdict(int)
        answered: dict[int, int] = defaultdict(int)
        for part in parts:
            self.parts[part.block].append(part)
            self._done[part.block] |= part.mask
            answered[part.block] |= part.mask if part.ok else 0
        self.done = sum(mask.bit_count() for mask in self._done.values())
        self.errors = self.done - sum(mask.bit_count() for mask in answered.values())

    def pending(self, block: int, rows: range) -> list[int]:
        """The rows of a block that have neither a result nor an error."""
        done = self._done.get(block, 0)
        if done.bit_count() == len(rows):
            return []
        return [row for row in rows if not done >> (row - rows.start) & 1]

    @property
    def has_new_answers(self) -> bool:
        """Whether the engine has answered a row, as opposed to an earlier job."""
        return any(part.ok for part in self.timed_parts())

    def timed_parts(self) -> list[AnswerPart]:
        return [part for parts in self.parts.values() for part in parts if part.until]


def busy_seconds(parts: Iterable[AnswerPart]) -> float:
    """For how long at least one worker was generating. Pauses between runs do not count."""
    total = reached = 0
    for since, until in sorted((part.since, part.until) for part in parts):
        total += max(0, until - max(since, reached))
        reached = max(reached, until)
    return total / 1000


class Parts:
    def __init__(self, output: Storage, job_key: str) -> None:
        self._storage = output.child(f"parts/{job_key}")

    def write_rows(self, block: int, lines: list[bytes]) -> None:
        self._write(f"rows/{block:07}.gz", lines)

    def read_rows(self, block: int) -> list[bytes]:
        return self._read(f"rows/{block:07}.gz")

    def write_arrow(self, block: int, lines: list[bytes]) -> None:
        self._write(f"rows/{block:07}.arrow.gz", lines)

    def read_arrow(self, block: int) -> list[bytes]:
        return self._read(f"rows/{block:07}.arrow.gz")

    def write_answers(
        self, block: int, start: int, answers: list[OutputLine], span: tuple[int, int] = (0, 0)
    ) -> None:
        """`start` is the index of the block's first row."""
        for ok in (True, False):
            if chosen := [answer for answer in answers if answer.ok == ok]:
                mask = sum(1 << (answer.row - start) for answer in chosen)
                part = AnswerPart(block, ok, *span, mask)
                self._write(part.key, [answer.line for answer in chosen])

    def ledger(self) -> Ledger:
        parts = (AnswerPart.parse(entry.key) for entry in self._storage.list("answers/"))
        return Ledger(part for part in parts if part)

    def read_answers(self, ledger: Ledger, block: int) -> Iterator[OutputLine]:
        """Each finished row of the block once, in order."""
        answers: dict[int, OutputLine] = {}
        for part in sorted(ledger.parts.get(block, ()), key=lambda part: part.ok):
            try:
                lines = self._read(part.key)
            except LostPartError:
                self._storage.delete(part.key)  # so that the next run answers its rows again
                raise
            answers |= {(row := row_index(line)): OutputLine(row, part.ok, line) for line in lines}
        return (answers[row] for row in sorted(answers))

    def _write(self, key: str, lines: list[bytes]) -> None:
        self._storage.write(key, gzip.compress(b"".join(lines), compresslevel=1, mtime=0))

    def _read(self, key: str) -> list[bytes]:
        for _ in range(_READS):  # the damage may have happened on the way here
            try:
                if lines := gzip.decompress(self._storage.read(key)).splitlines(keepends=True):
                    return lines
            except (gzip.BadGzipFile, EOFError, zlib.error):
                continue
            except MissingObjectError:
                break
        remedy = "" if key.startswith("answers/") else " with --retry-errors"
        raise LostPartError(
            f"{self._storage.uri(key)} is damaged or gone. "
            f"Run the same command again{remedy}: it makes that part anew and keeps the others."
        )
