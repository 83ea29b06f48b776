"""Calibrated int4: text to calibrate on, the pass through the layers, and a size budget."""
