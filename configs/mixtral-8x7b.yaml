description: Mixtral 8x7B, instruction-tuned, with 13B of its 47B weights active.
source: mistralai/Mixtral-8x7B-Instruct-v0.1
