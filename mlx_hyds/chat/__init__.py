"""Messages to tokens (`prompt`), and generated text to events (`parser`). Free of mlx-lm."""
