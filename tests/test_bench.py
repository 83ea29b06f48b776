"""`onnxmill bench` counts and computes rightly. No test here judges a speed."""

import itertools
import json
import os
import shutil
import subprocess

import pytest

from onnxmill import bench
from onnxmill.bench import Latency, run_bench
from onnxmill.config.bench import Workload
from onnxmill.config.runtime import RuntimeSettings
from onnxmill.engine.runners.fused import FusedGraph
from onnxmill.errors import BadInputError
from tests.support.prefect_server import ONNXMILL, run_cli, run_json

ONE_THREAD = RuntimeSettings(threads=1)
SMALL = {"input_tokens": 9, "new_tokens": 5, "batch_size": 3, "num_beams": 1}
SMALL |= {"warmup": 1, "iterations": 2}
FLAGS = [text for name, n in SMALL.items() for text in (f"--{name.replace('_', '-')}", str(n))]


def test_json_has_every_figure(tiny_int8):
    result = run_json("bench", tiny_int8, *FLAGS, env={"OMP_NUM_THREADS": 3})
    assert result.items() >= (SMALL | {"threads": 3, "generated_tokens": 2 * 3 * 5}).items()
    assert result["tokens_per_second"] == pytest.approx(30 / result["seconds"])
    for latency in (result["first_token_ms"], result["next_token_ms"]):
        assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] < 1000 * result["seconds"]
    assert result["peak_memory_bytes"] > (tiny_int8 / "weights.data").stat().st_size


def test_the_table_and_session_options(tiny_int8):
    options = ["--session-options", '{"intra_op_num_threads": 5}']
    table = run_cli("bench", tiny_int8, *FLAGS, *options).stdout
    assert "threads 5" in table
    for title in ("p99", "First token", "Next token", "Throughput", "Peak memory"):
        assert title in table


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_taskset_sets_the_threads(tiny_int8, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    cpu = max(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(cpu), *ONNXMILL, "bench", tiny_int8, *FLAGS, "--json"]
    result = json.loads(subprocess.check_output(command))
    assert (result["threads"], result["cpus"]) == (1, [cpu])


def test_figures_follow_from_the_clock(tiny_int8, monkeypatch):
    class Clock:
        perf_counter = itertools.count().__next__  # a second for each look

    monkeypatch.setattr(bench, "time", Clock)
    result = run_bench(str(tiny_int8), Workload(**SMALL | {"batch_size": 1}), ONE_THREAD)
    one_second = Latency(mean=1000, p50=1000, p90=1000, p99=1000)
    assert result.first_token_ms == result.next_token_ms == one_second
    assert (result.seconds, result.generated_tokens) == (2 * (5 + 1), 2 * 5)
    ramp = Latency.in_milliseconds([n / 1000 for n in range(101)])
    assert ramp.model_dump() == pytest.approx({"mean": 50, "p50": 50, "p90": 90, "p99": 99})


def test_each_token_is_timed_in_a_call_of_its_own(tiny_int8, monkeypatch):
    """A guessed token would arrive in no time."""
    scored, run = [], FusedGraph.run

    def counting(graph, cache, chunks, tables):
        scored.extend(chunk.scored for chunk in chunks)
        return run(graph, cache, chunks, tables)

    monkeypatch.setattr(FusedGraph, "run", counting)
    workload = Workload(input_tokens=200, new_tokens=200, warmup=0, iterations=1)
    run_bench(str(tiny_int8), workload, ONE_THREAD)
    assert scored == [1] * 200


@pytest.mark.parametrize("new_tokens", [1, 5])
def test_beams_count_as_one_answer(tiny_int8, new_tokens):
    workload = Workload(**SMALL | {"num_beams": 4, "new_tokens": new_tokens})
    result = run_bench(str(tiny_int8), workload, ONE_THREAD)
    assert result.generated_tokens == 2 * 3 * new_tokens
    assert ("Next token" in result.text()) == (new_tokens > 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_tokens": 4092}, "context is 4,096"),
        ({"input_tokens": 4000, "batch_size": 900}, "Lower --batch-size"),
        ({"num_beams": 33}, "num_beams"),
    ],
)
def test_a_workload_that_cannot_run_is_refused(tiny_int8, change, message):
    with pytest.raises(BadInputError, match=message):
        run_bench(
            str(tiny_int8), Workload(**SMALL | change), RuntimeSettings(threads=1, memory="200MB")
        )
