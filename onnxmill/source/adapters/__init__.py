"""LoRA adapters, as PEFT saves them: joined to their base, and merged as they are read."""
