"""What an export has left to do, its stages, and the two exporters."""
