"""A real tokenizer, writer and grammar, with logits that try to say a given text."""

import json

import numpy as np
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from onnxmill.artifact import LayerMemory, ModelSpec
from onnxmill.engine.choice_writer import ChoiceWriter
from onnxmill.engine.deltas import DeltaReader
from onnxmill.engine.prompt import encode_prompts
from onnxmill.engine.request import parse_request
from onnxmill.engine.tokens.tokenizer import Tokenizer
from tests.engine.test_tokenizer import SIZES

END = "<|im_end|>"
QUESTION = [{"role": "user", "content": "Hi"}]
# Tokens that straddle the end of a tag.
_MERGES = [(">", "<"), (">", "."), ("}", "}")]

CITY = {"type": "string", "enum": ["Bern", "7"]}
DAYS = {"type": "integer", "minimum": 1, "maximum": 9}
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": DAYS},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": CITY},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


class Speaker:
    def __init__(self, folder, family):
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
        backend = tokenizers.Tokenizer(models.BPE({p: id for id, p in enumerate(pieces)}, _MERGES))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens([END, "<|im_start|>", *family.special])
        backend.add_tokens([AddedToken(tag, normalized=False) for tag in family.tags])
        backend.save(str(folder / "tokenizer.json"))
        config = {"eos_token": END, "chat_template": family.template}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self.folder, self.id_of, self.tokenizer = folder, backend.token_to_id, Tokenizer(folder)
        self.spec = ModelSpec(
            model_type="none",
            precision="fp32",
            graphs=(),
            vocab_size=backend.get_vocab_size(),
            eos_token_ids=(self.id_of(END),),
            memories=(LayerMemory(kv=(1, 16)),),  # as in format 3, which cannot be hashed
            **SIZES | {"context_length": 20_000},
        )

    def writer(self, **body):
        request = parse_request({"messages": QUESTION, "temperature": 0} | body)
        [prompt] = encode_prompts(request, self.tokenizer, self.spec)
        return ChoiceWriter(request, prompt, 0, self.tokenizer, self.spec)

    def prompt(self, **body):
        return self.writer(**body).row.tokens

    def spelled(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def steps(self, writer, text):
        """It insists on each token until it may write it, and then on ending its turn."""
        wanted, tokens = self.tokenizer.encode(text), writer.row.tokens
        random = np.random.default_rng(0)
        while not writer.finish_reason:
            logits = random.random(self.spec.vocab_size, np.float32)
            logits[best := wanted[0] if wanted else self.id_of(END)] = 2
            writer.take(len(tokens) - 1, logits, best)
            wanted = wanted[tokens[-1] == best :]
            yield

    def say(self, text, **body):
        """The choice, which a stream of the same answer must add up to."""
        writer = self.writer(**body)
        reader = DeltaReader(writer)
        deltas = [delta for _ in self.steps(writer, text) if (delta := reader.read())]
        choice = writer.choice()
        assert "".join(delta.text for delta in deltas) == choice.text
        assert "".join(delta.reasoning for delta in deltas) == (choice.reasoning or "")
        assert [one for delta in deltas for one in delta.logprobs or ()] == (choice.logprobs or [])
        assert deltas[-1].finished == choice
        return choice
