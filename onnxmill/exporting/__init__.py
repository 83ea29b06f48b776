"""What the export flow decides and remembers. Nothing here knows Prefect."""
