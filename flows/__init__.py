"""Prefect flows and their deployments. They only chain tasks."""
