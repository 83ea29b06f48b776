description: Qwen3 4B.
source: Qwen/Qwen3-4B
