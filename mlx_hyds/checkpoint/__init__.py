"""Checkpoints as byte ranges: shard headers, local and hub files, FP4 and FP8 repacking."""
