description: Granite 3.1, instruction-tuned, with 400M of its 1.3B weights active.
source: ibm-granite/granite-3.1-1b-a400m-instruct
