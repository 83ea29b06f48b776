"""A patch as data, and how one edit finds its target: by syntax or content, never by line."""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Self

from pydantic import Field, field_validator, model_validator

from onnxmill.config.declarations import StrictKeys

_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_Code = ast.stmt | ast.expr


class TargetGoneError(LookupError):
    """The file does not hold what the edit looks for; the argument says what that is."""


class Edit(StrictKeys):
    """Puts `new` in place of one kind of target. With no target, `new` is a new file."""

    file: str
    new: str
    code: str | None = Field(None, description="A statement or expression; `...` is a wildcard")
    definition: str | None = Field(None, description="A function or class, as `Class.method`")
    extend: str | None = Field(None, description="A class, at whose end `new` is added")
    text: str | None = Field(None, min_length=1, description="Exact text, in any kind of file")

    @field_validator("file")
    @classmethod
    def _stays_inside(cls, file: str) -> str:
        path = PurePosixPath(file)
        if not path.parts or path.is_absolute() or ".." in path.parts:
            raise ValueError("must be a path inside the model's folder")
        return path.as_posix()

    @field_validator("code")
    @classmethod
    def _is_one_statement(cls, code: str | None) -> str | None:
        if code is not None:
            _parse_pattern(code)
        return code

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if len(self._targets) > 1:
            raise ValueError("give only one of code, definition, extend and text")
        if self._targets and self.text is None and not self.file.endswith(".py"):
            raise ValueError(f"{self.file} is not Python, so find the target with `text`")
        return self

    @property
    def _targets(self) -> list[str]:
        return [t for t in (self.code, self.definition, self.extend, self.text) if t is not None]

    @property
    def creates_file(self) -> bool:
        return not self._targets

    def apply(self, source: str) -> str:
        if self.code is not None:
            return _replace_code(source, self.code, self.new)
        if self.definition is not None:
            return _replace_definition(source, self.definition, self.new)
        if self.extend is not None:
            return _extend_class(source, self.extend, self.new)
        if self.text is None:
            return self.new
        if self.text not in source:
            raise TargetGoneError(f"the text {self.text!r}")
        return source.replace(self.text, self.new)


class Patch(StrictKeys):
    name: str = Field(pattern=r"^[A-Za-z0-9][\w.-]*$")
    edits: tuple[Edit, ...]


def _parse_pattern(code: str) -> _Code:
    try:
        (statement,) = ast.parse(textwrap.dedent(code).strip()).body
    except (SyntaxError, ValueError):
        raise ValueError("must be one Python statement or expression") from None
    return statement.value if isinstance(statement, ast.Expr) else statement


def _is_wildcard(node: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is Ellipsis


def _matches(pattern: object, node: object) -> bool:
    if _is_wildcard(pattern):
        return True
    if type(pattern) is not type(node):
        return False
    if isinstance(pattern, list) and isinstance(node, list):
        return len(pattern) == len(node) and all(map(_matches, pattern, node))
    if not isinstance(pattern, ast.AST):
        return pattern == node
    ignored = {"ctx", "kind"}
    if isinstance(pattern, ast.Call) and len(pattern.args) == 1 and _is_wildcard(pattern.args[0]):
        ignored |= {"args", "keywords"}
    return all(
        _matches(value, getattr(node, field))
        for field, value in ast.iter_fields(pattern)
        if field not in ignored
    )


def _outermost_matches(pattern: _Code, parent: ast.AST) -> Iterator[_Code]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _Code) and _matches(pattern, node):
            yield node
        else:
            yield from _outermost_matches(pattern, node)


def _replace_code(source: str, code: str, new: str) -> str:
    found = list(_outermost_matches(_parse_pattern(code), ast.parse(source)))
    if not found:
        raise TargetGoneError(f"the code `{code.strip()}`")
    # From the end backwards, so that the positions still to come stay true.
    for node in sorted(found, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        source = _splice(source, node, new)
    return source


def _replace_definition(source: str, name: str, new: str) -> str:
    return _splice(source, _find_definition(source, name), new)


def _extend_class(source: str, name: str, new: str) -> str:
    node = _find_definition(source, name)
    if not isinstance(node, ast.ClassDef):
        raise TargetGoneError(f"a class named `{name}`")
    lines = _lines(source)
    addition = textwrap.indent(textwrap.dedent(new).strip(), _margin(lines, node.body[0]))
    before, after = "".join(lines[: node.end_lineno]), "".join(lines[node.end_lineno :])
    return before.rstrip("\n") + f"\n\n{addition}\n{after}"


def _find_definition(source: str, name: str) -> _Definition:
    body = ast.parse(source).body
    for part in name.split("."):
        named = [node for node in body if isinstance(node, _Definition) and node.name == part]
        if not named:
            raise TargetGoneError(f"a definition of `{name}`")
        body = named[-1].body  # as in Python, the last one counts
    return named[-1]


def _splice(source: str, node: _Code, new: str) -> str:
    """Put `new` where `node` and its decorators are, indented like them."""
    lines = _lines(source)
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
    last = (node.end_lineno or node.lineno) - 1
    # `ast` counts columns in UTF-8 bytes.
    before = "".join(lines[:first]) + lines[first].encode()[: node.col_offset].decode()
    after = lines[last].encode()[node.end_col_offset :].decode() + "".join(lines[last + 1 :])
    body = textwrap.indent(textwrap.dedent(new).strip(), _margin(lines, node)).lstrip()
    return before + body + after


def _lines(source: str) -> list[str]:
    """Lines as Python counts them: `splitlines` would also cut at form feeds and U+2028."""
    return re.split(r"(?<=\n)", source)


def _margin(lines: list[str], node: _Code) -> str:
    line = lines[node.lineno - 1]
    return line[: len(line) - len(line.lstrip(" \t"))]
