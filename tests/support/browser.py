"""Our pages in a real Chromium. One page frames every case, and says what it found in each."""

import html
import json
import os
import re
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

HOSTILE = (
    "\"'></title></style></pre></svg><script>window.ran=1</script>"
    "<img src=/fetched onerror=window.ran=1>{{ 7 * 7 }}&amp;%s"
)
_INSPECT = """
onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const view = frame.contentWindow, page = view.document;
    const all = selector => [...page.querySelectorAll(selector)];
    const texts = selector => all(selector).map(element => element.textContent);
    const boxes = selector => all(selector).map(element => element.getBoundingClientRect());
    const rgb = name => view.getComputedStyle(page.body)[name].match(/\\d+/g).map(Number);
    found[frame.name] = {
      title: page.title, text: page.body.innerText, ran: Boolean(view.ran),
      active: all("script, img, a, iframe, [onerror]").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      paper: rgb("backgroundColor"), ink: rgb("color"),
      %s
    };
  }
  document.querySelector("output").textContent = JSON.stringify(found);
};
"""


def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no chromium on PATH.")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync no-proxy-server"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    return [found, *(f"--{flag}" for flag in flags.split())]


def look_at(pages, frames, findings, folder):
    """What each frame shows, by its name, and as `requested` the paths that were fetched.

    `pages` is HTML by name, and `frames` has (page, width, colour scheme) by name. `findings` are
    the members of a JavaScript object, which may call `all`, `texts` and `boxes` with a selector.
    """
    site, requested = folder / "site", set()
    site.mkdir()
    for name, page in pages.items():
        # Without its policy, which would hide a fault in the escaping, and any fetch.
        unguarded, policies = re.subn('<meta http-equiv="Content-Security.*', "", page)
        assert policies == 1
        (site / f"{name}.html").write_text(unguarded, encoding="utf-8")
    tags = "".join(
        f'<iframe name={name} src={page}.html width={width} style="color-scheme:{scheme}"></iframe>'
        for name, (page, width, scheme) in frames.items()
    )
    (site / "index.html").write_text(
        f"<link rel=icon href=data:,>{tags}<output></output><script>{_INSPECT % findings}</script>"
    )

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested.add(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        command = [*chromium(), f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            dom = subprocess.check_output([*command, url], encoding="utf-8", timeout=300)
        finally:
            server.shutdown()
    found = json.loads(html.unescape(re.search("<output>(.*?)</output>", dom, re.DOTALL)[1]))
    views = {name: SimpleNamespace(**view) for name, view in found.items()}
    return SimpleNamespace(requested=requested, **views)
