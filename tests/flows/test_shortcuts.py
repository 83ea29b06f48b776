"""The names at the top of the package, and the two that run flows."""

import json
import os
import subprocess
import sys
from importlib.resources import files

import pytest

import onnxmill
from tests.flows.helpers import write_recipe
from tests.support.jobs import outcomes, write_rows

WITHOUT_A_SERVER = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import psutil, onnxmill

recipe, folder = map(Path, sys.argv[1:])
store = folder / "store"
model = onnxmill.export(recipe, name="bot", store=store)
options = {"store": store, "max_tokens": 5, "session_options": {"intra_op_num_threads": 1}}
with ThreadPoolExecutor() as threads:  # The first to finish must not take the other's server away.
    again = threads.submit(onnxmill.export, recipe, name="bot", store=store)
    summary = onnxmill.generate(folder / "prompts.jsonl", model.ref, folder / "out", **options)
assert again.result().ref == model.ref

from prefect.settings import get_current_settings
print(json.dumps({
    "ref": model.ref,
    "answered": summary.answered,
    "api": get_current_settings().api.url,
    "children": [child.cmdline() for child in psutil.Process().children()],
}))
"""


def test_the_public_names():
    errors = {"OnnxmillError", "BadInputError", "GateRefusalError", "RequestError"}
    types = {"Model", "Completion", "Request", "ExportResult", "Summary", "Estimate", "Evaluation"}
    functions = {"load", "export", "generate", "evaluate", "parse_request"}
    assert set(onnxmill.__all__) == functions | types | errors
    for name in onnxmill.__all__:
        assert getattr(onnxmill, name).__name__ == name
        assert getattr(onnxmill, name).__doc__
    assert all(issubclass(getattr(onnxmill, name), onnxmill.OnnxmillError) for name in errors)
    assert not hasattr(onnxmill, "Modle")
    assert files("onnxmill").joinpath("py.typed").is_file()


def test_importing_the_package_imports_no_dependency():
    script = "import sys; old = set(sys.modules); import onnxmill; print(*set(sys.modules) - old)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"onnxmill"}


def test_export_then_generate_with_no_server_leaves_nothing_behind(tmp_path, tiny_source):
    recipe = write_recipe(tmp_path / "tiny.yaml", tiny_source)
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi"}])
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_SERVER, recipe, tmp_path],
        env=os.environ | {"PREFECT_API_URL": "", "PREFECT_HOME": str(tmp_path / "prefect")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["answered"], seen["api"] or None, seen["children"]) == (1, None, [])
    assert seen["ref"].startswith("bot@")
    [expected] = onnxmill.load("bot", tmp_path / "store").generate("Hi", max_tokens=5)
    [(_, [choice])] = outcomes(tmp_path / "out")
    assert choice["message"]["content"] == expected.text


def test_inside_a_callers_flow_it_is_a_subflow(prefect_api, tmp_path, tiny_int8):
    from prefect import flow, get_client

    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Hi"}])

    @flow
    def own():
        onnxmill.generate(prompts, tiny_int8, tmp_path / "out", max_tokens=2, threads=1)

    own()
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs()
    [run] = [run for run in runs if run.parameters.get("input") == prompts]
    assert run.parent_task_run_id and run.state.is_completed()


def test_mistakes_are_our_own_errors(prefect_api, tmp_path):
    mistakes = {
        "Did you mean `precision`": lambda: onnxmill.export("smollm2-135m", precison="int4"),
        "Did you mean `int4`": lambda: onnxmill.export("smollm2-135m", precision="int44"),
        "Did you mean `max_tokens`": lambda: onnxmill.generate("a", "m", "b", max_token=1),
        "missing": lambda: onnxmill.generate(tmp_path / "missing", "missing", tmp_path / "out"),
    }
    for message, call in mistakes.items():
        with pytest.raises(onnxmill.BadInputError, match=message):
            call()
