description: Granite 3.3 8B, instruction-tuned.
source: ibm-granite/granite-3.3-8b-instruct
