"""The same features from Python, over HTTP and in a job, with a real model behind them."""

import json
import logging

import jsonschema
import openai
import pytest
from typer.testing import CliRunner

from onnxmill.batch.plan import plan_job
from onnxmill.cli.main import app
from onnxmill.config.job import JobSettings
from onnxmill.engine.model import Model
from onnxmill.engine.sampling import Sampler
from onnxmill.errors import BadInputError, RequestError
from onnxmill.prompts.chat_check import check_chat_flags
from onnxmill.prompts.system_file import system_text, with_system_text
from tests.chat.speaker import QUESTION, TOOLS, WEATHER
from tests.chat.test_tools import BOTH, HERMES
from tests.support.jobs import changed, lines_of, order_for, publish, run_job, write_rows
from tests.support.manual import blocks_left_to
from tests.support.prompt_files import rows_when_saved

THOUGHT = "<think>\nÉén, two.\n</think>\n\n"


@pytest.fixture(scope="module")
def model(tiny_thinker):
    return Model(tiny_thinker, threads=1)


@pytest.fixture
def will_say(model, monkeypatch):
    """Random weights say nothing of use, so each answer's sampler gets a text to follow."""

    def script(text):
        tokens = [*model.tokenizer.encode(text), *model.spec.eos_token_ids]
        monkeypatch.setattr(
            Sampler, "choose", lambda self, *_: next(vars(self).setdefault("left", iter(tokens)))
        )

    return script


@pytest.fixture
def read(tmp_path):
    def rows_of(*rows, **flags):
        return rows_when_saved(tmp_path, "in.jsonl", "\n".join(map(json.dumps, rows)), **flags)

    return rows_of


def test_python_gives_reasoning_apart_also_in_pieces(model, will_say, caplog):
    will_say(f"{THOUGHT}Three.")
    [whole] = model.generate("Count.")
    assert (whole.reasoning, whole.text) == ("Één, two.", "Three.")
    assert whole.usage.reasoning_tokens == len(model.tokenizer.encode(THOUGHT.strip()))
    assert "".join(model.stream("Count.")) == "Three."
    assert "".join(delta.reasoning for delta in model.deltas("Count.")) == "Één, two."
    assert not caplog.messages
    assert list(model.stream("Count.", max_tokens=12)) == []
    assert "still reasoning at max_tokens" in caplog.text
    with pytest.raises(RequestError, match="use `deltas`"):
        next(model.stream("Count.", tools=TOOLS))


def test_the_openai_client_gets_the_same_turn_whole_and_streamed(serve, tiny_thinker, will_say):
    will_say(THOUGHT + HERMES)
    chat = serve(model=tiny_thinker).chat.completions
    body = {"model": "thinker", "messages": QUESTION, "tools": TOOLS}
    whole = chat.create(**body)
    with chat.stream(**body) as stream:
        streamed = stream.get_final_completion()
    for [choice] in (whole.choices, streamed.choices):
        message, calls = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.content or None) == ("tool_calls", None)
        assert message.reasoning == message.reasoning_content == "Één, two."
        assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == BOTH
        assert [c.id for c in calls] == [c.id for c in whole.choices[0].message.tool_calls]
    assert whole.usage.completion_tokens_details.reasoning_tokens

    will_say("Sleet.")
    result = {"role": "tool", "tool_call_id": calls[0].id, "content": "-1"}
    answer = chat.create(**body | {"messages": [*QUESTION, message, result]})
    assert answer.choices[0].message.content == "Sleet."
    with pytest.raises(openai.BadRequestError, match="no levels of effort"):
        chat.create(**body, reasoning_effort="high", stream=True)


def test_a_stream_ends_with_the_labels_probabilities(serve):
    chat = serve().chat.completions
    body = {"model": "tiny", "messages": QUESTION, "extra_body": {"labels": ["yes", "no"]}}
    *_, last = chat.create(**body, stream=True)
    assert last.choices[0].probabilities == chat.create(**body).choices[0].probabilities


def test_the_manuals_loop_runs(serve, tiny_thinker, will_say, tmp_path):
    will_say('<tool_call>{"name": "weather", "arguments": {"city": "Bern"}}</tool_call>')
    [block] = blocks_left_to(__file__, "chat.md")
    url = str(serve(model=tiny_thinker).base_url)
    assert "Bern" in block.using({"http://127.0.0.1:8000/v1": url}).run(tmp_path, {}).stdout


