"""Architecture and stored weights to ONNX."""
