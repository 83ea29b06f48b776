"""`generate`, `check` and `status` as a user runs them, and the flows behind them."""

import inspect
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import distributed
import psutil
import pytest

from onnxmill.batch.inbox_config import Inbox
from onnxmill.batch.plan import plan_job
from onnxmill.batch.status import job_status
from onnxmill.batch.workers import MachineShare
from onnxmill.config.job import DryRun, JobParameters
from onnxmill.errors import BadInputError
from onnxmill.system.resources import available_memory
from onnxmill.system.topology import physical_cores
from tests.support.jobs import (
    is_alive,
    keys_in,
    mixed_rows,
    order_for,
    outcomes,
    publish,
    write_rows,
)
from tests.support.manual import OUR_PATH, blocks_left_to
from tests.support.models import EOS
from tests.support.prefect_server import ONNXMILL, run_cli, run_json, wait_until


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_check_prints_requests_and_bad_rows(tmp_path, tiny_int8):
    (tmp_path / "a.csv").write_text("id;Text\n007;Hi\n007;again\n8;" + "long " * 9000)
    flags = ["--template", "Say {text}", "--max-tokens", 5, "--stop", ".", "--stop", "!"]
    done = run_cli("check", tmp_path / "a.csv", *flags, expect=2)
    first, _ = map(json.loads, done.stdout.splitlines())
    body = {"messages": [{"role": "user", "content": "Say Hi"}], "max_tokens": 5}
    assert first == {
        "custom_id": "007",
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": body | {"temperature": 0, "stop": [".", "!"]},
    }
    assert "a.csv, line 3: The id '007' was already used in a.csv, line 2" in done.stderr

    (tmp_path / "again.jsonl").write_text(done.stdout)
    assert run_cli("check", tmp_path / "again.jsonl").stdout == done.stdout
    found = run_json("check", tmp_path / "again.jsonl", "--model", tiny_int8, expect=2)
    assert (found["good"], found["too_long"]) == (1, 1)
    assert found["prompt_tokens"] == found["longest_prompt"] > 0


def test_the_flows_take_every_setting_with_its_default(prefect_api):
    from prefect.utilities.callables import parameter_schema

    from onnxmill.flows.generate import generate
    from onnxmill.flows.inbox import inbox

    of_generate = JobParameters.model_fields | DryRun.model_fields
    for flow, fields in ((generate, of_generate), (inbox, Inbox.model_fields)):
        parameters = inspect.signature(flow.fn).parameters
        form = parameter_schema(flow).properties
        assert parameters.keys() == fields.keys()
        for name, field in fields.items():
            if not field.is_required() and name != "defaults":
                assert parameters[name].default == field.default
            assert form[name]["description"] == field.description


def test_the_inbox_flow(prefect_api, tmp_path, tiny_int8):
    from onnxmill.flows.inbox import inbox

    write_rows(tmp_path / "in/a.txt", ["one"])
    places = str(tmp_path / "in"), str(tmp_path / "out")
    assert inbox(*places, str(tiny_int8), defaults={"max_tokens": 2}) == {"answered": 1}
    write_rows(tmp_path / "in/b.csv", ["question", "Why?"])
    state = inbox(*places, str(tiny_int8), return_state=True)
    assert state.is_failed() and "b.csv" in state.message


