description: Llama 3.2 3B Instruct. Gated, so accept its licence on the Hub and set HF_TOKEN.
source: meta-llama/Llama-3.2-3B-Instruct
