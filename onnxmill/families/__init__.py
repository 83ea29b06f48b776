"""One file per model family: config to Architecture, tensor names to canonical weights."""
