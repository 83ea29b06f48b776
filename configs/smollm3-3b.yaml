description: SmolLM3 3B.
source: HuggingFaceTB/SmolLM3-3B
