"""Shipped recipes, one YAML file per model."""
