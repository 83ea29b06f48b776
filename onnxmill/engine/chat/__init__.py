"""How each family writes its reasoning and its tool calls, and how they are read back."""
