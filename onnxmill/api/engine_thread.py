"""The one thread that steps the engine. Requests join and leave its batch between steps."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeAlias

from onnxmill.api.errors import ApiError, unexpected
from onnxmill.engine.deltas import Delta, DeltaReader
from onnxmill.engine.generation import Generation, Outcome
from onnxmill.engine.model import Model
from onnxmill.engine.prompt import EncodedPrompt, encode_prompts
from onnxmill.engine.request import Request, RequestError

# A streamed request gets deltas first. Anything else is a request's last event.
Event: TypeAlias = list[Delta] | Outcome | ApiError


@dataclass(frozen=True, eq=False)
class Ticket:
    request: Request
    prompts: list[EncodedPrompt]
    streamed: bool
    deliver: Callable[[Event], None]  # The engine's thread calls it.


class EngineThread:
    def __init__(self, model: Model) -> None:
        self._model = model
        # None asks the thread to end.
        self._commands: queue.SimpleQueue[tuple[Literal["add", "cancel"], Ticket] | None] = (
            queue.SimpleQueue()
        )
        # Only the engine's thread touches this.
        self._unfinished: dict[Ticket, list[DeltaReader]] = {}
        self._thread = threading.Thread(target=self._run, name="onnxmill-engine", daemon=True)
        self._thread.start()

    def encode(self, request: Request) -> list[EncodedPrompt]:
        """Call it on another thread: on the engine's, it would keep every client waiting."""
        try:
            return encode_prompts(request, self._model.tokenizer, self._model.spec)
        except RequestError:
            raise
        except Exception as error:
            raise unexpected(error) from None

    @contextmanager
    def answering(self, ticket: Ticket) -> Iterator[None]:
        """Leaving the block frees the request's slots."""
        self._commands.put(("add", ticket))
        try:
            yield
        finally:
            self._commands.put(("cancel", ticket))

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                with self._model.generation() as generation:
                    while self._follow_commands(generation):
                        self._step(generation)
                return
            except Exception as error:  # It costs this batch, and the next one starts clean.
                failure = unexpected(error)
                for ticket in list(self._unfinished):
                    self._end(ticket, failure)

    def _follow_commands(self, generation: Generation[Ticket]) -> bool:
        """Returns when there is a step to make, or False when the thread must end."""
        while not (generation.busy and self._commands.empty()):
            if (command := self._commands.get()) is None:
                return False
            action, ticket = command
            if action == "add":
                self._add(generation, ticket)
            elif self._unfinished.pop(ticket, None) is not None:
                generation.cancel(ticket)
        return True

    def _add(self, generation: Generation[Ticket], ticket: Ticket) -> None:
        try:
            writers = generation.add(ticket, ticket.request, ticket.prompts)
        except Exception as error:
            ticket.deliver(error if isinstance(error, RequestError) else unexpected(error))
        else:
            self._unfinished[ticket] = list(map(DeltaReader, writers)) if ticket.streamed else []

    def _step(self, generation: Generation[Ticket]) -> None:
        outcomes = generation.step()
        for ticket, outcome in outcomes:
            if isinstance(outcome, RequestError):
                self._end(ticket, outcome)
        for ticket, readers in self._unfinished.items():
            if deltas := [delta for reader in readers if (delta := reader.read())]:
                ticket.deliver(deltas)
        for ticket, outcome in outcomes:
            self._end(ticket, outcome)

    def _end(self, ticket: Ticket, event: Event) -> None:
        if self._unfinished.pop(ticket, None) is not None:
            ticket.deliver(event)
