"""Trains the sample models in mlx_hyds/samples. Not shipped; see docs/samples.md."""
