description: SmolLM2 360M Instruct.
source: HuggingFaceTB/SmolLM2-360M-Instruct
