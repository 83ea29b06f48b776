description: Gemma 2 2B, instruction-tuned. Gated, so accept its licence on the Hub and set HF_TOKEN.
source: google/gemma-2-2b-it
