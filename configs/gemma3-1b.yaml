description: Gemma 3 1B, instruction-tuned. Gated, so accept its licence on the Hub and set HF_TOKEN.
source: google/gemma-3-1b-it
