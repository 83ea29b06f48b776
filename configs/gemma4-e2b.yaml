description: The text model of Gemma 4 E2B, instruction-tuned.
source: google/gemma-4-E2B-it
