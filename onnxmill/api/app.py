"""The routes."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from onnxmill.api.engine_thread import EngineThread, Ticket
from onnxmill.api.errors import ApiError, unexpected
from onnxmill.api.intake import ParsedBody, authorize, parse_body, read_body
from onnxmill.api.reply import Reply, json_response
from onnxmill.config.api import ApiConfig
from onnxmill.engine.prompt import EncodedPrompt
from onnxmill.engine.request import CHAT_URL, COMPLETIONS_URL, RequestError
from onnxmill.errors import brief, status_and_type
from onnxmill.store.cache import LocalModel

MODELS_URL = "/v1/models"
_LARGE_BODY = 64_000  # bytes

logger = logging.getLogger(__name__)


def create_app(engine: EngineThread, model: LocalModel, config: ApiConfig) -> Starlette:
    service = _Service(engine, model, config)
    routes = [
        Route(CHAT_URL, service, methods=["POST"]),
        Route(COMPLETIONS_URL, service, methods=["POST"]),
        Route(MODELS_URL, service.list_models),
        Route(MODELS_URL + "/{name:path}", service.describe_model),
        Route("/health", service.health),
    ]
    refusals = (RequestError, ApiError, HTTPException, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(refusals, _refuse))


class _Service:
    def __init__(self, engine: EngineThread, model: LocalModel, config: ApiConfig) -> None:
        self._engine = engine
        self._config = config
        self._label = f"{model.name}@{model.version}"
        self._names = {model.name, self._label, config.model}
        self._card: dict[str, Any] = {
            "id": model.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "onnxmill",
        }
        self._open_requests = 0
        # Large bodies are prepared one at a time, so that they cannot take all the threads.
        self._large_turn = asyncio.Lock()
        self._warned_of_name = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Completions, as plain ASGI: one block holds a request from upload to last byte."""
        http = HttpRequest(scope, receive)
        authorize(http, self._config)
        with suppress(ClientDisconnect), self._place_in_queue():
            body = await read_body(http, self._config)
            async with self._large_turn if len(body) > _LARGE_BODY else nullcontext():
                parsed, prompts = await asyncio.to_thread(self._prepare, body, scope["path"])
            self._check_name(parsed.request.model)
            reply = Reply(parsed, self._label, scope, receive, send)
            ticket = Ticket(parsed.request, prompts, parsed.streamed, reply.deliver)
            with self._engine.answering(ticket):
                await reply.send()

    async def list_models(self, http: HttpRequest) -> Response:
        authorize(http, self._config)
        return json_response({"object": "list", "data": [self._card]})

    async def describe_model(self, http: HttpRequest) -> Response:
        authorize(http, self._config)
        if (name := http.path_params["name"]) not in self._names:
            message = f"This server has only the model {self._card['id']}, not {brief(name)}."
            raise ApiError(404, "model_not_found", message)
        return json_response(self._card)

    async def health(self, _: HttpRequest) -> Response:
        return json_response({"status": "ok", "requests": self._open_requests})

    def _prepare(self, body: bytearray, url: str) -> tuple[ParsedBody, list[EncodedPrompt]]:
        parsed = parse_body(body, url)
        return parsed, self._engine.encode(parsed.request)

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._open_requests >= self._config.max_requests:
            message = f"The server has its limit of {self._open_requests} requests. Try again soon."
            raise ApiError(429, "queue_full", message)
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    def _check_name(self, name: str | None) -> None:
        if name is not None and name not in self._names and not self._warned_of_name:
            self._warned_of_name = True
            logger.warning("A request names the model %s. %s answers it.", brief(name), self._label)


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, RequestError):
        return json_response(error.body(), status_and_type(error.code)[0])
    if isinstance(error, HTTPException):
        routes = f"POST {CHAT_URL}, POST {COMPLETIONS_URL} and GET {MODELS_URL}"
        message = f"{http.method} {brief(http.scope['path'])} is not served. We serve {routes}."
        unknown = ApiError(error.status_code, "unknown_url", message)
        return json_response(unknown.body(), unknown.status, error.headers)
    refusal = error if isinstance(error, ApiError) else unexpected(error)
    return json_response(refusal.body(), refusal.status, refusal.headers)
