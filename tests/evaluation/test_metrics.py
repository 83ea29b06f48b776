"""The metrics, on answers as models write them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxmill.errors import BadInputError
from onnxmill.evaluation.answers import Answer
from onnxmill.evaluation.metrics import read_expected

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
PERSON = {"name": "Ana", "age": 31, "home": {"city": "Porto"}, "tags": ["a", "b"]}


@pytest.mark.parametrize(
    ("metric", "cell", "right", "wrong"),
    [
        ("exact", "Paris", [" paris\n", "PARIS.", "**Paris**.", '"Paris."'], ["In Paris", ""]),
        ("exact", "New  York.", ["new\nyork"], ["NewYork"]),
        ("exact", "Straße café", ["STRASSE cafe\u0301"], ["Strasse cafe"]),
        ("exact", "C++", ["c++."], ["C", "C#"]),
        ("exact", "007", ["007"], ["7"]),
        ("exact", "3.10", ["3.10."], ["3.1"]),
        ("exact", "18.0", ["18"], ["180"]),
        ("exact", 1234.5, ["1,234.50", "1234.5."], ["about 1234.5"]),
        ("exact", 0, ["0"], ["", "false"]),
        ("exact", True, ["True", "Yes."], ["false", "no", "1"]),
        ("exact", "FALSE", ["false", "No"], ["yes"]),
        ("exact", ["USA", "United States"], ["usa", "United States."], ["US"]),
        ("number", "1234.5", ["It costs $1,234.50.", "1.2345e3"], ["1234.5, or 7", "234.5"]),
        ("number", -3, ["-3", "x = −3", "-$3", "**-3**"], ["3", "10-3", "--3"]),
        ("number", 19, ["COVID-19", r"\boxed{19}", "17,18,19", "so...19"], ["none", "0.19"]),
        ("number", "50%", ["50 percent", "50", "0.5", r"50\%"], ["0.5%", "5000%"]),
        ("number", 0.5, ["50%", "1/2", ".5"], ["2", "1/0", "0/0"]),
        ("number", -0.5, [r"\boxed{-\frac{1}{2}}", r"\dfrac{-2}{4}"], [r"\frac{1}{2}"]),
        ("number", 1000, ["1{,}000", r"1,\!000", r"1\,000"], [r"1\,0000"]),
        ("number", 0.1 + 0.2, ["0.3"], ["0.30001"]),
        ("number", 10**20 + 1, ["100000000000000000001"], ["100000000000000000000"]),
        ("number", "9 * 2 = 18\n#### 18", ["#### 18 in 2 days", "#### 1. Add\nIt is 18"], ["9"]),
        ("contains", "Paris", ["It is PARIS, I think."], ["Par is"]),
        ("contains", "北京", ["首都是北京。"], ["南京"]),
        ("contains", "a.*b", ["so a.*b"], ["axxb"]),
        (
            "contains",
            4,
            ["It is 4.", "4.0 kg", "4, I think"],
            ["42", "4.5", "1,400", "0.4", "4.05"],
        ),
        ("contains", "4.5", ["4.5 stars", "3-4.5", "- 4.5"], ["4.55", "-4.5", "x = −4.5"]),
        ("contains", -4, ["x = −4"], ["4", "-42"]),
        ("contains", '" "', ['a " " b'], ["a b"]),
    ],
)
def test_answers_are_right_or_wrong(metric, cell, right, wrong):
    expected = read_expected(cell, metric)
    scores = {answer: expected.score(answer) for answer in right + wrong}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize("cell", [PERSON, json.dumps(PERSON)])
@pytest.mark.parametrize(
    ("answer", "score"),
    [
        (json.dumps(PERSON | {"extra": 1}), 1),
        (f'Not {{"name": "Bo"}}, but:\n```json\n{json.dumps(PERSON)}\n```\nDone.', 1),
        (f"For {{name}}, see {json.dumps(PERSON)}.", 1),
        (json.dumps(PERSON | {"name": " ANA", "age": "31.0"}), 1),
        (json.dumps(PERSON | {"tags": ["b", "a"]}), 0.75),
        (json.dumps(PERSON | {"home": "Porto", "age": [31]}), 0.5),
        ('{"name": "Ana"}', 0.25),
        ('{"person": {"name": "Ana"}, "age": 3', 0),
        ("Ana, 31", 0),
        ('{"a":' * 5000, 0),
    ],
    ids=range(10),
)
def test_json_earns_the_share_of_fields_that_are_right(cell, answer, score):
    assert read_expected(cell, "json").score(answer) == score


@pytest.mark.parametrize("cell", [{"a": None}, '{"a": NaN}'])
def test_an_absent_field_is_null_but_only_in_json(cell):
    expected = read_expected(cell, "json")
    assert list(map(expected.score, ["{}", '{"a": null}', '{"a": 0}', "none"])) == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("cell", "labels", "label"),
    [(" Bug.", "bug other", "bug"), ("A", "a A", "A"), (2.0, "1 2", "2"), (True, "yes no", "yes")],
)
def test_a_cell_names_its_label_loosely(cell, labels, label):
    expected = read_expected(cell, "exact", labels.split())
    assert [one for one in labels.split() if expected.score(one)] == [label]


@pytest.mark.parametrize("cell", [None, "", " \t", float("nan"), []])
def test_an_empty_cell_expects_nothing(cell):
    assert read_expected(cell, "exact") is None


@pytest.mark.parametrize(
    ("metric", "cell", "message"),
    [
        ("number", "many", "'many' is not one number"),
        ("number", "1.234,50", "is not one number"),
        *(("number", cell, "is not one number") for cell in ("#DIV/0!", "($3.25)", "3.25-")),
        ("number", True, "is not one number"),
        ("json", "{'a': 1}", "double quotes"),
        ("json", 5, "not a JSON object"),
        ("exact", {"a": 1}, "only the metric json"),
    ],
)
def test_a_cell_that_the_metric_cannot_read_is_refused(metric, cell, message):
    with pytest.raises(BadInputError, match=message):
        read_expected(cell, metric)


@quick
@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["{:f}", "So {:,f}.", "(${:,f})"]))
def test_a_number_is_read_in_any_of_its_forms(value, form):
    answer = form.format(value).replace("$-", "-$")
    assert read_expected(float(value), "number").score(answer) == 1
    assert read_expected(float(value + 1), "number").score(answer) == 0


@quick
@given(st.text('01.,-/%#e{}[]":`* \na٣'))
def test_any_answer_gets_a_score_and_any_text_matches_itself(text):
    for metric, cell in [("number", "50%"), ("json", PERSON), ("json", [1]), ("exact", 1)]:
        assert 0 <= read_expected(cell, metric).score(text) <= 1
    for metric in ("exact", "contains") if text.strip() else ():
        assert read_expected(text, metric).score(text) == 1


def test_a_body_scores_the_mean_of_its_choices_without_their_reasoning():
    choices = [
        {"message": {"content": "4", "reasoning": "or 5"}, "finish_reason": "length"},
        {"message": {"content": None, "reasoning": "4"}, "finish_reason": "tool_calls"},
    ]
    answer, expected = Answer.of_body({"choices": choices}), read_expected(4, "number")
    assert (answer.score(expected), answer.cut_off) == (0.5, True)
    assert Answer.of_body({"error": {"message": "4"}}).score(expected) == 0
