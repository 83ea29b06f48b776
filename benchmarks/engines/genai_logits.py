"""onnxruntime-genai's logits: `genai_logits MODEL ROWS.npy FIRST_SCORED OUT.npy`."""

import sys

import numpy as np
import onnxruntime_genai as genai

folder, rows, first, out = sys.argv[1:]
model = genai.Model(folder)


def logits(row):
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(row) + 1)
    generator = genai.Generator(model, settings)
    generator.append_tokens(row.astype(np.int32))
    return generator.get_output("logits")[0, int(first) :].copy()


np.save(out, np.stack([logits(row) for row in np.load(rows)]))
