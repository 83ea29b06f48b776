"""At fp32, our greedy answers beside transformers': alone, and with fewer slots than requests.

python -m benchmarks.exactness MODEL_FOLDER FILE.jsonl
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from benchmarks.build import our_model
from benchmarks.entries import read_work
from onnxmill.engine.model import Model

REQUESTS, SLOTS = 6, 4

if __name__ == "__main__":
    source, file = map(Path, sys.argv[1:])
    prompts = read_work(file, source, every=1)["prompts"][:REQUESTS]
    bodies = [{"prompt": p, "max_tokens": 8 + 3 * i} for i, p in enumerate(prompts)]

    ours = Model(our_model(source, "fp32"), max_slots=SLOTS)
    together = [answer.token_ids for answer in ours.generate(bodies, temperature=0)]
    alone = [ours.generate(body, temperature=0)[0].token_ids for body in bodies]

    reference = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = [
        reference.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=body["max_tokens"]
        )[0, len(prompt) :].tolist()
        for prompt, body in zip(prompts, bodies, strict=True)
    ]
    for name, answers in {"alone": alone, "together": together}.items():
        same = sum(map(list.__eq__, answers, expected))
        print(f"{name}: {same} of {len(expected)} answers equal, {sum(map(len, expected))} tokens")
    sys.exit(alone != expected or together != expected)
