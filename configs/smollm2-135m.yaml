description: SmolLM2 135M Instruct, small enough to try everything with.
source: HuggingFaceTB/SmolLM2-135M-Instruct
