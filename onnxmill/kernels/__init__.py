"""Our own ONNX Runtime operators: the C library, and what loads and feeds it."""
