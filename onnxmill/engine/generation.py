"""Requests in flight: they are added between steps, and leave as they finish."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeAlias, TypeVar

from onnxmill.engine.answer import Answer, Language
from onnxmill.engine.completion import Completion, Usage
from onnxmill.engine.prompt import encode_prompts
from onnxmill.engine.request import Request, RequestError
from onnxmill.engine.row import Row
from onnxmill.engine.runner import Logits
from onnxmill.engine.scheduler import Scheduler

Key = TypeVar("Key")
Outcome: TypeAlias = Completion | RequestError
# (request's key, token position, the raw logits that follow it). The array is reused afterwards.
Observer: TypeAlias = Callable[[Key, int, Logits], None]

# How far ahead requests are read, to be sorted by length.
_WINDOW_ROWS = 1024
_WINDOW_TOKENS = 2_000_000


@dataclass
class _Job(Generic[Key]):
    key: Key
    chat: bool
    prompt_tokens: int
    answers: list[Answer]


class Generation(Generic[Key]):
    def __init__(
        self,
        scheduler: Scheduler,
        language: Language,
        observe: Observer[Key] | None = None,
        now: datetime | None = None,
    ) -> None:
        self._scheduler = scheduler
        self._language = language
        self._observe = observe
        self._now = now
        self._unfinished: dict[Row, tuple[Answer, _Job[Key]]] = {}

    def add(self, key: Key, request: Request) -> list[Answer]:
        answers = self._accept(key, request)
        self._scheduler.add(answer.row for answer in answers)
        return answers

    def run(self, requests: Iterator[tuple[Key, Request]]) -> Iterator[list[tuple[Key, Outcome]]]:
        """What each step finishes, until the requests run out."""
        scheduler, more = self._scheduler, True
        while more or scheduler.busy:
            if more and len(scheduler.waiting) < scheduler.limits.max_slots:
                more, refused = self._read_window(requests)
                yield refused
            yield self.step()

    def step(self) -> list[tuple[Key, Outcome]]:
        outcomes: list[tuple[Key, Outcome]] = []
        for rows, positions, logits in self._scheduler.step():
            bests = logits.argmax(axis=1).tolist()
            for row, position, row_logits, best in zip(rows, positions, logits, bests, strict=True):
                if row not in self._unfinished:  # Its request failed earlier in this step.
                    continue
                answer, job = self._unfinished[row]
                if self._observe:
                    self._observe(job.key, position, row_logits)
                try:
                    answer.take(position, row_logits, best)
                except RequestError as error:
                    self._retire(job.answers)
                    outcomes.append((job.key, error))
                    continue
                if answer.finish_reason:
                    self._retire([answer])
                    if all(sibling.finish_reason for sibling in job.answers):
                        outcomes.append((job.key, _completion(job)))
        return outcomes

    def _read_window(
        self, requests: Iterator[tuple[Key, Request]]
    ) -> tuple[bool, list[tuple[Key, Outcome]]]:
        """Queue the next requests. Returns whether there may be more, and the refused ones."""
        rows: list[Row] = []
        refused: list[tuple[Key, Outcome]] = []
        tokens, more = 0, False
        for key, request in requests:
            try:
                for answer in self._accept(key, request):
                    rows.append(answer.row)
                    tokens += len(answer.row.tokens)
            except RequestError as error:
                refused.append((key, error))
            if more := len(rows) + len(refused) >= _WINDOW_ROWS or tokens >= _WINDOW_TOKENS:
                break
        self._scheduler.add(rows)
        return more, refused

    def _accept(self, key: Key, request: Request) -> list[Answer]:
        language = self._language
        prompts = encode_prompts(request, language.tokenizer, language.spec, self._now)
        each_choice = (prompt for prompt in prompts for _ in range(request.n))
        answers = [Answer(request, prompt, i, language) for i, prompt in enumerate(each_choice)]
        for answer in answers:
            self._scheduler.limits.check_fits(answer.row)
        prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        job = _Job(key, bool(request.messages), prompt_tokens, answers)
        self._unfinished |= {answer.row: (answer, job) for answer in answers}
        return answers

    def _retire(self, answers: list[Answer]) -> None:
        for answer in answers:
            if self._unfinished.pop(answer.row, None):
                self._scheduler.remove(answer.row)


def _completion(job: _Job[Key]) -> Completion:
    choices = [answer.choice() for answer in job.answers]
    usage = Usage(job.prompt_tokens, sum(len(choice.token_ids) for choice in choices))
    return Completion(choices, usage, job.chat)
