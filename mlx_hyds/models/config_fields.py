"""Reading values out of a config.json, with errors that name the key."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from mlx_hyds.errors import InputError
from mlx_hyds.layers.rope import Rope, Yarn

Raw = Mapping[str, Any]

# Far above any release, and low enough that a mistyped size cannot stall the loader.
MAX_LAYERS = 1024
MAX_SIZE = 2**31 - 1
# A key of ours. It changes no shape, so it is no part of a `Config`, or of a model's identity.
INT8_PREFILL = "int8_prefill"


def refuse(key: str, value: object, supported: str) -> NoReturn:
    raise InputError(f"config.json: {key} = {value!r} is not supported; it must be {supported}")


def require(raw: Raw, **allowed: Collection[object]) -> None:
    """Refuses options that are set to anything but the values that we implement."""
    for key, values in allowed.items():
        if key in raw and raw[key] not in list(values):
            refuse(key, raw[key], " or ".join(map(repr, values)))


def allows_int8(raw: Raw, default: bool) -> bool:
    """Whether prompts may run on int8 products, on a Mac that has approved them."""
    require(raw, **{INT8_PREFILL: [True, False]})
    return bool(raw.get(INT8_PREFILL, default))


def count(key: str, value: Any, *, least: int = 1, most: int = MAX_SIZE) -> int:
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        refuse(key, value, f"a whole number from {least} to {most}")
    return int(value)


def amount(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        refuse(key, value, "a positive number")
    return float(value)


def table(key: str, value: Any) -> Raw:
    if not isinstance(value, Mapping | None):
        refuse(key, value, "an object")
    return value or {}


def text_config(raw: Raw) -> Raw:
    """The language model's keys. A model that also sees has them nested."""
    return {**raw, **table("text_config", raw.get("text_config"))}


def scalars(config: type, raw: Raw) -> dict[str, Any]:
    """The checked values that `raw` gives for a config class's int, float and bool fields."""
    values: dict[str, Any] = {}
    for field in fields(config):
        if (key := field.name) not in raw:
            continue
        if key == "swiglu_limit" and raw[key] in (None, math.inf):
            values[key] = math.inf
        elif field.type is int:
            most = MAX_LAYERS if key == "num_hidden_layers" else MAX_SIZE
            values[key] = count(key, raw[key], most=most)
        elif field.type is float:
            # Also refuses swiglu_limit 0, which is off to DeepSeek but all zero to transformers.
            values[key] = amount(key, raw[key])
        elif field.type is bool:
            require(raw, **{key: [True, False]})
            values[key] = bool(raw[key])
    return values


def per_layer(key: str, values: Any, layers: int, allowed: Sequence[Any]) -> tuple[Any, ...]:
    """The first `layers` of `values`; releases list their drafter's layers after those."""
    if not isinstance(values, list | tuple) or len(values) < layers:
        raise InputError(f"config.json: {key} must list all {layers} layers")
    for value in values[:layers]:
        if value not in allowed:
            refuse(f"an entry of {key}", value, " or ".join(map(repr, allowed)))
    return tuple(values[:layers])


def rope_settings(raw: Raw) -> Raw:
    return table("rope_scaling", raw.get("rope_scaling")) or table(
        "rope_parameters", raw.get("rope_parameters")
    )


def rope_type(settings: Raw) -> str:
    return settings.get("rope_type", settings.get("type", "default"))


def read_rope(settings: Raw, dims: int, max_positions: int) -> Rope:
    """The RoPE of one of transformers' `rope_parameters`, which must have its `rope_theta`."""
    if dims < 2 or dims % 2:
        refuse("qk_rope_head_dim", dims, "even")
    theta = amount("rope_theta", settings["rope_theta"])
    if rope_type(settings) == "default":
        return Rope(dims, theta)
    if rope_type(settings) != "yarn":
        refuse("rope_type", rope_type(settings), "'default' or 'yarn'")
    require(settings, truncate=[True])

    def number(key: str, default: float) -> float:
        return amount(key, settings.get(key) or default)

    original = int(number("original_max_position_embeddings", max_positions))
    factor = number("factor", max_positions / original)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    amplitude = growth(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        amplitude = growth(number("mscale", 1)) / growth(number("mscale_all_dim", 1))
    betas = number("beta_fast", 32), number("beta_slow", 1)
    return Rope(dims, theta, Yarn(factor, original, *betas, number("attention_factor", amplitude)))
