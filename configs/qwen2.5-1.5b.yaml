description: Qwen2.5 1.5B Instruct.
source: Qwen/Qwen2.5-1.5B-Instruct
