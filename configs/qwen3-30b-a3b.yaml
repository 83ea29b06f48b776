description: Qwen3 30B, with 3B weights active.
source: Qwen/Qwen3-30B-A3B
