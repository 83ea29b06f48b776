description: Phi-4, 14B.
source: microsoft/phi-4
