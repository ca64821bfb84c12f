"""Models larger than one Mac: ranks and SSD streaming, applied to a built model from outside."""
