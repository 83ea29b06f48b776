description: Phi-3.5-mini, 3.8B, with a 128k context.
source: microsoft/Phi-3.5-mini-instruct
