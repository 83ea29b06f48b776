"""Runs a flow for a caller, with a Prefect API of its own if need be."""
