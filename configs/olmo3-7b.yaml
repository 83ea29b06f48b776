description: OLMo 3 7B, instruction-tuned.
source: allenai/Olmo-3-7B-Instruct
