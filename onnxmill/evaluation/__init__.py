"""Scores on a task: how often a model gives the expected answer."""
