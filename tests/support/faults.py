"""A proxy on loopback that stands before the test S3 server and makes requests go wrong."""

import http.client
import random
import threading
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

_REFUSALS = {
    "500": (500, "InternalError"),
    "503": (503, "SlowDown"),
    "expired": (403, "InvalidAccessKeyId"),
    "full": (507, "InsufficientStorage"),
}
# "cut" ends a download half-way; "flip" changes one bit of a download, or of an upload;
# "outage" hangs up at once; "lost-reply" lets the server do the work and then hangs up.
FAULTS = (*_REFUSALS, "cut", "flip", "outage", "lost-reply")


@dataclass
class _Rule:
    fault: str | tuple[int, str]
    times: float
    method: str | None
    path: str
    after: int
    chance: float


class FaultProxy:
    """`requests` lists each (method, path) seen; `injected` counts the faults that took place."""

    def __init__(self, upstream, seed=0):
        self.upstream = urlsplit(upstream).netloc
        self.requests = []
        self.injected = Counter()
        self._rules = []
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def environment(self):
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ENDPOINT_URL_S3": self.endpoint}

    def inject(self, fault, times=1, method=None, path="", after=0, chance=1.0):
        """Spoil requests whose URL contains `path`, once `after` of them have gone by.

        A fault is one of `FAULTS`, or a refusal's status and code. With `times=None` it lasts
        until `clear`.
        """
        assert fault in FAULTS or isinstance(fault, tuple)
        with self._lock:
            self._rules.append(_Rule(fault, times or float("inf"), method, path, after, chance))

    def clear(self):
        with self._lock:
            self._rules.clear()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request, body):
        """For a subclass that plays a stricter server: its own status and XML, or None."""

    def draw(self, method, path, possible):
        """The first of the `possible` faults that a rule has in store for this request."""
        with self._lock:
            for rule in self._rules:
                fits = rule.method in (None, method) and rule.path in path
                kind = "500" if isinstance(rule.fault, tuple) else rule.fault
                if not (fits and rule.times and kind in possible):
                    continue
                if rule.after:
                    rule.after -= 1
                elif self._random.random() < rule.chance:
                    rule.times -= 1
                    self.injected[rule.fault] += 1
                    return rule.fault
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients that are killed, and a server that is stopped, are part of the tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, method, path = self.server.proxy, self.command, unquote(self.path)
        proxy.requests.append((method, path))
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        possible = [*_REFUSALS, "outage", "lost-reply"]
        if method == "PUT" and sent:
            possible.append("flip")
        fault = proxy.draw(method, path, possible)
        refused = _REFUSALS.get(fault, fault)
        if own := refusal(*refused) if isinstance(refused, tuple) else proxy.answer(self, sent):
            status, body = own
            self._reply(status, [("Content-Length", len(body))], body)
            return
        if fault != "outage":
            status, headers, body = self._forward(_flipped(sent) if fault == "flip" else sent)
            if not fault and method == "GET" and "?" not in self.path and status < 300 and body:
                fault = proxy.draw(method, path, ["cut", "flip"])
                body = {"cut": body[: len(body) // 2], "flip": _flipped(body)}.get(fault, body)
            if fault != "lost-reply":
                self._reply(status, headers, body)
        self.close_connection = fault in ("outage", "lost-reply", "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _forward(self, body):
        # The Host header goes along unchanged, since the signature covers it.
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        upstream = http.client.HTTPConnection(self.server.proxy.upstream, timeout=120)
        try:
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            content = reply.read()
        finally:
            upstream.close()
        own = ("content-length", "transfer-encoding", "connection")
        kept = [(name, value) for name, value in reply.getheaders() if name.lower() not in own]
        length = reply.getheader("Content-Length", len(content))
        return reply.status, [*kept, ("Content-Length", length)], content

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def refusal(status, code):
    return status, f"<Error><Code>{code}</Code><Message>Injected</Message></Error>".encode()


def _flipped(data):
    changed = bytearray(data)
    changed[len(changed) // 2] ^= 1
    return bytes(changed)


@pytest.fixture
def faulty_s3(s3_server, s3_uri, monkeypatch):
    """The proxy, with the environment pointing at it. Use it together with `s3_uri`."""
    with FaultProxy(s3_server.endpoint) as proxy:
        for name, value in proxy.environment.items():
            monkeypatch.setenv(name, value)
        yield proxy
