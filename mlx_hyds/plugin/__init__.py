"""What stock mlx-lm sees of us. Only this package touches mlx-lm's private names."""
