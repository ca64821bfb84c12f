"""Sampling settings. The checkpoint's are the defaults: greedy decoding makes these models loop."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mlx_hyds.checkpoint.files import parse_json
from mlx_hyds.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """Named as mlx-lm's `make_sampler` and command lines name them."""

    temp: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name, most in (("temp", math.inf), ("top_p", 1), ("min_p", 1)):
            value = getattr(self, name)
            if type(value) not in (int, float) or not (0 <= value <= most and value < math.inf):
                span = "of 0 or more" if most == math.inf else f"from 0 to {most}"
                raise InputError(f"{name} must be a number {span}, not {value!r}")
        if type(self.top_k) is not int or self.top_k < 0:
            raise InputError(f"top_k must be a whole number, 0 for none, not {self.top_k!r}")

    @classmethod
    def of_checkpoint(cls, folder: Path) -> Self:
        path = folder / "generation_config.json"
        stated = parse_json(path.read_bytes(), str(path)) if path.is_file() else {}
        return cls().changed(
            temp=0.0 if stated.get("do_sample") is False else stated.get("temperature"),
            top_p=stated.get("top_p"),
            top_k=0 if stated.get("top_k") == -1 else stated.get("top_k"),  # as Hy4 has it
            min_p=stated.get("min_p"),
        )

    def changed(self, **values: Any) -> Self:
        """A copy with those of the values that are not None."""
        return replace(self, **{name: v for name, v in values.items() if v is not None})
