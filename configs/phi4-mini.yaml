description: Phi-4-mini, 3.8B.
source: microsoft/Phi-4-mini-instruct
