"""Hy4-Preview as mlx-lm imports it."""

from functools import partial

from mlx_hyds.plugin import model, tokenizer

ModelArgs = model.ModelArgs
TOKENIZER_DEFAULTS = {"hyds_loader": partial(tokenizer.load, "hy_v4")}


class Model(model.Model):
    """mlx-lm looks for `TOKENIZER_DEFAULTS` in the module that defines this class."""
