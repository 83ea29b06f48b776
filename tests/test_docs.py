"""The manual's commands run, unless a comment above them names a need or another test.

A tiny random model stands in for the SmolLM2 recipes.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from onnxmill.config.recipe import Recipe, load_recipe
from tests.flows.helpers import REPOSITORY
from tests.support.jobs import publish, write_rows
from tests.support.prefect_server import run_cli

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
FENCE = re.compile(r"^(?:<!-- (.+?) -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}
NEEDS = ("a GPU", "Docker", "gated weights", "numactl", "benchmark time")


class Block(NamedTuple):
    page: str
    mark: str
    language: str
    text: str

    @property
    def command(self):
        return [*RUNNERS[self.language], self.text]

    def replacing(self, old, new):
        return self._replace(text=self.text.replace(old, new))


BLOCKS = [Block(page.name, *found) for page in PAGES for found in FENCE.findall(page.read_text())]
RUNNABLE = [block for block in BLOCKS if block.language in RUNNERS and not block.mark]


@pytest.fixture(scope="module")
def variables(tiny_source, tiny_fp32, tiny_int8, prefect_api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    recipe = {"source": str(tiny_source), "gate": {"max_kl": 1}, "calibration": {"tokens": 1}}
    for name in ("smollm2-135m", "smollm2-360m"):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe))
    variables = {
        "ONNXMILL_CONFIGS": str(folder),
        "ONNXMILL_STORE": str(folder / "store"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    run_cli("export", "smollm2-135m", env=variables)
    for artifact in (tiny_fp32, tiny_int8):
        publish(folder / "store", artifact, "support-bot")
    return variables


def run(block, folder, variables):
    done = subprocess.run(
        block.command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{block.text}\n{done.stderr}"
    return done.stdout


@pytest.mark.parametrize("page", sorted({block.page for block in RUNNABLE}))
def test_a_pages_commands_run_in_order(page, variables, tmp_path, s3_uri):
    for place in (tmp_path, f"{s3_uri}/data"):
        write_rows(f"{place}/prompts.jsonl", [{"prompt": "Hi", "max_tokens": 4}] * 3)
    (tmp_path / "reviews.csv").write_text("review\nIt works.\n")
    for name in ("infra", "examples"):
        (tmp_path / name).symlink_to(REPOSITORY / name)
    for block in RUNNABLE:
        if block.page == page:
            run(block.replacing("s3://team-", f"{s3_uri}/"), tmp_path, variables)


def test_the_server_answers_its_pages_client(variables, tmp_path):
    serve, ask = (block for block in BLOCKS if block.page == "api.md" and block.mark)
    serve = serve.replacing("onnxmill api", "exec onnxmill api --port 0 --json")
    options = {"cwd": tmp_path, "env": os.environ | variables, "stdout": subprocess.PIPE}
    with subprocess.Popen(serve.command, **options) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            assert run(ask.replacing("http://127.0.0.1:8000/v1", url), tmp_path, variables)
        finally:
            server.kill()


def test_the_demo_shows_answers(variables, tmp_path):
    demo = Block("", "", "sh", f"python {REPOSITORY / 'examples/demo.py'}")
    assert run(demo, tmp_path, variables).count("\n> ") >= 3


def test_a_block_that_is_not_run_here_has_a_good_reason():
    for block in BLOCKS:
        kind, _, reason = block.mark.partition(": ")
        assert (
            not block.mark
            or (kind == "needs" and reason in NEEDS)
            or (kind == "tested by" and (REPOSITORY / reason).is_file())
        ), block


def test_no_command_hides_in_a_block_without_a_language():
    command = re.compile(r"^(onnxmill|prefect|make|python|pip|docker) ", re.MULTILINE)
    assert [block for block in BLOCKS if not block.language and command.search(block.text)] == []


def test_recipes_are_valid(tmp_path):
    texts = [block.text for block in BLOCKS if block.language == "yaml"]
    recipes = [text for text in texts if "source" in yaml.safe_load(text)]
    assert recipes
    for text in recipes:
        (tmp_path / "recipe.yaml").write_text(text)
        load_recipe(tmp_path / "recipe.yaml")


def test_every_recipe_key_and_flag_is_described():
    from typer.main import get_command

    from onnxmill.cli.main import app

    def flags(command):
        yield from (p.opts[0] for p in command.params if p.opts[0].startswith("--"))
        for child in getattr(command, "commands", {}).values():
            yield from flags(child)

    manual = "".join(page.read_text() for page in PAGES)
    # A flag that has a recipe key's name is described as that key.
    wanted = {*flags(get_command(app))} - {f"--{k.replace('_', '-')}" for k in Recipe.model_fields}
    wanted |= {f"`{key}`" for key in Recipe.model_fields}
    assert sorted(word for word in wanted if not re.search(rf"{word}(?![\w-])", manual)) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
            assert anchor in slugs, f"{file}#{anchor}"
