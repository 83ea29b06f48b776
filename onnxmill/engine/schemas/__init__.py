"""Holds an answer to a JSON schema."""
