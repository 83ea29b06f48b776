description: SmolLM2 1.7B Instruct.
source: HuggingFaceTB/SmolLM2-1.7B-Instruct
