"""The modules that both models share."""
