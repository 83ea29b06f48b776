"""Prompt files as people save them, read as a stream of raw rows."""
