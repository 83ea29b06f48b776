"""llama.cpp's library, batched continuously as its server does it, with the shared prefix run once.

A setting is `slots`, or a field of `llama_context_params` such as kv_unified=true,
flash_attn_type=1 or n_ubatch=256.
"""

import os
from itertools import takewhile
from typing import NamedTuple

import llama_cpp as llama
import numpy as np

from benchmarks.engines.timing import read_job, report

BEST = {"slots": 64, "kv_unified": False, "flash_attn_type": 0, "n_ubatch": 512}


class Row(NamedTuple):
    tokens: list[int]  # the prompt, and the answer so far
    total: int


class Context:
    """A slot is one of llama.cpp's sequences."""

    def __init__(self, job):
        settings, prompts = BEST | job["settings"], job["prompts"]
        self.slots = min(settings.pop("slots"), 1 if job["alone"] else len(prompts))
        totals = sorted(len(p) + n for p, n in zip(prompts, job["lengths"], strict=True))
        # No larger than the work needs, since it writes all of its cache at the start.
        cells = self.slots * totals[-1]
        if settings["kv_unified"]:
            cells = sum(totals[-self.slots :]) - (self.slots - 1) * len(shared_prefix(prompts))
        settings |= {"n_ctx": cells + self.slots, "n_seq_max": self.slots}
        settings |= {"n_batch": max(totals[-1], self.slots, settings["n_ubatch"])}
        settings |= {"n_threads": job["threads"], "n_threads_batch": job["threads"]}

        llama.llama_backend_init()
        file, parameters = os.fsencode(job["model"]), llama.llama_context_default_params()
        model = llama.llama_model_load_from_file(file, llama.llama_model_default_params())
        for name, value in settings.items():
            getattr(parameters, name)  # ctypes would take a misspelt name in silence.
            setattr(parameters, name, value)
        self._context = llama.llama_init_from_model(model, parameters)
        self._memory = llama.llama_get_memory(self._context)
        self._batch = llama.llama_batch_init(settings["n_batch"], 0, 1)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def run(self, chunks):
        """The likeliest token after each chunk, which is a slot, its tokens and how many it has."""
        batch, at = self._batch, 0
        for slot, tokens, cached in chunks:
            for position in range(cached, len(tokens)):
                batch.token[at], batch.pos[at] = tokens[position], position
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, slot
                batch.logits[at] = position == len(tokens) - 1
                at += 1
        batch.n_tokens = at
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}.")
        logits = llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(chunks), self._vocabulary)).argmax(1).tolist()

    def cut(self, slot, length):
        llama.llama_memory_seq_rm(self._memory, slot, length, -1)

    def copy(self, source, target):
        self.cut(target, 0)
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)


def shared_prefix(prompts):
    """Short of each prompt's last token, which must run for its logits."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return [same[0] for same in takewhile(lambda column: len({*column}) == 1, columns)]


def generate(context, prompts, lengths):
    rows = [Row([*p], len(p) + n) for p, n in zip(prompts, lengths, strict=True)]
    # The longest answers start first, so that the batch stays full to the end.
    waiting = sorted(rows, key=lambda row: row.total - len(row.tokens))
    prefix = shared_prefix(prompts) if len(prompts) > 1 else []

    def start(slot):
        row = waiting.pop()
        context.cut(slot, len(prefix))
        row.tokens.extend(context.run([(slot, row.tokens, len(prefix))]))
        return row

    for slot in range(context.slots):
        context.cut(slot, 0)
    slots = range(min(context.slots, len(rows)))
    if prefix:
        context.run([(0, prefix, 0)])
        for slot in slots[1:]:
            context.copy(0, slot)
    running = [start(slot) for slot in slots]
    while running:
        slot = next((i for i, row in enumerate(running) if len(row.tokens) == row.total), None)
        if slot is None:
            chunks = [(i, row.tokens, len(row.tokens) - 1) for i, row in enumerate(running)]
            for row, token in zip(running, context.run(chunks), strict=True):
                row.tokens.append(token)
        elif waiting:
            running[slot] = start(slot)
        else:
            # It splits a batch at each gap in the slots' numbers, so the last row fills the gap.
            last = running.pop()
            if slot < len(running):
                context.copy(len(running), slot)
                running[slot] = last
            context.cut(len(running), 0)
    return [row.tokens[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


if __name__ == "__main__":
    job = read_job()
    context = Context(job)
    report(lambda prompts, lengths: [*map(len, generate(context, prompts, lengths))], job)
