"""Who may ask, and from an HTTP request's bytes to what it asks."""

import asyncio
import hmac
import json
import re
from typing import NamedTuple

from starlette.requests import Request as HttpRequest

from onnxmill.api.errors import ApiError
from onnxmill.config.api import KEY_VARIABLE, ApiConfig, is_loopback
from onnxmill.engine.request import Request, RequestError, parse_request
from onnxmill.engine.request_scalars import as_meant
from onnxmill.errors import invalid
from onnxmill.system.resources import parse_size

# A body that never arrives would keep its place in the queue.
_UPLOAD_SECONDS = 60


class ParsedBody(NamedTuple):
    request: Request
    streamed: bool
    with_usage: bool


def authorize(http: HttpRequest, config: ApiConfig) -> None:
    if config.api_key is None:
        # Any web page can reach loopback through a name of its own that resolves to it.
        host = re.sub(r":\d*$", "", http.headers.get("host", "localhost")).strip("[]")
        if not is_loopback(host):
            raise ApiError(
                403,
                "invalid_host",
                "Without an API key, this server answers only as localhost or 127.0.0.1. "
                f"To reach it by another name, start it with {KEY_VARIABLE} set.",
            )
        return
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(
        given.strip().encode(), config.api_key.get_secret_value().encode()
    )
    if scheme.lower() != "bearer" or not matches:
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, "invalid_api_key", message)


async def read_body(http: HttpRequest, config: ApiConfig) -> bytearray:
    # A web page may post text or a form to any address, but JSON only where it is invited.
    if http.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        message = "Send the body as JSON, with `Content-Type: application/json`."
        raise ApiError(415, "unsupported_media_type", message)
    limit = config.max_body_size
    message = f"The body is over {limit}. Send less, or raise the server's `max_body_size`."
    too_large = ApiError(413, "body_too_large", message)
    most, body = parse_size(limit), bytearray()
    if int(http.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for piece in http.stream():
                body += piece
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        message = f"The body did not arrive within {_UPLOAD_SECONDS} seconds. Send it again."
        raise ApiError(408, "request_timeout", message) from None
    return body


def parse_body(raw: bytearray, url: str) -> ParsedBody:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.", "invalid_request") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.", "invalid_request")
    streamed = as_meant("stream", body.pop("stream", None))
    options = body.pop("stream_options", None)
    if not isinstance(streamed, bool | None):
        raise invalid("stream", "must be true or false")
    with_usage = options.get("include_usage") if isinstance(options, dict) else None
    if not isinstance(options, dict | None) or not isinstance(with_usage, bool | None):
        raise invalid("stream_options", 'must be an object such as {"include_usage": true}')
    return ParsedBody(parse_request(body, url=url), bool(streamed), bool(with_usage))
