"""`evaluation.html` in a real Chromium."""

import json
from datetime import UTC, datetime
from itertools import combinations

import pytest

from onnxmill.engine.request import parse_request
from onnxmill.evaluation.answers import Answer, Attempt
from onnxmill.evaluation.metrics import read_expected
from onnxmill.evaluation.page import render_page
from onnxmill.evaluation.result import Contestant, Evaluation
from onnxmill.evaluation.scoring import compare, score_rows
from onnxmill.evaluation.task import Example
from onnxmill.prompts.rows import PromptRow
from tests.support.browser import HOSTILE, look_at

FRAMES = {
    "light": ("labels", 1100, "light"),
    "dark": ("labels", 1100, "dark"),
    "phone": ("labels", 375, "light"),
    "hostile": ("hostile", 375, "light"),
    "fields": ("fields", 375, "light"),
}
FINDINGS = """
disagreements: texts("#disagreements h3"), mistakes: texts("#mistakes h3"),
prompts: texts(".prompt"), answers: texts(".answer"), fields: texts("#fields td"),
matrices: all(".matrix").map(table => [...table.rows].map(row => row.innerText.split("\\t"))),
tracks: boxes(".track"), dots: boxes("circle"),
"""


def page_of(cells, answers, metric="exact", labels=None, text="Row"):
    """`answers` has each model's by its title, with None for an error."""
    rows = [
        PromptRow(id=f"{text} {i}", file=text, place="line 1", request=parse_request(text))
        for i in range(len(cells))
    ]
    scores = score_rows(
        [
            Example(row, cell, read_expected(cell, metric, labels or ()))
            for row, cell in zip(rows, cells, strict=True)
        ],
        [
            [Answer(error=text) if one is None else Answer((Attempt(one),)) for one in given]
            for given in answers.values()
        ],
    )
    facts = {"model": text, "version": text, "precision": "int8", "loosened": (text,)}
    evaluation = Evaluation(
        models=[
            tally.of(Contestant(title=title, output=title, **facts))
            for title, tally in zip(answers, scores.tallies, strict=True)
        ],
        comparisons=compare(
            [tally.scores for tally in scores.tallies], combinations(range(len(answers)), 2)
        ),
        **dict.fromkeys(("input", "expected", "output"), text),
        metric=metric,
        labels=labels,
        rows=len(cells),
        left_out=0,
        finished=datetime.now(UTC),
    )
    return render_page(evaluation, scores.excerpts)


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    hostile = {HOSTILE: [HOSTILE, None], "plain": ["b", HOSTILE]}
    wrong_field = [json.dumps({"a": 1}), json.dumps({"a": 1, HOSTILE: 2})]
    pages = {
        "labels": page_of("aaabc", {"small": [*"abb", None, "a"], "big": "aabba"}, labels=[*"abc"]),
        "hostile": page_of(["b", HOSTILE], hostile, labels=[HOSTILE, "b"], text=HOSTILE),
        "fields": page_of([{"a": 1, HOSTILE: 2}] * 2, {"only": wrong_field}, "json"),
    }
    return look_at(pages, FRAMES, FINDINGS, tmp_path_factory.mktemp("browser"))


def test_it_draws_each_score_and_says_how_they_compare(seen):
    page = seen.light
    assert "big is 40.0 points above small: could be chance (better on 2 rows" in page.text
    assert "small is no better than always answering 'a', which scores 60.0%." in page.text
    places = [
        (dot["x"] + dot["width"] / 2 - track["x"]) / track["width"]
        for dot, track in zip(page.dots, page.tracks, strict=True)
    ]
    assert places == pytest.approx([0.2, 0.6], abs=0.01)


def test_it_parts_disagreements_from_shared_mistakes(seen):
    assert seen.light.disagreements == ["Row 1", "Row 3"]
    assert seen.light.mistakes == ["Row 2", "Row 4"]


def test_the_confusion_matrix_has_a_row_for_each_expected_label(seen):
    small, big = seen.light.matrices
    assert small == [
        ["Expected ↓ answer →", "a", "b", "c", "(error)", "Recall"],
        ["a", "1", "2", "0", "0", "33%"],
        ["b", "0", "0", "0", "1", "0%"],
        ["c", "1", "0", "0", "0", "0%"],
        ["Precision", "50%", "0%", "-"],
    ]
    assert big[1] == ["a", "2", "1", "0", "67%"]


def test_one_model_has_its_mistakes_and_its_fields(seen):
    page = seen.fields
    assert (page.mistakes, page.fields) == (["Row 0"], ["a", "100%", HOSTILE, "50%"])
    assert "disagree" not in page.text


def test_it_fetches_nothing_follows_the_colour_scheme_and_fits_a_phone(seen):
    assert seen.requested == {"/", "/labels.html", "/hostile.html", "/fields.html"}
    assert min(seen.light.paper) > 200 > 60 > max(seen.dark.paper)
    assert (seen.phone.overflow, seen.hostile.overflow, seen.fields.overflow) == (0, 0, 0)


def test_hostile_text_stays_text(seen):
    page = seen.hostile
    assert (page.ran, page.active, seen.fields.active) == (False, 0, 0)
    assert page.title == f"Evaluation of {HOSTILE}, plain"
    assert (page.prompts, page.answers) == ([HOSTILE] * 2, [HOSTILE, "b", HOSTILE, HOSTILE])


def test_it_stays_small_for_many_long_rows_and_labels():
    labels = [f"label {i}" for i in range(250)]
    page = page_of(labels * 4, {"only": labels[::-1] * 4}, labels=labels, text="long " * 1000)
    assert "1,000 rows of 1,000. These are the first 200." in page
    assert "<bdi>label 0</bdi> answered as <bdi>label 249</bdi>" in page
    assert len(page) < 600_000
