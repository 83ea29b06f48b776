"""`onnxmill pull` and `onnxmill models ...`."""

import json
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from onnxmill.artifact import WEIGHTS
from onnxmill.cli.main import app
from onnxmill.cli.models import parse_age
from onnxmill.errors import BadInputError
from onnxmill.store.manifest import MANIFEST, Validation
from tests.support.registry import publish


@pytest.fixture(autouse=True)
def registry(folder_registry, monkeypatch):
    monkeypatch.setenv("ONNXMILL_STORE", folder_registry.storage.uri())
    return folder_registry


def run(*arguments, expect=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.stdout


def run_json(*arguments, expect=0):
    return json.loads(run(*arguments, "--json", expect=expect))


def test_list_and_show(registry):
    assert "no models" in run("models", "list")
    first = publish(registry, b"one")
    flagged = Validation(gate_fingerprint="", loosened=("max_kl",), run_on_target=False)
    second = publish(registry, b"two", validation=flagged)
    listed = run_json("models", "list")["models"]
    assert [(m["ref"], m["tags"]) for m in listed] == [(second.ref, ["latest"]), (first.ref, [])]
    assert "loosened limits; not run on target" in run("models", "list", "tiny")
    assert "mean_kl 0.004" in run("models", "show", first.ref)
    history = run_json("models", "show", "tiny")["history"]["latest"]
    assert [move["version"] for move in history] == [first.version, second.version]
    with pytest.raises(BadInputError, match="Did you mean tiny"):
        run("models", "list", "tin")


def test_promote_roll_back_and_remove(registry):
    first, second, third = (publish(registry, bytes([n])).version for n in range(3))
    assert run_json("models", "tag", "tiny", "prod")["version"] == third
    assert run_json("models", "tag", "tiny", "--rollback")["version"] == second
    assert run_json("models", "tag", "tiny:latest", "--rollback")["version"] == first
    with pytest.raises(BadInputError, match="no earlier version"):
        run("models", "tag", "tiny", "--rollback")
    run("models", "tag", "tiny:prod", "--remove")
    assert registry.tags("tiny") == {"latest": first}
    assert run_json("models", "tag", "tiny:prod", "--rollback")["version"] == third


@pytest.mark.parametrize(
    "arguments",
    [["tiny"], ["tiny", "prod", "--remove"], ["tiny", "../x"], ["tiny:absent", "--remove"]],
)
def test_unclear_tag_commands_change_nothing(registry, arguments):
    version = publish(registry).version
    with pytest.raises(BadInputError):
        run("models", "tag", *arguments)
    assert registry.tags("tiny") == {"latest": version}


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("pull suport-bot:prod out", r"Did you mean support-bot:prod\?"),
        ("pull support-bot:prdo out", r"Did you mean support-bot:prod\?"),
        ("pull support-bot@prod out", "write support-bot:prod"),
        ("pull support-bot:{short} out", r"Did you mean support-bot@{version}\?"),
        ("pull support-bot:PROD out", "such as 'prod'"),
        ("pull Team/Support-Bot out", "such as 'support-bot'"),
        ("models show bot", r"Did you mean support-bot\?"),
        ("models show llama", "This one has support-bot"),
        ("models show support-bot@{slip}", r"Did you mean support-bot@{version}\?"),
        ("models verify support-bto", r"Did you mean support-bot\?"),
        ("models prune support-bto --apply", r"Did you mean support-bot\?"),
        ("models tag support-bto prod", r"Did you mean support-bot\?"),
        ("models tag support-bto --rollback", "Did you mean support-bot:latest"),
        ("models tag support-bot:prdo --rollback", "Did you mean support-bot:prod"),
        ("models tag support-bot:prdo --remove", "Did you mean support-bot:prod"),
    ],
)
def test_a_mistyped_reference_says_what_was_meant(registry, tmp_path, monkeypatch, command, meant):
    monkeypatch.chdir(tmp_path)
    version = publish(registry, name="support-bot", tag="prod").version
    slip = version[:-1] + ("1" if version.endswith("0") else "0")
    words = {"version": version, "short": version[:6], "slip": slip}
    with pytest.raises(BadInputError, match=meant.format(**words)):
        run(*command.format(**words).split())
    assert not (tmp_path / "out").exists()


def test_a_pull_never_replaces_a_published_version(registry, tmp_path):
    old, _ = publish(registry, b"one"), publish(registry, b"two")
    (tmp_path / "link").symlink_to(registry.uri(old))
    for folder in (registry.uri(old), tmp_path / "link"):
        with pytest.raises(BadInputError, match="part of the store"):
            run("pull", "tiny", folder)
    assert run_json("models", "verify")["ok"]


def test_verify_finds_every_kind_of_damage(registry):
    flipped, garbled, gone = (publish(registry, bytes([n])) for n in range(3))
    assert run_json("models", "verify")["ok"]
    registry.folder(flipped).write(WEIGHTS, b"x")
    registry.folder(garbled).write(MANIFEST, b"{")
    registry.folder(gone).delete(MANIFEST)
    faults = run_json("models", "verify", "tiny", expect=1)["faults"]
    assert faults[flipped.ref] == [f"{WEIGHTS} has the wrong SHA-256"]
    assert "is damaged" in faults[garbled.ref][0]
    assert faults["tiny:latest"] == [f"names {gone.version}, which has no manifest"]
    assert "DAMAGED" in run("models", "verify", flipped.ref, expect=1)


def test_pull_then_verify_the_folder(registry, tmp_path):
    manifest = publish(registry)
    assert run_json("pull", "tiny", tmp_path / "pulled")["version"] == manifest.version
    run("models", "verify", tmp_path / "pulled")
    (tmp_path / "pulled" / WEIGHTS).unlink()
    assert "is missing" in run("models", "verify", tmp_path / "pulled", expect=1)


def test_prune_is_a_dry_run_unless_applied(registry):
    old, _ = publish(registry, b"one"), publish(registry, b"two")
    assert "would remove" not in run("models", "prune")
    assert f"would remove  {old.ref}" in run("models", "prune", "--older-than", "0")
    assert run_json("models", "prune", "--older-than", "0", "--keep", 2, "--apply")["freed"] == 0
    assert registry.missing(old) == []
    assert run_json("models", "prune", "--older-than", "0d", "--apply")["freed"] > 0
    assert old.version not in registry.versions("tiny")


def test_ages():
    assert parse_age("30") == parse_age("30d") == parse_age("30 Days") == timedelta(days=30)
    assert parse_age("1.5h") == parse_age("90m") == timedelta(minutes=90)
    for text in ("", "-1d", "3 months", "1e9", "9" * 30):
        with pytest.raises(BadInputError, match="not an age"):
            parse_age(text)
