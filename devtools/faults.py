"""Makes a model's logits garbage, in the ways that a faulty kernel or a failed GPU would."""

import mlx.core as mx

from mlx_hyds.plugin.model import Model


def _one(value):
    return lambda logits: mx.where(mx.arange(logits.shape[-1]) == 5, value, logits)


GARBAGE = {
    "all NaN": lambda logits: logits * mx.nan,
    "one NaN": _one(mx.nan),
    "one inf": _one(mx.inf),
    "one -inf": _one(-mx.inf),
    "zeros": lambda logits: logits * 0,
}


def spoil_logits(monkeypatch, position, kind="all NaN"):
    """Spoils every model's logits for the tokens from `position` on. Its cache stays sound."""
    forward = Model.forward

    def spoiled(self, step, *args, **options):
        logits = forward(self, step, *args, **options)
        return mx.where(step.positions[..., None] >= position, GARBAGE[kind](logits), logits)

    monkeypatch.setattr(Model, "forward", spoiled)
