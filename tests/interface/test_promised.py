"""A program written against a release keeps working: the interface may grow, and nothing else."""

import pkgutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

import onnxmill
from tests.interface.survey import survey

PROMISED = yaml.safe_load(Path(__file__).with_name("promised.yaml").read_text())


def positional(entries):
    names = [entry.partition("=")[0] for entry in entries]
    return names[: names.index("*")] if "*" in names else names


def breaks(promised, found):
    """Each way in which a user of `promised` would fail with `found`."""
    for heading, entries in promised.items():
        if heading not in found:
            yield f"{heading}: is gone"
            continue
        current = found[heading]
        # What was required may have got a default.
        kept = {"*", *current, *(entry.partition("=")[0] for entry in current)}
        yield from (f"{heading}: lost {entry}" for entry in entries if entry not in kept)
        if heading.startswith(("call ", "keys ")):
            order = positional(entries)
            if positional(current)[: len(order)] != order:
                yield f"{heading}: must begin with {', '.join(order)}"
            required = [entry for entry in current if "=" not in entry and entry[0] != "*"]
            yield from (f"{heading}: requires {name}" for name in required if name not in entries)


def test_nothing_promised_is_lost_moved_or_given_another_default():
    promised = {heading: text.split() for heading, text in PROMISED["surveyed"].items()}
    assert list(breaks(promised, survey())) == []


@pytest.mark.parametrize("name", PROMISED["imports"])
def test_what_the_docs_and_examples_have_shown_can_be_imported(name):
    assert callable(pkgutil.resolve_name(name))


def test_the_programs_that_the_docs_have_shown_exist():
    assert [name for name in PROMISED["programs"] if not find_spec(name)] == []


@pytest.mark.parametrize(("field", "value"), PROMISED["request fields"].items())
def test_a_request_field_is_accepted(field, value):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
    if field in ("messages", "top_logprobs"):
        assert onnxmill.parse_request(chat | {field: value}).messages
    else:
        assert onnxmill.parse_request({"prompt": "Hi", field: value}).prompts


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (["a", "b=1", "*", "c=2"], []),
        (["a=0", "b=1", "new=0", "c=2", "*", "other=0"], []),
        (["a", "b=1"], ["lost c=2"]),
        (["a", "b=5", "*", "c=2"], ["lost b=1"]),
        (["a", "new=0", "b=1", "*", "c=2"], ["must begin with a, b"]),
        (["a", "*", "b=1", "c=2"], ["must begin with a, b"]),
        (["a", "b=1", "*", "c=2", "new"], ["requires new"]),
    ],
)
def test_additions_pass_and_other_changes_fail(current, expected):
    found = breaks({"call f": ["a", "b=1", "*", "c=2"]}, {"call f": current})
    assert list(found) == [f"call f: {problem}" for problem in expected]
