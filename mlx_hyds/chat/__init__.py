"""Messages to tokens (`prompt`), and generated text to events (`parser`). Free of mlx-lm."""

from mlx_hyds.chat.formats import tokenizer_additions

__all__ = ["tokenizer_additions"]
