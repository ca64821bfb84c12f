"""One file per op: its plain-MLX definition, and its Metal launch beside it."""
