"""A folder or S3 behind one interface, and the model registry on top of it."""
