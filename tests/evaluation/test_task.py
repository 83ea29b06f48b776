"""Reading the expected answers, and the mistakes that show before any model runs."""

import pytest

from onnxmill.config.job import JobSettings
from onnxmill.errors import BadInputError
from onnxmill.evaluation.task import Task
from onnxmill.prompts.files import list_input
from tests.support.jobs import write_rows

ROWS = [{"prompt": "Hi", "label": "bug"}, {"prompt": "Ho", "label": "Bgu", "note": None}]
CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]


def examples(path, column="label", metric="exact", **settings):
    return list(Task(list_input(str(path)), column, metric, JobSettings(**settings)).examples())


def test_every_row_comes_back_with_its_cell(tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt;True Label\nHi;bug\nHo;\n;other\n")
    found = examples(path, "true_label")
    assert [bool(one.expected) for one in found] == [True, False, True]
    assert [bool(one.row.fault) for one in found] == [False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "lable"}, "no column 'lable'.* 'prompt', 'label', 'note'"),
        ({"column": "note"}, "'note' is empty"),
        ({"labels": "bug,other"}, "in 1 row:\n  rows.jsonl, line 2: 'Bgu' is not among"),
        ({"metric": "number"}, "in 2 rows:"),
        ({"metric": "json", "labels": "a,b"}, "Labels are scored by exact match"),
        ({"template": "{prompt} {Label}"}, "shown the answer"),
        ({"prompt_column": "label"}, "shown the answer"),
        ({"column": "prompt"}, "shown the answer"),
        ({"column": "system"}, "shown the answer"),
        ({"raw": True, "echo": True}, "the prompt would be scored"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(BadInputError, match=message):
        examples(write_rows(tmp_path / "rows.jsonl", ROWS), **options)


def test_a_chat_may_not_end_with_the_answer(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT, "label": 4}])
    with pytest.raises(BadInputError, match="ends with the expected answer"):
        examples(path)
    [example] = examples(path, prompt_column="messages")
    assert len(example.row.request.messages) == 1


def test_a_prefilled_start_of_json_belongs_to_the_answer(tmp_path):
    chat = [CHAT[0], {"role": "assistant", "content": '{"sum":'}]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": chat, "label": {"sum": 4}}])
    [example] = examples(path, metric="json", continue_final_message=True)
    assert example.expected.score(" 4}") == 1
