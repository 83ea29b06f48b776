"""The manual's commands run, unless a comment above them says what else they need.

A tiny random model stands in for the `smollm2-135m` recipe.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from onnxmill.recipe import Recipe, load_recipe
from tests.flows.helpers import REPOSITORY
from tests.support.jobs import write_rows
from tests.support.prefect_server import run_cli

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
FENCE = re.compile(r"^(<!-- needs: .+? -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
RUNNERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}


class Block(NamedTuple):
    page: str
    needs: str
    language: str
    text: str


BLOCKS = [Block(page.name, *found) for page in PAGES for found in FENCE.findall(page.read_text())]
RUNNABLE = [block for block in BLOCKS if block.language in RUNNERS and not block.needs]


@pytest.fixture(scope="module")
def variables(tiny_source, prefect_api, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "smollm2-135m.yaml").write_text(f"source: {tiny_source}\ngate: {{max_kl: 1}}")
    variables = {
        "ONNXMILL_CONFIGS": str(folder),
        "ONNXMILL_STORE": str(folder / "store"),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    run_cli("export", "smollm2-135m", env=variables)
    return os.environ | variables


@pytest.mark.parametrize("block", RUNNABLE, ids=[block.page for block in RUNNABLE])
def test_commands_run(block, variables, tmp_path):
    write_rows(str(tmp_path / "prompts.jsonl"), [{"prompt": "Hi", "max_tokens": 4}] * 3)
    (tmp_path / "reviews.csv").write_text("review\nIt works.\n")
    (tmp_path / "infra").symlink_to(REPOSITORY / "infra")
    command = [*RUNNERS[block.language], block.text]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
    assert sorted(word for word in wanted if word not in manual) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
            assert anchor in slugs, f"{file}#{anchor}"
