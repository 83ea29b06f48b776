"""Breaks real jobs and exports in many ways, and checks what is left after each.

    python -m benchmarks.faults [--seed 0] [--job-kills 50] [--export-kills 20] [SCENARIO ...]

Every run is the real command, against a real S3 server behind a proxy that spoils requests.
A job must end with every row exactly once and the answers of an undisturbed run. A registry
must never have a tag on an incomplete version.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

import psutil

from onnxmill.pipeline.server import prefect_api
from onnxmill.store.cache import open_model
from onnxmill.store.registry import Registry
from tests.support.faults import FaultProxy
from tests.support.jobs import is_alive, keys_in, mixed_rows, outcomes, publish, write_rows
from tests.support.models import build, tiny_model
from tests.support.prefect_server import ONNXMILL, wait_until
from tests.support.s3 import BUCKET, S3Server

FINISHED = ["errors.jsonl", "job.json", "results.jsonl", "summary.json"]


class Run:
    """One `onnxmill` command, with its own way to the S3 server."""

    def __init__(self, bench, arguments, faults=(), env=None, preexec_fn=None):
        self._stack = ExitStack()
        self.proxy = FaultProxy(bench.server.endpoint, bench.random.random())
        self._stack.enter_context(self.proxy)
        for fault, options in faults:
            self.proxy.inject(fault, **options)
        own = {
            # Far more often than by default, so that kills land in the middle of saves.
            "ONNXMILL_SAVE_SECONDS": "0.1",
            "ONNXMILL_CACHE": str(bench.folder / "cache" / bench.cache),
            "OMP_NUM_THREADS": "1",
        }
        self._log = self._stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [*ONNXMILL, *map(str, arguments)],
            env=os.environ | self.proxy.environment | own | (env or {}),
            stdout=self._log,
            stderr=self._log,
            preexec_fn=preexec_fn,
        )

    def reaches(self, condition):
        """Wait until the condition holds, or the command ends. True if it is still running."""
        while self._process.poll() is None and not condition():
            time.sleep(0.002)
        return self._process.poll() is None

    def requests(self, method=None, path=""):
        return sum(method in (None, verb) and path in url for verb, url in self.proxy.requests[:])

    def wait_for_mid_job(self):
        assert self.reaches(lambda: self.requests("PUT", ".results.") >= 2), self.end()

    def kill(self):
        """SIGKILL, for the command alone: its children must notice by themselves."""
        children = []
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        self.end(expect=None)
        wait_until(lambda: not any(map(is_alive, children)), "orphans to end")

    def end(self, expect=0):
        code = self._process.wait()
        self._log.seek(0)
        output = self._log.read()
        self._stack.close()
        assert expect in (None, code), f"exit code {code}\n{output}"
        assert expect is None or "Traceback" not in output, output
        return output


class Bench:
    """The environment must already point at `server` and at a Prefect API."""

    def __init__(self, folder, server, root, source, artifact, seed=0, rows=1200):
        self.folder, self.server, self.root, self.source = folder, server, root, source
        self.random = random.Random(seed)
        self.cache = "shared"
        self._rows = mixed_rows(rows)
        self._input = write_rows(f"{root}/prompts.jsonl", self._rows)
        self._numbers = count()
        publish(f"{root}/store", artifact)

    def fresh_uri(self):
        return f"{self.root}/{next(self._numbers)}"

    def generate(self, output, **options):
        arguments = ["generate", self._input, "--model", "tiny", "--store", f"{self.root}/store"]
        return Run(self, [*arguments, "--output", output], **options)

    @cached_property
    def undisturbed_job(self):
        """Its outcomes, and how many requests it made."""
        run = self.generate(output := self.fresh_uri())
        run.end()
        return outcomes(output), run.requests()

    def check_job(self, output):
        found = outcomes(output)
        assert Counter(id for id, _ in found) == Counter(row["id"] for row in self._rows)
        assert found == self.undisturbed_job[0]
        assert keys_in(output) == FINISHED

    def export(self, store, **options):
        recipe = self.folder / "tiny.yaml"
        gate = {"prompt_count": 4, "positions": 32}
        recipe.write_text(
            json.dumps({"source": str(self.source), "precision": "fp32", "gate": gate})
        )
        return Run(self, ["export", recipe, "--store", store], **options)

    @cached_property
    def undisturbed_export(self):
        """Its version, how many writes it made, and how long it took."""
        began, run = time.monotonic(), self.export(store := self.fresh_uri())
        run.end()
        return (
            Registry(store).resolve("tiny").version,
            run.requests("PUT"),
            time.monotonic() - began,
        )

    def check_registry(self, store, must_be_tagged):
        registry = Registry(store)
        tagged = any(key.endswith("tags/latest.json") for key in keys_in(store))
        assert tagged or not must_be_tagged
        if tagged:
            assert not registry.missing(manifest := registry.resolve("tiny"))
            assert manifest.version == self.undisturbed_export[0]
            with open_model("tiny", store):  # hashes every file
                pass


def kill_jobs(bench, kills):
    """Moments are drawn among a job's storage requests, so that none is wasted on start-up."""
    requests, stages, output, jobs = bench.undisturbed_job[1], Counter(), bench.fresh_uri(), 1
    while stages.total() < kills:
        moment, delay = bench.random.randint(1, requests), bench.random.uniform(0, 0.05)
        run = bench.generate(output)
        if run.reaches(lambda: run.requests() >= moment):  # noqa: B023
            time.sleep(delay)
        if run.reaches(lambda: True):
            run.kill()
            stages[stage := _stage(keys_in(output))] += 1
            if stage != "done":
                continue
            run = bench.generate(output)
        run.end()
        bench.check_job(output)
        output, jobs = bench.fresh_uri(), jobs + 1
    bench.generate(output).end()
    bench.check_job(output)
    return {"kills": kills, "jobs": jobs, "killed_while": dict(stages)}