def test_a_worker_takes_its_share_of_the_machine():
    assert MachineShare(workers=2).threads() == max(1, physical_cores() // 2)
    assert MachineShare(workers=100).memory() < available_memory() / 50
    assert MachineShare(memory_limit=10**6).memory() < 10**6


def test_a_dask_worker_uses_its_cores_although_dask_sets_one_thread(monkeypatch):
    def threads(dask_worker):
        from onnxmill.batch import workers
        from onnxmill.tasks.generate_dask import share_of

        workers.physical_cores = lambda: 8
        order = JobParameters(input="a", model="b", output="c", scheduler="d")
        return os.environ["OMP_NUM_THREADS"], share_of(dask_worker, order, 1).threads()

    monkeypatch.delenv("OMP_NUM_THREADS")
    private = {"host": "127.0.0.1", "dashboard_address": None}
    private["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with patch.dict(os.environ), distributed.Client(n_workers=1, **private) as client:
        assert list(client.run(threads).values()) == [("1", 8)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "tinny"], "Did you mean tiny"),
        (["--temperature", 5], "temperature"),
        (["--memory", "lots"], "not a size"),
        (["--prompt-column", "txet"], "no column named 'txet'"),
        (["--output", "."], "job.json is damaged"),
    ],
)
def test_a_typo_is_refused_before_prefect_is_needed(tmp_path, tiny_int8, flags, cause):
    publish(tmp_path / "store", tiny_int8)
    write_rows(tmp_path / "a.csv", ["prompt,text", "a,b"])
    write_rows(tmp_path / "job.json", ["theirs"])
    command = ["generate", "a.csv", "--model", "tiny", "--store", "store", "--output", "out"]
    done = run_cli(*command, *flags, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": 1}, expect=2)
    assert cause in done.stderr and not re.search(r"\| +prefect$", done.stderr, re.MULTILINE)
    assert not (tmp_path / "out").exists()


def test_a_backslash_typed_in_a_shell(tmp_path):
    input = write_rows(tmp_path / "a.csv", ["text", "Hi"])
    stops = ["--stop", r"\n", "--stop", r"\nQ:\t", "--stop", r"\end", "--stop", r"\\n"]
    done = run_cli("check", input, "--template", r"{text}\nA:", *stops)
    body = json.loads(done.stdout)["body"]
    assert body["stop"] == ["\n", "\nQ:\t", r"\end", r"\n"]
    assert body["messages"][0]["content"] == r"Hi\nA:"
    assert "--template holds a backslash and an n" in done.stderr


@pytest.mark.parametrize(
    ("workers", "stop"), [(1, signal.SIGTERM), (1, signal.SIGINT), (2, signal.SIGTERM)]
)
def test_a_signal_saves_the_finished_rows(
    prefect_api, tmp_path, tiny_int8, monkeypatch, workers, stop
):
    """Short rows finish among rows that would take minutes, and no timer saves them."""
    endless = {"prompt": "b", "max_tokens": 2000, "n": 128, "ignore_eos": True, "temperature": 1}
    # The engine starts the longest rows first, so these must look as long, and end at once.
    short = {"prompt": "a", "max_tokens": 2000, "logit_bias": {EOS: 100}}
    rows = [short, endless] * 16
    input, output = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "out"
    (hook := tmp_path / "hook").mkdir()
    (hook / "sitecustomize.py").write_text(ANNOUNCE_ANSWERS)
    command = ["generate", input, "--model", tiny_int8, "--output", output, "--workers", workers]
    monkeypatch.setenv("PYTHONPATH", str(hook), prepend=os.pathsep)
    env = os.environ | {"ONNXMILL_SAVE_SECONDS": "9999"}
    with running(*ONNXMILL, *command, env=env, stderr=subprocess.PIPE, text=True) as job:
        wait_until(lambda: job.poll() is not None or (hook / "answered").exists(), "an answer")
        family = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(stop)
        log = job.communicate()[1]
    assert job.returncode != 0 and "Traceback" not in log, log
    status = job_status(str(output))
    assert status.state == "idle" and 0 < status.done < len(rows), log
    assert "The next run goes on from there" in log
    assert (f"onnxmill generate {input} --model" in log) == (stop == signal.SIGINT)
    wait_until(lambda: not any(map(is_alive, family)), "its processes to end")


ANNOUNCE_ANSWERS = """
import pathlib
from onnxmill.batch.shards import _AnswerSaver

def record(self, answer, record=_AnswerSaver.record):
    record(self, answer)
    if answer:
        pathlib.Path(__file__).with_name("answered").touch()

_AnswerSaver.record = record
"""


def test_a_killed_run_shows_as_idle_at_once(tmp_path, tiny_int8):
    order = order_for(write_rows(tmp_path / "a.txt", ["one"]), tiny_int8, tmp_path / "out")
    plan_job(order)
    with running(sys.executable, "-c", HOLD_A_JOB, order.output) as run:
        wait_until(lambda: job_status(order.output).state == "running", "the heartbeat")
        run.kill()
        run.wait()
    assert "idle: 0 of 1 rows" in (said := run_cli("status", order.output).stdout)
    assert "Nobody is working on it" in said


HOLD_A_JOB = """
import sys, time
from onnxmill.batch.runs import heartbeat
from onnxmill.store import open_storage

with heartbeat(open_storage(sys.argv[1])):
    time.sleep(600)
"""


def test_a_scheduler_needs_shared_storage_and_an_api(prefect_api, tmp_path):
    from onnxmill.flows.generate import generate

    remote = {"input": "s3://team/a.txt", "output": "s3://team/out", "store": "s3://team/store"}
    remote |= {"model": "tiny", "scheduler": "tcp://127.0.0.1:1"}
    for name in ("input", "output", "store", "model"):
        with pytest.raises(BadInputError, match=f"cannot see the {name}"):
            generate(**remote | {name: str(tmp_path)})
    command = ["generate", tmp_path, "--model", "tiny", "--output", tmp_path / "out"]
    done = run_cli(*command, "--scheduler", "x", env={"PREFECT_API_URL": ""}, expect=2)
    assert "PREFECT_API_URL" in done.stderr


def test_a_job_on_a_scheduler_outlives_a_killed_worker(
    prefect_api, s3_uri, faulty_s3, tmp_path, tiny_int8, undisturbed
):
    publish(store := f"{s3_uri}/store", tiny_int8)
    input, output = write_rows(f"{s3_uri}/prompts.jsonl", mixed_rows(600)), f"{s3_uri}/out"
    dask, contact = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    private = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    private += ["--scheduler-file", contact]
    with ExitStack() as stack:
        stack.enter_context(running(*dask, "scheduler", "--port", 0, *private))
        workers = [
            stack.enter_context(
                running(
                    *(*dask, "worker", "--nthreads", 1, "--no-nanny", *private),
                    env=os.environ | {"ONNXMILL_CACHE": str(tmp_path / f"cache{number}")},
                )
            )
            for number in range(2)
        ]
        with distributed.Client(scheduler_file=str(contact), timeout=600) as client:
            client.wait_for_workers(2, timeout=600)
            address = client.scheduler.address

        [block] = blocks_left_to(__file__, "batch.md")
        ours = {"http://PREFECT_HOST:4200/api": prefect_api, "tcp://SCHEDULER:8786": address}
        ours |= {"s3://team-data/prompts/": input, "s3://team-data/answers": output}
        [generate] = block.using(ours | {"smollm2-135m": "tiny", "s3://team-models": store}).steps()
        command = generate.plus("--max-tokens 6").command
        job = stack.enter_context(running(*command, env=os.environ | OUR_PATH))

        def engine_of(worker):
            return psutil.Process(worker.pid).children()

        wait_until(lambda: job.poll() is not None or all(map(engine_of, workers)), "engines")
        (engine,) = engine_of(workers[1])
        workers[0].kill()
        assert "summary.json" not in keys_in(output)
        assert job.wait() == 0
        assert engine_of(workers[1]) == [engine], "the model was loaded again"

    assert outcomes(output) == undisturbed
    pulls = [path for verb, path in faulty_s3.requests if verb == "GET" and "weights.data" in path]
    assert len(pulls) == 2
    assert run_json("status", output)["state"] == "completed"
