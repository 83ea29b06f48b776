"""A delta in the form of OpenAI's stream."""

from typing import Any

from onnxmill.engine.completion import logprobs_body, reasoning_body
from onnxmill.engine.deltas import Delta


def delta_bodies(delta: Delta, chat: bool) -> list[dict[str, Any]]:
    """Each is the `choices[0]` of one chunk. A chat's role and its end have their own."""
    plain = {"index": delta.index, "logprobs": None, "finish_reason": None}
    scored = plain | {"logprobs": logprobs_body(delta.logprobs, chat)}
    end: dict[str, Any] = {}
    if choice := delta.finished:
        end = {"finish_reason": choice.finish_reason}
        end |= {"probabilities": choice.probabilities} if choice.probabilities else {}
    if not chat:
        return [scored | {"text": delta.text} | end]
    bodies: list[dict[str, Any]] = []
    if delta.first:
        bodies.append(plain | {"delta": {"role": "assistant", "content": ""}})
    if delta.reasoning:
        bodies.append(plain | {"delta": reasoning_body(delta.reasoning)})
    if delta.text or delta.logprobs:
        bodies.append(scored | {"delta": {"content": delta.text}})
    if choice:
        for index, call in enumerate(choice.tool_calls):
            bodies.append(plain | {"delta": {"tool_calls": [{"index": index} | call.body()]}})
        bodies.append(plain | {"delta": {}} | end)
    return bodies
