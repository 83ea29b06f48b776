description: Llama 3 8B Instruct. Gated, so accept its licence on the Hub and set HF_TOKEN.
source: meta-llama/Meta-Llama-3-8B-Instruct
