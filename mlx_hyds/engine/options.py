"""How a request chooses its tokens. Each value is checked here, so that none can fail a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from mlx_hyds.checkpoint.files import parse_json
from mlx_hyds.errors import InputError
from mlx_hyds.validation import check_fields

MAX_PENALTY = 1e4  # far beyond any that is useful, and far from overflowing a float32 logit
MAX_BIAS = 1e30

Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-MAX_PENALTY, le=MAX_PENALTY)]
ContextSize = Annotated[int, Field(ge=0, le=2**20)]
Bias = Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS)]


@dataclass(frozen=True)
class Sampling:
    """The temperature and the filters, named as mlx-lm's command lines name them."""

    temp: Annotated[float, Field(ge=0, lt=1e38)] = 1.0
    top_p: Probability = 1.0
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0  # 0 for none
    min_p: Probability = 0.0

    def __post_init__(self) -> None:
        check_fields(self)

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

    logit_bias: Annotated[Mapping[int, Bias], Field()] = field(default_factory=dict)
    repetition_penalty: Annotated[float, Field(ge=0, le=MAX_PENALTY)] = 0.0  # 0 for none
    repetition_context_size: ContextSize = 20
    presence_penalty: Penalty = 0.0
    presence_context_size: ContextSize = 20
    frequency_penalty: Penalty = 0.0
    frequency_context_size: ContextSize = 20
    xtc_probability: Probability = 0.0
    xtc_threshold: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        if 0 < self.repetition_penalty < 1 / MAX_PENALTY:  # it divides logits
            raise InputError(f"repetition_penalty must be 0 or at least {1 / MAX_PENALTY:g}")
