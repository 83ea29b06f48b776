description: Mistral 7B Instruct v0.3.
source: mistralai/Mistral-7B-Instruct-v0.3
