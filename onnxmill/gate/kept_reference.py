"""Lets one run of PyTorch serve every later export of the same source.

PyTorch's logits hold for certain tokens, and each precision would write its own. So a later
artifact decodes the answers that the first one wrote.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from zipfile import ZipFile

from onnxmill.artifact import ModelSpec
from onnxmill.config.gate import GateSettings
from onnxmill.gate import metrics, reference_file, verdict
from onnxmill.gate.metrics import TraceDistances
from onnxmill.gate.passes import Pass
from onnxmill.gate.reference.scoring import ReferenceFindings
from onnxmill.gate.reference_file import KeptPass, ReferenceIndex
from onnxmill.gate.traces import TEXT, Case
from onnxmill.store.manifest import fingerprint, library_versions
from onnxmill.store.storage import tidying
from onnxmill.system.paths import cache_dir

_LIBRARIES = ("onnxmill", "torch", "transformers")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceIdentity:
    """What a caller knows about the folder that PyTorch reads."""

    fingerprint: str  # of its weights, config and code
    check_unchanged: Callable[[], None]  # raises if they no longer have it
    afresh: bool = False  # Replace what is kept, and do not use it.


class KeptReference:
    """Without a source, nothing is found and nothing is kept."""

    def __init__(self, source: SourceIdentity | None, rows: list[Case], spec: ModelSpec) -> None:
        self._source, self._rows, self._spec = source, rows, spec
        self._found: tuple[ZipFile, ReferenceIndex] | None = None
        self._fresh: ReferenceFindings | None = None
        key = fingerprint(
            format=ReferenceIndex.newest_format,
            source=source and source.fingerprint,
            rows=rows,
            rope_switch=spec.rope_switch,
            libraries=library_versions(*_LIBRARIES),
        )
        self._path = cache_dir() / "references" / f"{key[:32]}{reference_file.SUFFIX}"

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._source and not self._source.afresh:
                with self._unless_unreadable(), suppress(FileNotFoundError):
                    archive = stack.enter_context(ZipFile(self._path))
                    self._found = archive, ReferenceIndex.read(archive)
                    with suppress(OSError):  # The time only orders evictions.
                        os.utime(self._path)
            yield

    @property
    def rows(self) -> list[Case]:
        """Each is held to its kept answer, if there is one."""
        if not self._found:
            return self._rows
        answers = iter(self._found[1].answers)
        return [r if r.kind == TEXT else replace(r, script=next(answers)) for r in self._rows]

    def findings(
        self, passes: list[Pass], run: Callable[[list[Pass]], ReferenceFindings]
    ) -> ReferenceFindings:
        """Fills the files of the passes. `run` compares the tokenizers, and runs those it gets."""
        if self._found and (restored := self._restore(*self._found, passes)):
            index = self._found[1]
            logger.info("Using PyTorch's results from an earlier export of this source.")
            return replace(
                run([]),
                description=index.description,
                peak_activation=index.peak_activation,
                ties=[one.ties for one in restored],
            )
        self._fresh = run(passes)
        return self._fresh

    def keep(self, passes: list[Pass], scores: Sequence[TraceDistances], spare_disk: int) -> None:
        """`scores` are those of the graph that answered, before any tie is settled.

        The recipe's limits do not count: a refusal by tight ones leaves good answers, and loose
        ones may pass a broken model's, on which the next gate would prove little.
        """
        findings, usable = self._fresh, GateSettings().limits("int4")
        if not (self._source and findings and scores) or findings.tokenizer_faults:
            return
        if verdict.breaches("", metrics.summarize(scores), usable):
            return
        self._source.check_unchanged()
        index = ReferenceIndex(
            answers=[one.trace.tokens[one.trace.first + 1 :] for one in scores],
            answered_at=self._found[1].answered_at if self._found else self._spec.precision,
            passes=[
                KeptPass.model_validate(vars(one) | {"ties": ties})
                for one, ties in zip(passes, findings.ties, strict=True)
            ],
            description=findings.description,
            peak_activation=findings.peak_activation,
        )
        with tidying("PyTorch's results were not kept for the next export."):
            reference_file.write(self._path, index, passes, spare_disk)

    def borrowed(self, scores: Sequence[TraceDistances]) -> list[str]:
        """A note, if these answers are not the ones that the artifact would have written."""
        if not self._found or all(one.leading(one.ours) == len(one.ours) for one in scores):
            return []
        return [
            f"The answers that were scored are those of an earlier {self._found[1].answered_at} "
            "build of this source, so PyTorch's results for them could be used again. To score "
            "this artifact's own, and count how they end, build it again with --force."
        ]

    def _restore(
        self, archive: ZipFile, index: ReferenceIndex, passes: list[Pass]
    ) -> list[KeptPass]:
        """All of the passes, or none."""
        numbers = [
            next((number for number, kept in enumerate(index.passes) if kept.serves(one)), -1)
            for one in passes
        ]
        if -1 in numbers:
            return []
        with self._unless_unreadable():
            for number, one in zip(numbers, passes, strict=True):
                reference_file.extract(archive, number, one)
            return [index.passes[number] for number in numbers]
        for one in passes:  # PyTorch appends to these.
            one.file.unlink(missing_ok=True)
            one.stream_file.unlink(missing_ok=True)
        return []

    @contextmanager
    def _unless_unreadable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A damaged header makes zipfile raise errors of many kinds.
            logger.warning("%s cannot be used, so PyTorch runs again. %s", self._path, error)
