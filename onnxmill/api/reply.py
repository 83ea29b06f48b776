"""From the engine's events to one HTTP response, whole or streamed."""

import asyncio
import json
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from onnxmill.api.deltas import delta_bodies
from onnxmill.api.engine_thread import Event
from onnxmill.api.intake import ParsedBody
from onnxmill.engine.completion import Completion, envelope

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the pieces back
]


def json_response(
    body: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # Escaped to ASCII, since an error may quote text that UTF-8 cannot hold.
    return Response(json.dumps(body), status, headers, "application/json")


class Reply:
    def __init__(
        self, parsed: ParsedBody, model: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._parsed = parsed
        self._identity = (uuid.uuid4().hex, model, int(time.time()))
        self._scope, self._receive, self._send = scope, receive, send
        self._events: asyncio.Queue[Event | ClientDisconnect] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def deliver(self, event: Event) -> None:
        """Any thread may call it."""
        with suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def send(self) -> None:
        """Nothing is sent before the first event, so that a refusal still gets its status."""
        watch = asyncio.create_task(self._watch_client())
        try:
            event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Completion):
                text = await asyncio.to_thread(self._whole_text, event)
                response = Response(text, media_type="application/json")
                await response(self._scope, self._receive, self._send)
            else:
                await self._stream(event)
        finally:
            watch.cancel()

    def _whole_text(self, completion: Completion) -> str:
        """Choice by choice, since no other thread runs during one call of `dumps`."""
        choices = (
            json.dumps(replace(completion, choices=[choice]).body(*self._identity)["choices"][0])
            for choice in completion.choices
        )
        rest = replace(completion, choices=[]).body(*self._identity)
        del rest["choices"]
        return f'{json.dumps(rest).removesuffix("}")}, "choices": [{", ".join(choices)}]}}'

    async def _stream(self, event: Event | ClientDisconnect) -> None:
        chat = bool(self._parsed.request.messages)
        chunk = envelope(*self._identity, chat=chat, streamed=True)
        if self._parsed.with_usage:
            chunk["usage"] = None
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while isinstance(event, list):
            choices = [body for delta in event for body in delta_bodies(delta, chat)]
            await self._write([json.dumps(chunk | {"choices": [choice]}) for choice in choices])
            event = await self._events.get()
        if isinstance(event, ClientDisconnect):
            raise event
        if not isinstance(event, Completion):
            await self._write([json.dumps(event.body())])
        elif self._parsed.with_usage:
            await self._write([json.dumps(chunk | {"choices": [], "usage": event.usage.body()})])
        await self._write(["[DONE]"], more=False)

    async def _write(self, messages: list[str], more: bool = True) -> None:
        body = "".join(f"data: {message}\n\n" for message in messages).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._events.put_nowait(ClientDisconnect())
