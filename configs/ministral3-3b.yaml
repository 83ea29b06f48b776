description: The text model of Ministral 3 3B, instruction-tuned.
source: mistralai/Ministral-3-3B-Instruct-2512-BF16
