"""Rounding a matrix to a format, weighted by the second moments of its inputs if they are known."""
