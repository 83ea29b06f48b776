description: Phi-3-mini, 3.8B, with a 4k context.
source: microsoft/Phi-3-mini-4k-instruct
