"""Prefect tasks, one per stage. They only call the library."""
