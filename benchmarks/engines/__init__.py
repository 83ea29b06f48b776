"""One script per engine. Each runs in its own environment, so none may import onnxmill but ours."""
