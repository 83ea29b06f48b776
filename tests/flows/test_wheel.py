"""The wheel, installed away from the checkout, from a model in a bucket to answers in a bucket."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from onnxmill.kernels.build import LIBRARY_NAME
from onnxmill.store import open_storage
from tests.flows.helpers import REPOSITORY, write_recipe

PACKAGES = {"onnxmill": "onnxmill", **{n: f"onnxmill/{n}" for n in ("flows", "tasks", "configs")}}
BUILT = ("__pycache__", LIBRARY_NAME, "tmp*")  # The last is a library in the making.


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy, since building writes beside the sources. It has no symlinks, as on some clones."""
    copy = tmp_path_factory.mktemp("sources")
    for folder in PACKAGES:
        ignored = shutil.ignore_patterns(*BUILT, ".*", "flows", "tasks", "configs")
        shutil.copytree(REPOSITORY / folder, copy / folder, ignore=ignored)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(sources):
    """Built from the source package, with no compiler on the PATH."""
    build = [sys.executable, "-P", "-m", "build", "--no-isolation", "-x"]
    env = os.environ | {"PATH": str(sources)}
    done = subprocess.run(build, cwd=sources, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return next((sources / "dist").glob("*.whl"))


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    install = ["install", "--no-deps", "--no-index", "--no-compile", wheel]
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", *install]
    subprocess.run(pip, check=True, capture_output=True)
    # The dependencies are borrowed. Their folder's .pth files, which lead to the checkout, are not.
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def test_it_holds_every_module_and_data_file(sources, wheel):
    expected = {
        f"{package}/{path.relative_to(sources / folder).as_posix()}"
        for folder, package in PACKAGES.items()
        for path in (sources / folder).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == expected | {f"onnxmill/kernels/{LIBRARY_NAME}"}


def test_its_library_loads_and_is_for_any_python_on_this_platform(wheel, environment):
    *_, python, interface, system = wheel.stem.split("-")
    assert (python, interface) == ("py3", "none") and system.endswith(platform.machine())
    load = "from onnxmill.kernels.library import load_library; print(load_library().path)"
    command = [environment / "bin/python", "-c", load]
    found = subprocess.check_output(command, cwd=environment, text=True, env={})
    assert Path(found).is_relative_to(environment)


def test_export_and_generate_run_from_it(environment, tiny_source, s3_uri, tmp_path):
    def onnxmill(*arguments, **variables):
        script = [environment / "bin/python", "-X", "importtime", environment / "bin/onnxmill"]
        done = subprocess.run(
            [*script, *arguments, "--store", f"{s3_uri}/store", "--json"],
            env=os.environ | {"PREFECT_API_URL": "", "PYTHONPATH": ""} | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        lines = done.stderr.splitlines()
        said = "\n".join(line for line in lines if not line.startswith("import time:"))
        assert done.returncode == 0, said
        assert "prefect" not in said.lower() and "Traceback" not in said, said
        return json.loads(done.stdout), {line.rpartition("|")[2].strip() for line in lines}

    where = [environment / "bin/python", "-c", "import onnxmill.flows as f; print(f.__file__)"]
    found = subprocess.check_output(where, cwd=tmp_path, text=True, env={})
    assert Path(found).is_relative_to(environment)

    bucket = open_storage(s3_uri)
    for file in tiny_source.iterdir():
        bucket.upload(f"model/{file.name}", file)
    recipe = write_recipe(tmp_path / "bot.yaml", f"{s3_uri}/model")
    model, imported = onnxmill("export", recipe)
    assert model["uri"] == f"{s3_uri}/store/models/bot/{model['version']}"
    # Only the gate's reference, in a child process, may use PyTorch.
    assert "onnx_ir" in imported and "torch" not in imported

    # Generation's child processes may not use them either.
    for name in ("torch", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"import os; os.mkdir('imported-{name}')")
    bucket.upload("prompts.jsonl", REPOSITORY / "examples/prompts.jsonl")
    job = ["--model", "bot", "--output", f"{s3_uri}/answers", "--max-tokens", "4"]
    onnxmill("generate", f"{s3_uri}/prompts.jsonl", *job, PYTHONPATH=str(tmp_path))
    assert list(tmp_path.glob("imported-*")) == []
    answered = [
        json.loads(line)["custom_id"] for line in bucket.read("answers/results.jsonl").splitlines()
    ]
    assert answered == [
        json.loads(line)["id"] for line in bucket.read("prompts.jsonl").splitlines()
    ]
