"""Routed experts that stream from the SSD, applied to a built model from outside."""
