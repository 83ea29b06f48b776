description: OLMo 2 7B, instruction-tuned.
source: allenai/OLMo-2-1124-7B-Instruct
