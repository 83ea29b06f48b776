"""Flags, flow parameters and the manual's tables all follow each setting's one declaration."""

import inspect
import re
from pathlib import Path

import pytest
from typer.main import get_command

from onnxmill.cli.main import app
from onnxmill.config.api import ApiConfig
from onnxmill.config.bench import Workload
from onnxmill.config.declarations import Mark, marked
from onnxmill.config.job import JobParameters
from onnxmill.config.recipe import Recipe
from onnxmill.config.runtime import RuntimeSettings
from onnxmill.config.sampling import SamplingFields

DOCS = Path(__file__).parents[2] / "docs"
OVERRIDABLE = marked(Recipe, Mark.OVERRIDABLE)


def table(page, heading):
    """The cells of each row of the table whose first heading is this."""
    text = (DOCS / page).read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]


def by_name(rows):
    return {name: row for row in rows for name in re.findall(r"`(\w+)`", row[0])}


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("export", OVERRIDABLE),
        ("generate", [*JobParameters.model_fields, *SamplingFields.model_fields]),
        ("check", SamplingFields.model_fields),
        ("api", RuntimeSettings.model_fields),
        ("bench", [*Workload.model_fields, *RuntimeSettings.model_fields]),
    ],
)
def test_each_setting_is_a_flag_with_help(command, names):
    helps = {flag.name: flag.help for flag in get_command(app).commands[command].params}
    assert [name for name in names if "None" in helps.get(name, "None")] == []


def test_the_export_flow_takes_each_overridable_key(prefect_api):
    from onnxmill.flows.export import export

    parameters = inspect.signature(export.fn).parameters
    assert {parameters[name].default for name in OVERRIDABLE} == {None}


@pytest.mark.parametrize(
    "given",
    [
        {"stop": "END"},
        {"stop_token_ids": 2},
        {"memory": 10**9},
        {"logit_bias": {"42": -100}},
        {"response_format": {"type": "object"}},
        {"temperature": 5},
    ],
)
def test_a_flow_leaves_conversions_and_limits_to_the_declaration(prefect_api, given):
    from onnxmill.flows.generate import generate

    places = {"input": "in", "model": "bot", "output": "out"}
    assert generate.validate_parameters(places | given).items() >= given.items()


def test_the_table_of_recipe_keys():
    rows = by_name(table("recipes.md", "Key"))
    assert rows.keys() == Recipe.model_fields.keys() - {"optimum"}  # which has a page of its own
    assert {name for name, row in rows.items() if row[0].endswith("*")} == set(OVERRIDABLE)
    for name, field in Recipe.model_fields.items():
        if isinstance(field.default, str | int):
            assert rows[name][1] == f"`{field.default}`".lower()


def test_the_table_of_the_servers_keys():
    rows = by_name(table("api.md", "Key"))
    assert rows.keys() >= ApiConfig.model_fields.keys() - RuntimeSettings.model_fields.keys()
    for name, field in ApiConfig.model_fields.items():
        if isinstance(field.default, str | int) and name in rows:
            assert str(field.default) in rows[name][2]


def test_the_table_of_benchs_flags():
    defaults = {}
    for flags, _, values in table("bench.md", "Flag"):
        defaults |= zip(re.findall(r"`--([\w-]+)`", flags), values.split(", "), strict=False)
    for name, field in Workload.model_fields.items():
        assert defaults[name.replace("_", "-")] == str(field.default)


def test_the_table_of_runtime_options():
    assert by_name(table("python.md", "Argument")).keys() >= RuntimeSettings.model_fields.keys()


def test_the_table_of_request_fields():
    rows = by_name(table("python.md", "Field"))
    assert rows.keys() >= SamplingFields.model_fields.keys() - {"model"}
    for name, schema in SamplingFields.model_json_schema()["properties"].items():
        for limit in schema.keys() & {"minimum", "maximum", "maxItems"}:
            assert f"{schema[limit]:g}" in rows[name][1].replace("\N{MINUS SIGN}", "-"), name
