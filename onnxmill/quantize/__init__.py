"""Array mathematics: rotation, rounding and packing."""
