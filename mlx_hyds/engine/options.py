"""How a request chooses its tokens. Each value is checked here, so that none can fail a batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from mlx_hyds.checkpoint.files import parse_json
from mlx_hyds.errors import InputError

MAX_PENALTY = 1e4  # far beyond any that is useful, and far from overflowing a float32 logit
MAX_PENALTY_CONTEXT = 2**20


def require_number(name: str, value: Any, least: float, most: float = math.inf) -> None:
    if type(value) not in (int, float) or not (least <= value <= most and value < 1e38):
        span = f"of {least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
        raise InputError(f"{name} must be a number {span}, not {value!r:.40}")


def require_whole(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InputError(
            f"{name} must be a whole number from {least:,} to {most:,}, not {value!r:.40}"
        )


@dataclass(frozen=True)
class Sampling:
    """The temperature and the filters, named as mlx-lm's command lines name them."""

    temp: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 for none
    min_p: float = 0.0

    def __post_init__(self) -> None:
        for name, most in (("temp", math.inf), ("top_p", 1), ("min_p", 1)):
            require_number(name, getattr(self, name), 0, most)
        require_whole("top_k", self.top_k, 0, 2**31 - 1)

    @classmethod
    def of_checkpoint(cls, folder: Path) -> Self:
        """The settings in generation_config.json. Greedy decoding makes these models loop."""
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


@dataclass(frozen=True)
class Penalties:
    """Changes to the logits before sampling, with the names and defaults of mlx-lm's server."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 0.0  # 0 for none
    repetition_context_size: int = 20
    presence_penalty: float = 0.0
    presence_context_size: int = 20
    frequency_penalty: float = 0.0
    frequency_context_size: int = 20
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.0

    def __post_init__(self) -> None:
        for bias in self.logit_bias.values():
            require_number("a logit_bias", bias, -1e30, 1e30)
        if self.repetition_penalty != 0:
            penalty = self.repetition_penalty
            require_number("repetition_penalty", penalty, 1 / MAX_PENALTY, MAX_PENALTY)
        for name in ("presence_penalty", "frequency_penalty"):
            require_number(name, getattr(self, name), -MAX_PENALTY, MAX_PENALTY)
        for kind in ("repetition", "presence", "frequency"):
            name = f"{kind}_context_size"
            require_whole(name, getattr(self, name), 0, MAX_PENALTY_CONTEXT)
        require_number("xtc_probability", self.xtc_probability, 0, 1)
        require_number("xtc_threshold", self.xtc_threshold, 0, 0.5)
