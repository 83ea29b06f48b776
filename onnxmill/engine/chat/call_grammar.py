"""The grammar that holds tool calls to their functions' schemas."""

import json
import re

from onnxmill.engine.chat.call_forms import ARGUMENTS, NAME, TAG
from onnxmill.engine.chat.layout import Layout
from onnxmill.engine.request import Request
from onnxmill.engine.schemas.grammar import Composite, Grammars

# llguidance takes the longest piece that fits, so a call is cut up as a JSON answer beside it is.
_PIECE = re.compile(rf'({TAG.pattern}|"[^"]*"|[{{}}]|[:,] )')


def call_grammar(request: Request, layout: Layout, grammars: Grammars) -> Composite:
    """Calls alone, or else either they or an answer in the request's `response_format`."""
    form = layout.calls
    assert form is not None

    def literal(text: str) -> str:
        terms = (grammars.token_term(one) or json.dumps(one) for one in _PIECE.split(text) if one)
        return " ".join(terms)

    named = request.named_function
    functions = {named: request.functions[named]} if named else request.functions
    schemas, calls = list[tuple[str, str]](), []
    for name, parameters in functions.items():
        head, _, tail = form.each.replace(NAME, name).partition(ARGUMENTS)
        calls.append(f"{literal(head)} json_{len(schemas)} {literal(tail)}")
        schemas.append((name, json.dumps(parameters)))
    several = form.between is not None and request.parallel_tool_calls and not named
    more = f"({literal(form.between or '')} call)*" if several else ""
    start = f"{literal(form.before)} call {more} {literal(form.after)}"
    if request.json_schema is not None and not request.requires_call:
        start += f" | {literal(layout.answer_opening)} json_{len(schemas)}"
        schemas.append(("", request.json_schema))
    return Composite(f"start: {start}\ncall: {' | '.join(calls)}", tuple(schemas))
