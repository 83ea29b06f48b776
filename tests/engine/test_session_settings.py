"""The same session options from Python, flags and YAML."""

import json
import os
from pathlib import Path

import onnxruntime as ort
import psutil
import pytest

import onnxmill
from onnxmill.batch.inbox_config import InboxConfig
from onnxmill.batch.workers import resident
from onnxmill.config.files import validated
from onnxmill.config.job import JobParameters
from onnxmill.config.session import AFFINITIES, SessionSettings
from onnxmill.engine.runners.session import session_options
from onnxmill.errors import BadInputError
from tests.support.jobs import order_for, run_job, write_rows
from tests.support.prefect_server import run_cli

SPINNING = "session.intra_op.allow_spinning"
OPTIONS = {
    "graph_optimization_level": "extended",
    "intra_op_num_threads": 3,
    "session_config_entries": {SPINNING: 0},
}


def pinned(affinities, **others):
    return {"session_config_entries": {AFFINITIES: affinities}, **others}


def threads_allowed_only(cpu, process):
    return {one.id for one in process.threads() if os.sched_getaffinity(one.id) == {cpu}}


@pytest.fixture
def cpu():
    if not Path("/proc/self/task").exists() or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Linux and two CPUs")
    return max(os.sched_getaffinity(0))


def test_a_mapping_json_and_yaml_give_the_same_options(tmp_path):
    inbox = {"inbox": "in", "outbox": "out", "model": "m", "session_options": OPTIONS}
    (tmp_path / "inbox.yaml").write_text(json.dumps(inbox))
    for_the_flow = InboxConfig.load(tmp_path / "inbox.yaml").parameters()["session_options"]
    level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    their_names = [OPTIONS | {"graph_optimization_level": one} for one in (level, level.name)]
    for given in (OPTIONS, json.dumps(OPTIONS), for_the_flow, *their_names):
        options = session_options(given, None)
        assert options.graph_optimization_level == level
        assert options.intra_op_num_threads == 3
        assert options.get_session_config_entry(SPINNING) == "0"
    assert session_options(OPTIONS, threads=1).intra_op_num_threads == 1


def test_affinities_pin_threads_and_imply_their_count(tiny_int8, cpu):
    before = threads_allowed_only(cpu, psutil.Process())
    model = onnxmill.load(tiny_int8, session_options=pinned(f"{cpu + 1};{cpu + 1}-{cpu + 1}"))
    assert model.generate("Hi", max_tokens=4) == onnxmill.load(tiny_int8).generate(
        "Hi", max_tokens=4
    )
    assert model.threads == 3
    assert len(threads_allowed_only(cpu, psutil.Process()) - before) >= 2


def test_a_jobs_engine_gets_them(tmp_path, tiny_int8, cpu):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi"}])
    options = pinned(cpu + 1)
    try:
        run_job(
            order_for(prompts, tiny_int8, tmp_path / "a", threads=None, session_options=options)
        )
        children = psutil.Process().children()
        [engine] = [one for one in children if "engine_child" in " ".join(one.cmdline())]
        assert threads_allowed_only(cpu, engine)
    finally:
        resident.release()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"intra_op_threads": 2}, "Did you mean `intra_op_num_threads`"),
        ({"graph_optimization_level": "extnded"}, "Did you mean `extended`"),
        ({"intra_op_num_threads": 0}, "greater than or equal to 1"),
        ({"session_config_entries": {"": "1"}}, "session_config_entries"),
        ("threads=2", "must be a JSON object"),
        (4, "must hold keys"),
        (pinned("0"), "counted from 1"),
        (pinned("1;;2"), "counted from 1"),
        (pinned("2-1"), "counted from 1"),
        (pinned("1;1", intra_op_num_threads=2), "for 3 threads, not 2"),
        (pinned("99999"), "names processor 99999"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(BadInputError, match=message):
        session_options(given, None)


def test_local_workers_cannot_share_affinities():
    order = {"input": "a", "output": "b", "model": "m", "session_options": pinned("1")}
    assert validated(JobParameters, order, "x").session_options == SessionSettings(**pinned("1"))
    with pytest.raises(BadInputError, match="would pin all workers"):
        validated(JobParameters, order | {"workers": 2}, "x")


def test_the_flag_is_checked_before_any_work():
    flags = ["--model", "m", "--output", "b", "--session-options", '{"intra_op_threads": 2}']
    assert (
        "Did you mean `intra_op_num_threads`" in run_cli("generate", "a", *flags, expect=2).stderr
    )


@pytest.mark.parametrize(
    ("given", "passed"), [(True, "1"), ("true", "1"), ("False", "0"), (0, "0")]
)
def test_a_switch_reaches_onnx_runtime_as_a_digit(given, passed):
    key = "session.intra_op.allow_spinning"
    options = session_options({"session_config_entries": {key: given}}, 1)
    assert options.get_session_config_entry(key) == passed
