"""A stand-in for the Hugging Face Hub on loopback, which the real Hub client talks to."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, file_download

# A data set is pushed as `datasets/OWNER/NAME`.
_REPO = r"(?P<repo>(datasets/)?[^/]+/[^/?]+)"
_INFO = re.compile(rf"/api/(models/|(?=datasets/)){_REPO}(/revision/(?P<revision>[^?]+))?")
_FILE = re.compile(rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>[^?]+)")


class MockHub:
    """`downloads` names each file that was sent. `status` makes every request fail."""

    def __init__(self, cache):
        self.branches = {}
        self.commits = {}
        self.gated = set()
        self.status = None
        self.flips = 0
        # While it is unset, a download stops half-way.
        self.flowing = threading.Event()
        self.flowing.set()
        self.downloads = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        # For a child process; the client reads these once, as it is imported.
        self.environment = {
            "HF_ENDPOINT": self.endpoint,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_OFFLINE": "0",
        }
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def push(self, repo, files, branch="main"):
        """Commit `files`, a mapping from names to bytes, and return the commit."""
        commit = hashlib.sha1(f"{repo}{len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = dict(files)
        self.branches.setdefault(repo, {})[branch] = commit
        return commit

    def stop(self):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        asked = _INFO.match(self.path) or _FILE.match(self.path)
        if hub.status or not asked:
            return self._reply(hub.status or 404)
        if asked["repo"] not in hub.branches:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        revision = unquote(asked["revision"] or "main")
        commit = hub.branches[asked["repo"]].get(revision, revision)
        if commit not in hub.commits:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if asked.re is _INFO:
            siblings = [_sibling(name, data) for name, data in files.items()]
            info = {"id": asked["repo"], "sha": commit, "siblings": siblings}
            return self._reply(200, body=json.dumps(info).encode())
        # As on the real Hub, anyone may list a gated model, but not read its files.
        if asked["repo"] in hub.gated:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        name = unquote(asked["name"])
        if name not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        body = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if self.command == "GET":
            hub.downloads.append(name)
            if hub.flips:
                hub.flips -= 1
                body = bytes([body[0] ^ 1]) + body[1:]
        return self._reply(200, headers, body)

    do_HEAD = do_GET

    def _reply(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if "ETag" in headers:
                self.server.hub.flowing.wait()
            with suppress(ConnectionError):
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *arguments):
        pass


def _sibling(name, data):
    sibling = {"rfilename": name, "size": len(data)}
    if name.endswith((".safetensors", ".bin", ".parquet", ".arrow")):
        sha256 = hashlib.sha256(data).hexdigest()
        sibling["lfs"] = {"size": len(data), "sha256": sha256, "pointerSize": 130}
    return sibling


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """The mock, with this process's Hub client pointed at it and at an empty cache."""
    hub = MockHub(tmp_path / "hub-cache")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Clients before 1.0 keep a copy of their own.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.environment["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield hub
    hub.stop()
