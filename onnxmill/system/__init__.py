"""This machine: processes, memory, cores, folders and telemetry."""
