"""The gate: proof that an artifact computes what PyTorch computes."""
