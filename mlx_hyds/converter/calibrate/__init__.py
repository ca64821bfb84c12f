"""Calibration: running text through the source, to measure each matrix's inputs for `quantize`."""