def _stage(keys):
    if "summary.json" in keys:
        return "done" if keys == FINISHED else "removing parts"
    if "results.jsonl" in keys:
        return "merging"
    return "answering" if "job.json" in keys else "planning"


def kill_exports(bench, kills):
    """By turns at any time in an export, and at any write of its publishing."""
    _, writes, seconds = bench.undisturbed_export
    stages, store = Counter(), bench.fresh_uri()
    while stages.total() < kills:
        run, publishing = bench.export(store), stages.total() % 2 == 1
        if publishing:
            moment = bench.random.randint(1, writes)
            alive = run.reaches(lambda: run.requests("PUT") >= moment)  # noqa: B023
        else:
            moment = time.monotonic() + bench.random.uniform(0, seconds)
            alive = run.reaches(lambda: time.monotonic() >= moment)  # noqa: B023
        if alive:
            run.kill()
            stages["publishing" if run.requests("PUT") else "building or validating"] += 1
        else:
            run.end()
        bench.check_registry(store, must_be_tagged=not alive)
        if any(key.endswith("manifest.json") for key in keys_in(store)):
            bench.export(store).end()
            bench.check_registry(store, must_be_tagged=True)
            store = bench.fresh_uri()
    bench.export(store).end()
    bench.check_registry(store, must_be_tagged=True)
    return {"kills": kills, "killed_while": dict(stages)}


def flaky_storage(bench):
    """One run must get through all of these, with the model not yet in its cache."""
    bench.cache = "flaky"
    often = {"times": None, "chance": 0.04}
    faults = [("500", often), ("503", often), ("lost-reply", often)]
    for path in ("prompts.jsonl", "weights.data", "job.json", "/rows/", "/answers/"):
        faults += [(fault, {"method": "GET", "path": path}) for fault in ("cut", "flip")]
    faults += [("flip", {"method": "PUT", "path": path}) for path in ("/answers/", "results.jsonl")]
    run = bench.generate(output := bench.fresh_uri(), faults=faults)
    run.end()
    bench.check_job(output)
    assert (run.proxy.injected["cut"], run.proxy.injected["flip"]) == (5, 7)
    return dict(run.proxy.injected)


