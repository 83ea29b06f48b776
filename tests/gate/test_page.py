"""`report.html` in a real Chromium."""

import pytest

from onnxmill.config.gate import GateSettings
from onnxmill.gate import validation as gate
from onnxmill.gate.figures import AnswerSpan, LayerDeviation, Sample
from onnxmill.gate.page import render_page
from onnxmill.gate.report import Origin, Report
from tests.support.browser import HOSTILE, look_at

# name: (page, width, colour scheme)
FRAMES = {
    "light": ("sound", 1100, "light"),
    "dark": ("sound", 1100, "dark"),
    "phone": ("sound", 375, "light"),
    "hostile": ("hostile", 375, "light"),
    "bare": ("bare", 1100, "light"),
}
FINDINGS = """
verdict: texts("#verdict"), marks: texts("#samples article mark"),
instead: texts("#samples article .instead"), prompts: texts(".prompt"),
added: texts(".added"), removed: texts(".removed"), kinds: texts("#kinds td:first-child"),
layers: boxes("#layers rect").map(box => box.height),
positions: boxes("#positions rect").map(box => box.height),
"""


@pytest.fixture(scope="module")
def report(tiny_int8, tiny_source, tmp_path_factory):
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
def seen(report, tmp_path_factory):
    bare = Report(**report.model_dump(include={"model_type", "precision", "provider", "limits"}))
    pages = {
        "sound": report,
        "hostile": with_hostile_text(report),
        "bare": bare.model_copy(update={"reasons": ["engine.onnx failed."]}),
    }
    rendered = {name: render_page(one) for name, one in pages.items()}
    return look_at(rendered, FRAMES, FINDINGS, tmp_path_factory.mktemp("browser"))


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
