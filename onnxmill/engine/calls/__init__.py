"""What goes into the next call of the runner."""
