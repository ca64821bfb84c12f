"""Recipes: which format each class of tensor should take. They are TOML files, ours included."""

import json
import re
import tomllib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import mlx.core as mx
from pydantic import Field, StrictBool, StrictInt

from mlx_hyds.checkpoint.formats import MODES, Affine, Dense, Format
from mlx_hyds.converter.plan.classes import CLASSES, ROUTED
from mlx_hyds.errors import InputError
from mlx_hyds.paths import user_path
from mlx_hyds.validation import no_other_keys, one_of, validated

VERSION = 1
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
MAX_RECIPE_BYTES = 2**20
# A rule's modes. `keep` is the source's format, and `plain` is how recipes spell unquantized.
RULE_MODES = {name: mode for name, mode in MODES.items() if mode.quantized}
RULE_MODES |= {"plain": Dense}

Count = Annotated[StrictInt, Field(ge=0)]


@no_other_keys
@dataclass(frozen=True)
class Rule:
    """A format for some classes of tensor, in all layers or in some."""

    tensors: tuple[Literal[*CLASSES], ...]  # type: ignore[valid-type]
    mode: Literal[*RULE_MODES, "keep"] = "affine"  # type: ignore[valid-type]
    bits: StrictInt | None = None
    group_size: StrictInt | None = None
    layers: tuple[Count, ...] | None = None
    last_layers: Count | None = None

    def __post_init__(self) -> None:
        mode = RULE_MODES.get(self.mode, Dense)
        if not self.tensors:
            raise InputError('tensors must be a list such as ["experts"]')
        if not mode.quantized and (self.bits, self.group_size) != (None, None):
            raise InputError(f"mode {self.mode} takes neither bits nor group_size")
        if self.bits is None and len(mode.BITS) > 1:
            raise InputError(f"mode {self.mode} needs bits: {one_of(mode.BITS)}")
        if mode.hadamard and self.group_size is not None:
            raise InputError(f"mode {self.mode} takes no group_size")
        for key, value, allowed in (
            ("bits", self.bits, mode.BITS),
            ("group_size", self.group_size, mode.GROUPS),
            *(("each of tensors", name, ROUTED) for name in self.tensors if mode.hadamard),
        ):
            if value is not None and value not in allowed:
                raise InputError(
                    f"{key} in mode {self.mode} must be {one_of(allowed)}, not {value!r}"
                )

    def covers(self, tensor_class: str, layer: int | None, layer_count: int) -> bool:
        if self.layers is not None and layer not in self.layers:
            return False
        if self.last_layers is not None and (
            layer is None or layer < layer_count - self.last_layers
        ):
            return False
        return any(tensor_class in CLASSES[name] for name in self.tensors)

    def format(self, dtype: mx.Dtype) -> Format | None:
        """The format in a model whose floats are `dtype`, or None to keep the source's."""
        mode = RULE_MODES.get(self.mode)
        return mode.sized(dtype, self.bits, self.group_size) if mode else None


@dataclass(frozen=True)
class Recipe:
    """Rules, of which the last that covers a tensor decides. One that none covers is kept."""

    name: str
    description: str
    rules: tuple[Rule, ...]
    drafter: bool = True  # false leaves its tensors out
    calibrate: bool = False  # true calibrates even if no matrix has 3 bits or fewer

    def rule_for(self, tensor_class: str, layer: int | None, layer_count: int) -> Rule | None:
        covering = (r for r in reversed(self.rules) if r.covers(tensor_class, layer, layer_count))
        return next(covering, None)

    def bits_of(self, tensor_class: str) -> int:
        """The bits that it asks for a class, apart from rules for some layers, or else 0."""
        rule = self.rule_for(tensor_class, None, 0)
        return (rule and rule.bits) or 0

    def with_layers(self, layers: tuple[int, ...], better: "Recipe") -> "Recipe":
        """This recipe, but the routed experts of those ascending `layers` follow another.

        If that one changes no expert, as `lossless` does not, those layers are kept whole.
        """
        if not layers:
            return self
        own = [rule for rule in better.rules if {*rule.tensors} <= {"experts", *CLASSES["experts"]}]
        rules = [replace(rule, layers=layers) for rule in own or [Rule(("all",), "keep")]]
        description = f"{self.description}; {_in_words(layers)} as in {better.name}"
        return replace(
            self, name=f"{self.name}+", description=description, rules=(*self.rules, *rules)
        )

    def made_portable(self) -> "Recipe":
        """This recipe with affine codes of the same bits in place of any trellis ones."""
        rules = (
            rule if RULE_MODES.get(rule.mode, Dense).portable else replace(rule, mode=Affine.mode)
            for rule in self.rules
        )
        description = f"{self.description}; but affine codes in place of trellis ones"
        return replace(self, description=description, rules=tuple(rules), calibrate=True)

    def as_toml(self) -> str:
        head = {"version": VERSION, "description": self.description}
        switches = {"drafter": self.drafter, "calibrate": self.calibrate}
        head |= {key: on for key, on in switches.items() if on != getattr(RecipeFile, key)}
        tables = [head, *map(asdict, self.rules)]
        lines = (
            (f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in t.items() if v is not None)
            for t in tables
        )
        return "\n[[rule]]\n".join("".join(table) for table in lines)


def _in_words(layers: tuple[int, ...]) -> str:
    """Such as "layers 0-2 and 42"."""
    firsts, lasts = ([n for n in layers if n + step not in layers] for step in (-1, 1))
    spans = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f"{'layer' if len(layers) == 1 else 'layers'} {' and '.join(spans)}"


@no_other_keys
@dataclass(frozen=True)
class RecipeFile:
    """The keys of a recipe's TOML file."""

    version: Literal[1]
    description: str | None = None
    drafter: StrictBool = True
    calibrate: StrictBool = False
    rule: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        if re.search(r"[\x00-\x1f\x7f-\x9f]", self.description or ""):
            raise InputError("description must be one line of text")


def load_recipe(name_or_file: str | Path) -> Recipe:
    path = BUILT_IN.get(str(name_or_file), user_path(name_or_file))
    if not path.is_file():
        raise InputError(f"recipe {str(path)!r} is neither a file nor one of {', '.join(BUILT_IN)}")
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError("it is too large to be a recipe")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if isinstance(table.get("rule"), dict):
            raise InputError("each rule must start with [[rule]]")
        file = validated(RecipeFile, {"version": None} | table)  # so the error says which
    except ValueError as error:  # ours, TOML's and Unicode's
        raise InputError(f"recipe {path}: {error}") from None
    return Recipe(path.stem, file.description or path.name, file.rule, file.drafter, file.calibrate)


def uniform_recipe(mode: str | None, bits: int | None, group_size: int | None) -> Recipe:
    """The recipe of `-q`, for its three flags."""
    mode = mode or Affine.mode
    bits = 4 if bits is None and mode == Affine.mode else bits  # as in mlx-lm
    sizes: dict = {"bits": bits, "group_size": group_size}
    rule = validated(Rule, {"tensors": ["all"], "mode": mode} | sizes)
    wanted = rule.format(mx.bfloat16)
    if wanted is None or not wanted.quantized:
        raise InputError(f"--q-mode {mode} does not quantize")
    description = f"every matrix as {wanted}, unless it is that small already"
    return Recipe("-q", description, (replace(rule, **wanted.options),))
