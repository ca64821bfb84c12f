"""What stock mlx-lm sees of us. Only this package touches mlx-lm's private names."""


def is_ours(thing: object) -> bool:
    """Whether a model, cache or tokenizer is of one of our classes, without importing those."""
    return any(kind.__module__.startswith("mlx_hyds.") for kind in type(thing).__mro__)
