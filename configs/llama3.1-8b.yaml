description: Llama 3.1 8B Instruct. Gated, so accept its licence on the Hub and set HF_TOKEN.
source: meta-llama/Llama-3.1-8B-Instruct
