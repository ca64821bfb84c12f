"""Low bits that still work: measure which inputs matter, and choose scales that protect them."""