def test_a_jobs_flags_hold_every_row_to_a_call_unless_it_says_otherwise(tiny_thinker, tmp_path):
    line = {"custom_id": "line", "body": {"messages": QUESTION}}
    rows = [{"prompt": "Hi"}, line, {"prompt": "Hi", "tool_choice": "none", "max_tokens": 2}]
    flags = {"tools": TOOLS, "tool_choice": "weather", "thinking": False, "max_tokens": 99}
    input, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out"
    run_job(order_for(input, tiny_thinker, output, **flags))
    *called, spared = (line["response"]["body"]["choices"][0] for line in lines_of(output))
    assert [choice["finish_reason"] for choice in called] == ["tool_calls"] * 2
    for choice in called:
        [call] = choice["message"]["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), WEATHER)
    assert "tool_calls" not in spared["message"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [({"tools": TOOLS}, "--tools cannot be used"), ({"thinking": True}, "--thinking cannot be")],
)
def test_a_job_is_refused_before_any_row(tiny_int8, tmp_path, flags, advice):
    publish(tmp_path / "store", tiny_int8)
    input, output = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi"}]), tmp_path / "out"
    with pytest.raises(BadInputError, match=advice):
        run_job(order_for(input, "tiny", output, store=str(tmp_path / "store"), **flags))
    assert not list(output.rglob("*.json*"))


def test_a_job_warns_of_unasked_thinking_and_of_unread_variables(tiny_thinker, caplog):
    caplog.set_level(logging.WARNING)
    for flags in ({}, {"thinking": False}, {"chat_template_kwargs": {"note": 1, "thinkng": 1}}):
        check_chat_flags(JobSettings(**flags), str(tiny_thinker), None)
    reasons, unread = caplog.messages
    assert "--no-thinking" in reasons
    assert unread.endswith("does not read 'thinkng'.")


def test_a_plan_warns_once_of_rows_with_tools_that_cannot_be_called(
    tiny_int8, tiny_thinker, tmp_path, caplog
):
    rows = [
        {"messages": QUESTION},
        *({"id": n, "messages": QUESTION, "tools": TOOLS} for n in "ab"),
    ]
    source = write_rows(tmp_path / "in.jsonl", rows)
    for index, model in enumerate((tiny_thinker, tiny_int8)):
        plan_job(order_for(source, model, tmp_path / str(index)))
        assert caplog.text.count("Every row with tools will fail, from 'a' on") == index


def test_a_rows_data_is_not_taken_for_labels_or_thinking(read):
    data = {"prompt": "Hi", "labels": [3, 4], "thinking": "Let me see."}
    plain, guided = read(data, data | {"guided_choice": ["a", "b"]})
    assert (plain.request.labels, plain.request.thinking) == ((), None)
    assert guided.request.labels == ("a", "b")


@pytest.mark.parametrize("flags", [{}, {"prompt_column": "messages"}])
def test_a_job_keeps_the_turn_that_it_continues(read, flags):
    chat = [*QUESTION, {"role": "assistant", "content": "Well,"}]
    [row] = read({"messages": chat}, continue_final_message=True, **flags)
    assert row.request.body()["messages"] == chat
    [row] = read({"prompt": "Hi"}, continue_final_message=True)
    assert "no answer to continue" in row.fault.message


def test_a_job_keeps_its_system_files_text(tiny_int8, tmp_path, any_uri):
    input, file = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi"}]), f"{any_uri}/system.txt"
    order = order_for(input, tiny_int8, tmp_path / "out", system_file=file)
    write_rows(file, ["\ufeffBe brief.\r", "Be kind.\r"])
    assert with_system_text(order) == changed(order, system="Be brief.\nBe kind.", system_file=None)
    plan_job(with_system_text(order))
    write_rows(file, ["Be long."])
    with pytest.raises(BadInputError, match="What differs: --system"):
        plan_job(with_system_text(order))


@pytest.mark.parametrize(
    ("content", "advice"),
    [(None, "not a file"), (b" \n", "empty"), ("é".encode("utf-16"), "UTF-8"), (2**21, "over")],
)
def test_a_bad_system_file_is_explained(tmp_path, content, advice):
    if content:
        (tmp_path / "system.txt").write_bytes(bytes(content))
    with pytest.raises(BadInputError, match=advice):
        system_text(None, str(tmp_path / "system.txt"))


def test_the_command_reads_a_system_file_and_warns_of_a_files_name(tmp_path):
    input = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi"}])
    file = write_rows(tmp_path / "system.txt", ["Be brief."])
    for flag, value, sent in [
        ("--system-file", file, "Be brief."),
        ("--system", file, file),
        ("--system", f"@{file}", f"@{file}"),
    ]:
        done = CliRunner().invoke(app, ["check", input, flag, value])
        assert json.loads(done.stdout)["body"]["messages"][0]["content"] == sent
        assert ("use --system-file" in done.stderr) == (flag == "--system")