def outage(bench, seconds):
    """The same process must wait, and finish."""
    run = bench.generate(output := bench.fresh_uri())
    run.wait_for_mid_job()
    run.proxy.inject("outage", times=None)
    back = time.monotonic() + seconds
    assert run.reaches(lambda: time.monotonic() > back and run.proxy.injected), run.end()
    run.proxy.clear()
    run.end()
    bench.check_job(output)
    return {"seconds": seconds, "requests_dropped": run.proxy.injected["outage"]}


def restart_s3(bench):
    run = bench.generate(output := bench.fresh_uri())
    run.wait_for_mid_job()
    bench.server.stop()
    bench.server.start()
    run.end()
    bench.check_job(output)
    return {"restarts": 1}


def _fails_then_resumes(bench, output, run, words):
    message = run.end(expect=1).strip().rpartition("\n")[2]
    assert words in message, message
    bench.generate(output).end()
    bench.check_job(output)
    return message


def _refused_half_way(bench, fault, method, words):
    run = bench.generate(output := bench.fresh_uri())
    run.wait_for_mid_job()
    run.proxy.inject(fault, times=None, method=method)
    return _fails_then_resumes(bench, output, run, words)


def full_bucket(bench):
    return _refused_half_way(bench, "full", "PUT", "space")


def full_disk(bench):
    """A limit on file size stands in for the disk: writes fail once the merge needs room."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    assert bench.undisturbed_job  # which leaves the model in the cache
    output = str(bench.folder / "local-output")
    return _fails_then_resumes(bench, output, bench.generate(output, preexec_fn=limit), "space")


def revoked_credentials(bench):
    return _refused_half_way(bench, "expired", None, "renew AWS_ACCESS_KEY_ID")


def wrong_credentials(bench):
    run = bench.generate(output := bench.fresh_uri(), env={"AWS_SECRET_ACCESS_KEY": "wrong"})
    return _fails_then_resumes(bench, output, run, "renew AWS_ACCESS_KEY_ID")


def two_runs(bench, times):
    rows = []
    for _ in range(times):
        first = bench.generate(output := bench.fresh_uri())
        time.sleep(bench.random.uniform(0, 2))
        for run in (bench.generate(output), first):
            run.end()
        bench.check_job(output)
        rows.append(len(outcomes(output)))
    return {"races": times, "rows": rows}


def two_publishers(bench):
    store = bench.fresh_uri()
    runs = [bench.export(store), bench.export(store)]
    for run in runs:
        run.end()
    bench.check_registry(store, must_be_tagged=True)
    return {"writes": [run.requests("PUT") for run in runs]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scenarios", nargs="*", help="By default, all.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job-kills", type=int, default=50)
    parser.add_argument("--export-kills", type=int, default=20)
    parser.add_argument("--outage-seconds", type=float, default=600)
    options = parser.parse_args()
    amounts = {
        kill_jobs: [options.job_kills],
        kill_exports: [options.export_kills],
        outage: [options.outage_seconds],
        two_runs: [5],
    }
    others = (flaky_storage, restart_s3, full_bucket, full_disk, two_publishers)
    scenarios = {s.__name__: s for s in (*amounts, *others, revoked_credentials, wrong_credentials)}
    if unknown := set(options.scenarios) - set(scenarios):
        parser.error(f"unknown: {', '.join(unknown)}. Choose among {', '.join(scenarios)}.")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(S3Server(folder / "s3"))
        os.environ.update(server.environment, ONNXMILL_CACHE=str(folder / "cache" / "own"))
        stack.enter_context(prefect_api())
        source = tiny_model(folder / "source")
        build(source, folder / "artifact", "int8")
        root = f"s3://{BUCKET}/faults"
        bench = Bench(folder, server, root, source, folder / "artifact", options.seed)
        for name in options.scenarios or scenarios:
            result = scenarios[name](bench, *amounts.get(scenarios[name], []))
            print(json.dumps({name: result}), flush=True)


if __name__ == "__main__":
    main()
