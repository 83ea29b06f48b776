description: Ministral 8B, instruction-tuned.
source: mistralai/Ministral-8B-Instruct-2410
