"""`report.html` in a real Chromium. One page frames every case, and says what it found in each."""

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

from onnxmill.config.gate import GateSettings
from onnxmill.gate import validation as gate
from onnxmill.gate.figures import AnswerSpan, LayerDeviation, Sample
from onnxmill.gate.page import render_page
from onnxmill.gate.report import Origin, Report

HOSTILE = (
    "\"'></title></style></pre></svg><script>window.ran=1</script>"
    "<img src=/fetched onerror=window.ran=1>{{ 7 * 7 }}&amp;%s"
)
# name: (page, width, colour scheme)
FRAMES = {
    "light": ("sound", 1100, "light"),
    "dark": ("sound", 1100, "dark"),
    "phone": ("sound", 375, "light"),
    "hostile": ("hostile", 375, "light"),
    "bare": ("bare", 1100, "light"),
}
INSPECT = """
onload = () => {
  const found = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const view = frame.contentWindow, page = view.document;
    const all = selector => [...page.querySelectorAll(selector)];
    const texts = selector => all(selector).map(element => element.textContent);
    const heights = selector => all(selector).map(bar => bar.getBoundingClientRect().height);
    const rgb = name => view.getComputedStyle(page.body)[name].match(/\\d+/g).map(Number);
    found[frame.name] = {
      title: page.title, text: page.body.innerText, ran: Boolean(view.ran),
      active: all("script, img, a, iframe, [onerror]").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      paper: rgb("backgroundColor"), ink: rgb("color"),
      verdict: texts("#verdict"), marks: texts("#samples article mark"),
      instead: texts("#samples article .instead"), prompts: texts(".prompt"),
      added: texts(".added"), removed: texts(".removed"), kinds: texts("#kinds td:first-child"),
      layers: heights("#layers rect"), positions: heights("#positions rect"),
    };
  }
  document.querySelector("output").textContent = JSON.stringify(found);
};
"""


@pytest.fixture(scope="module")
def chromium():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("There is no chromium on PATH.")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync no-proxy-server"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    return [found, *(f"--{flag}" for flag in flags.split())]


@pytest.fixture(scope="module")
def report(chromium, tiny_int8, tiny_source, tmp_path_factory):
    settings = GateSettings(prompt_count=5, positions=400)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gate, "run_isolated", lambda job, *args, **kwargs: job(*args, **kwargs))
        return gate.validate(tiny_int8, tiny_source, settings, tmp_path_factory.mktemp("work"))


def with_hostile_text(report):
    """In every place that a model, its files or a prompt can reach."""
    answer = [AnswerSpan(text=HOSTILE), AnswerSpan(text=HOSTILE, instead=HOSTILE)]
    figures = report.figures.model_copy(update={"worst_prompt": HOSTILE})
    diff = f"-old\n+{HOSTILE}\n+safe \u202e\x1b[2K\n"
    return report.model_copy(
        update={
            **{key: [HOSTILE] for key in ("reasons", "advice", "loosened", "notes")},
            **{key: {HOSTILE: figures} for key in ("graphs", "kinds")},
            "model_type": HOSTILE,
            "reference": HOSTILE,
            "figures": figures,
            "sizes": {HOSTILE: 1},
            "layers": [LayerDeviation(name=HOSTILE, error=None), *report.layers],
            "samples": [Sample(name=HOSTILE, prompt=HOSTILE, answer=answer, mean_kl=1)],
            "origin": Origin(
                name=HOSTILE, source=HOSTILE, revision=HOSTILE, patches=[HOSTILE], diff=diff
            ),
        }
    )


@pytest.fixture(scope="module")
def seen(chromium, report, tmp_path_factory):
    site, requested = tmp_path_factory.mktemp("site"), set()
    bare = Report(**report.model_dump(include={"model_type", "precision", "provider", "limits"}))
    pages = {
        "sound": report,
        "hostile": with_hostile_text(report),
        "bare": bare.model_copy(update={"reasons": ["engine.onnx failed."]}),
    }
    for name, one in pages.items():
        # Without its policy, which would hide a fault in the escaping, and any fetch.
        page, policies = re.subn('<meta http-equiv="Content-Security.*', "", render_page(one))
        assert policies == 1
        (site / f"{name}.html").write_text(page, encoding="utf-8")
    frames = "".join(
        f'<iframe name={name} src={page}.html width={width} style="color-scheme:{scheme}"></iframe>'
        for name, (page, width, scheme) in FRAMES.items()
    )
    (site / "index.html").write_text(
        f"<link rel=icon href=data:,>{frames}<output></output><script>{INSPECT}</script>"
    )

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested.add(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
        try:
            dom = subprocess.check_output(
                [*chromium, profile, "--dump-dom", f"http://127.0.0.1:{server.server_port}/"],
                encoding="utf-8",
                timeout=300,
            )
        finally:
            server.shutdown()
    found = json.loads(html.unescape(re.search("<output>(.*?)</output>", dom, re.DOTALL)[1]))
    views = {name: SimpleNamespace(**view) for name, view in found.items()}
    return SimpleNamespace(requested=requested, **views)


def test_it_shows_the_verdict_and_figures(seen, report):
    page = seen.light
    assert page.verdict == ["Passed"]
    assert page.kinds == list(report.kinds)
    for figure in (
        f"{report.figures.mean_kl:.2g}",
        "limit 0.015",
        f"{report.figures.top1_agreement:.1%}",
        f"{report.perplexity.ratio:.3f}",
        f"{report.endings.ended} of 5",
        "weights.data",
    ):
        assert figure in page.text
    marked = [p for sample in report.samples for p in sample.answer if p.instead is not None]
    assert len(page.marks) == len(page.instead) == len(marked) > 0


def test_bars_are_in_proportion(seen, report):
    for heights, values in (
        (seen.light.layers, [layer.error for layer in report.layers]),
        (seen.light.positions, [band.mean_kl for band in report.by_position]),
    ):
        assert 100 < max(heights) <= 150
        scale = max(heights) / max(values)
        assert heights == pytest.approx([scale * value for value in values], abs=1)


def test_it_fetches_nothing(seen):
    assert seen.requested == {"/", "/sound.html", "/hostile.html", "/bare.html"}


def test_it_follows_the_colour_scheme_and_fits_a_phone(seen):
    assert min(seen.light.paper) > 200 > 60 > max(seen.light.ink)
    assert min(seen.dark.ink) > 200 > 60 > max(seen.dark.paper)
    assert (seen.light.overflow, seen.phone.overflow, seen.hostile.overflow) == (0, 0, 0)


def test_hostile_text_stays_text(seen):
    page = seen.hostile
    assert (page.ran, page.active) == (False, 0)
    assert page.title == f"{HOSTILE} at int8: refused"
    assert page.marks == page.instead == page.prompts == page.kinds == [HOSTILE]
    assert page.removed == ["-old\n"]
    assert page.added == [f"+{HOSTILE}\n", "+safe \\u202e\\x1b[2K\n"]


def test_a_refusal_with_no_figures_still_has_a_page(seen):
    assert seen.bare.verdict == ["Refused"]
    assert "engine.onnx failed." in seen.bare.text
