description: The text model of Gemma 3 4B, instruction-tuned. Gated, so accept its licence on the Hub and set HF_TOKEN.
source: google/gemma-3-4b-it
