"""The prompts that the gate scores: the shipped ones, or the user's."""

import json
import random
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from onnxmill.config.gate import GateSettings
from onnxmill.engine.request import Request, RequestError, parse_request
from onnxmill.engine.tokens.tokenizer import Tokenizer
from onnxmill.errors import BadInputError
from onnxmill.prompts.recipe_files import read_prompt_file

_OWN = "own"


@dataclass(frozen=True)
class GatePrompt:
    name: str
    kind: str
    request: Request

    @property
    def text(self) -> str:
        """What the prompt says, without roles."""
        raw = [prompt for prompt in self.request.prompts if isinstance(prompt, str)]
        return "\n".join(raw + [turn.content for turn in self.request.messages])

    def encode(self, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
        try:
            token_ids = tokenizer.encode_request(self.request)[0]
        except RequestError as error:
            if self.kind != _OWN:  # A base model takes our chats as plain text.
                return tokenizer.encode(self.text)
            raise BadInputError(f"gate.prompts, {self.name}: {error}") from None
        if self.kind == _OWN and not (token_ids and max(token_ids) < vocab_size):
            raise BadInputError(
                f"gate.prompts, {self.name}: a prompt needs at least one token, and this model's "
                f"ids are below {vocab_size}. Correct or remove that row."
            )
        return token_ids


@cache
def shipped_prompts() -> list[GatePrompt]:
    """Kinds take turns in the file, so that its first few prompts are varied too."""
    lines = (files(__package__) / "prompts.jsonl").read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    return [GatePrompt(row.pop("name"), row.pop("kind"), parse_request(row)) for row in rows]


def choose_prompts(settings: GateSettings) -> list[GatePrompt]:
    if settings.prompts is None:
        if settings.prompt_count > len(shipped_prompts()):
            raise BadInputError(
                f"gate.prompt_count is {settings.prompt_count}, and {len(shipped_prompts())} "
                "prompts are shipped. Name a file with more in the recipe: "
                f"`gate: {{prompt_count: {settings.prompt_count}, prompts: FILE}}`."
            )
        return shipped_prompts()[: settings.prompt_count]

    requests = read_prompt_file("gate.prompts", settings.prompts, settings.prompt_count)
    count = min(settings.prompt_count, len(requests))
    chosen = [index * len(requests) // count for index in range(count)]
    return [GatePrompt(f"row {index + 1}", _OWN, requests[index]) for index in chosen]


def filler(tokenizer: Tokenizer, length: int) -> list[int]:
    """The shipped texts over and over, in changing order: repeats draw attention far back."""
    passages = [prompt.text for prompt in shipped_prompts()]
    shuffler = random.Random(0)
    token_ids: list[int] = []
    while len(token_ids) < length:
        text = "\n\n".join(shuffler.sample(passages, len(passages))) + "\n\n"
        token_ids += tokenizer.encode(text, add_special_tokens=not token_ids)
    return token_ids[:length]
