"""Source, plan, quantize, write: a release becomes an MLX model one bounded slice at a time."""
