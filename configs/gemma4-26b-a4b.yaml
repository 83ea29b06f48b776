description: The text model of Gemma 4 26B, instruction-tuned, with 4B weights active.
source: google/gemma-4-26B-A4B-it
