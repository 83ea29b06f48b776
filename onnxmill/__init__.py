"""From a Hugging Face language model to finished answers in a bucket."""

from onnxmill.telemetry import opt_out

__version__ = "0.1.0"

# The libraries read these variables as they are imported, so nothing may come earlier.
opt_out()
