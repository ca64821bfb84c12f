"""A model on several Macs, split by tensor or by layer, applied to a built model from outside."""
