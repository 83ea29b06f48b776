description: The text model of Qwen3.5 4B.
source: Qwen/Qwen3.5-4B
