description: The text model of Qwen3.5 35B, with 3B weights active.
source: Qwen/Qwen3.5-35B-A3B
