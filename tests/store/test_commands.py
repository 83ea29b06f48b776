"""`onnxmill pull` and `onnxmill models ...`."""

import json
import socket
from datetime import timedelta

import psutil
import pytest
from typer.testing import CliRunner

from onnxmill.artifact import WEIGHTS
from onnxmill.cli.main import app
from onnxmill.cli.models import parse_age
from onnxmill.errors import BadInputError
from onnxmill.store.manifest import MANIFEST, Validation
from onnxmill.store.registry import Registry
from onnxmill.store.task_score import TaskScore
from tests.support.registry import VALIDATION, publish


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


def test_show_gives_each_tasks_score(registry):
    task = TaskScore(name="tickets", metric="exact", rows=200, score=0.83, interval=(0.77, 0.88))
    publish(registry, validation=VALIDATION.model_copy(update={"tasks": (task, task)}))
    assert run("models", "show", "tiny").count("tickets scores 0.830 on 200 rows") == 2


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


def test_a_tags_history_says_who_moved_it(registry, monkeypatch):
    monkeypatch.delenv("ONNXMILL_ACTOR", raising=False)
    publish(registry)
    monkeypatch.setenv("ONNXMILL_ACTOR", "ci\n  latest  forged")
    run("models", "tag", "tiny", "--remove")
    moves = run_json("models", "show", f"tiny@{registry.versions('tiny')[0]}")["history"]["latest"]
    account = f"{psutil.Process().username()}@{socket.gethostname()}"
    assert [move["who"]["name"] for move in moves] == [account, "ci\n  latest  forged"]
    run("models", "tag", "tiny", "--rollback")
    lines = run("models", "show", "tiny").partition("newest first\n")[2].splitlines()
    assert len(lines) == 3 and lines[0].endswith(r"ci\n  latest  forged")
    assert lines[2].endswith(f"by export  {account}")


def test_a_move_of_an_earlier_release_names_nobody(registry):
    publish(registry)
    model = registry.model_folder("tiny")
    for key in ["tags/latest.json", *(entry.key for entry in model.list("history"))]:
        move = json.loads(model.read(key))
        del move["who"], move["copied_from"]
        model.write(key, json.dumps(move).encode())
    assert run("models", "show", "tiny").endswith("by export\n")


@pytest.mark.parametrize(
    "command",
    [
        "models tag {ref} prod",
        "models tag tiny --rollback",
        "models copy {ref} to",
        "pull {ref} to",
    ],
)
def test_a_loosened_gate_is_told(registry, command, tmp_path, monkeypatch, warnings_logged):
    monkeypatch.chdir(tmp_path)
    loose = {"loosened": ("max_kl is 0.5, above the default 0.015",), "figures": {"mean_kl": 0.291}}
    ref = publish(registry, b"loose", validation=VALIDATION.model_copy(update=loose)).ref
    publish(registry, b"sound")
    run("models", "tag", "tiny", "sound")
    run(*command.format(ref=ref).split())
    assert warnings_logged == [
        f"{ref} passed a loosened gate: max_kl is 0.5, above the default 0.015. "
        "Its mean KL from PyTorch is 0.29."
    ]


@pytest.mark.parametrize(
    ("words", "tags"),
    [
        ("tiny", ["latest"]),
        ("tiny:rc", ["rc"]),
        ("{ref}", []),
        ("tiny:rc --tag prod", ["prod"]),
        ("tiny --no-tag", []),
    ],
)
def test_a_copy_takes_the_tag_that_named_it(registry, tmp_path, words, tags):
    manifest = publish(registry)
    registry.set_tag(manifest, "rc")
    command = ["models", "copy", *words.format(ref=manifest.ref).split(), tmp_path / "prod"]
    done = run_json(*command)
    assert (done["ref"], done["copied"], done["tags"]) == (manifest.ref, True, tags)
    assert "already, and verified" in run(*command)
    shown = run("models", "show", manifest.ref, "--store", tmp_path / "prod")
    assert shown.count(f"by copy from {registry.storage.uri()}") == len(tags)


@pytest.mark.parametrize("flags", [["--tag", "a", "--no-tag"], ["--tag", "../x"], ["--tag", ""]])
def test_an_unclear_copy_changes_nothing(registry, tmp_path, flags):
    publish(registry)
    with pytest.raises(BadInputError, match="tag"):
        run("models", "copy", "tiny", tmp_path / "prod", *flags)
    assert Registry(tmp_path / "prod").names() == []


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
