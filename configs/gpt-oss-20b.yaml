description: gpt-oss 20B, with 3.6B weights active.
source: openai/gpt-oss-20b
