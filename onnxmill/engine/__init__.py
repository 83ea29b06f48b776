"""Continuous-batching generation on ONNX Runtime, without torch or transformers."""
