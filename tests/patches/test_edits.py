import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from onnxmill.config.patches import Edit, TargetGoneError

pytestmark = pytest.mark.compat

SOURCE = '''\
class Layer:
    """assert ready, "in a docstring"."""

    @staticmethod
    @cached(
        size=1,
    )
    def build(x):
        # assert ready, "in a comment"
        assert (
            ready
        ), 'no GPU'
        return {"é": make(x, fast=True)}, make()  # kept

def build(x):
    assert other
'''


def edited(source=SOURCE, **edit):
    return Edit(file="model.py", **edit).apply(source)


def test_code_is_found_by_syntax_and_not_in_comments_or_strings():
    expected = SOURCE.replace("assert (\n            ready\n        ), 'no GPU'", "pass")
    assert edited(code='assert ready, "no GPU"', new="pass") == expected
    assert edited(code="assert ready, ...", new="pass") == expected


def test_a_wildcard_takes_any_arguments_and_every_match_is_replaced():
    assert 'return {"é": None}, None  # kept' in edited(code="make(...)", new="None")
    assert "make(x, fast=True)}, None" in edited(code="make()", new="None")


def test_nested_matches_are_replaced_once():
    assert edited("y = f(f(1), f(2))", code="f(...)", new="0") == "y = 0"


def test_a_definition_goes_with_its_decorators_and_spares_its_namesake():
    result = edited(definition="Layer.build", new="def build(x):\n    return 1")
    start, end = SOURCE.index("@staticmethod"), SOURCE.index("  # kept")
    assert result == SOURCE[:start] + "def build(x):\n        return 1" + SOURCE[end:]


def test_what_extends_a_class_overrides_it():
    scope = {}
    exec(edited("class A:\n\tx = 1", extend="A", new="x = 2\ndef f(a):\n    return a.x"), scope)
    assert scope["A"]().f() == 2


@pytest.mark.parametrize(
    "target",
    [
        {"code": "assert ready"},
        {"code": "make(x, fast=1)"},
        {"definition": "Layer.forward"},
        {"extend": "build"},
        {"text": "assert  ready"},
    ],
)
def test_a_missing_target_is_an_error(target):
    with pytest.raises(TargetGoneError):
        edited(new="pass", **target)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        ({"file": "../model.py"}, "inside the model's folder"),
        ({"file": "/model.py"}, "inside the model's folder"),
        ({"file": "a.py", "code": "x", "text": "x"}, "only one"),
        ({"file": "a.py", "code": "x = 1; y = 2"}, "one Python statement"),
        ({"file": "a.py", "code": "def"}, "one Python statement"),
        ({"file": "config.json", "code": "x"}, "with `text`"),
        ({"file": "a.py", "line": 218}, "Extra inputs"),
    ],
)
def test_a_malformed_edit_is_refused(edit, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Edit(new="pass", **edit)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    above=st.lists(st.sampled_from(["", "# é\u2028 \x1c", "\f", "s = '日本\x85'"])),
    margin=st.sampled_from([" ", "    ", "\t"]),
    gap=st.sampled_from(["", " ", "\n", "  # why\n   "]),
    quote=st.sampled_from(["'", '"', '"""']),
)
def test_layout_makes_no_difference(above, margin, gap, quote):
    def module(statement):
        return "\n".join([*above, "if ok:", f"{margin}{statement}", f"{margin}done()"])

    source = module(f"x = load({gap}{quote}ü{quote}{gap},{gap})")
    result = edited(source, code="x = load('ü')", new="x = 1\ny = 2")
    assert ast.dump(ast.parse(result)) == ast.dump(ast.parse(module("x = 1; y = 2")))
