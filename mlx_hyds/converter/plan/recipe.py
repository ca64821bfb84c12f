"""Recipes: which format each class of tensor should take. They are TOML files, ours included."""

import json
import re
import tomllib
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import mlx.core as mx

from mlx_hyds.checkpoint import trellis
from mlx_hyds.checkpoint.formats import AFFINE_BITS, AFFINE_GROUPS, FLOAT_MODES, Format
from mlx_hyds.converter.plan.classes import CLASSES, ROUTED
from mlx_hyds.errors import InputError
from mlx_hyds.paths import user_path

VERSION = 1
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
MAX_RECIPE_BYTES = 2**20
MODES = ("affine", *FLOAT_MODES, "trellis", "keep", "plain")
SWITCHES = {"drafter": True, "calibrate": False}  # with their defaults


@dataclass(frozen=True)
class Rule:
    """A format for some classes of tensor. `keep` is the source's and `plain` is unquantized."""

    tensors: tuple[str, ...]
    mode: str = "affine"
    bits: int | None = None
    group_size: int | None = None
    layers: tuple[int, ...] | None = None
    last_layers: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tensors, tuple) or not self.tensors:
            raise InputError('tensors must be a list such as ["experts"]')
        for name in self.tensors:
            _choose("each of tensors", name, CLASSES)
        _choose("mode", self.mode, MODES)
        bits: tuple[int, ...] = AFFINE_BITS
        groups: tuple[int, ...] = AFFINE_GROUPS
        if self.mode in FLOAT_MODES:
            bits, groups = FLOAT_MODES[self.mode][:1], FLOAT_MODES[self.mode][1:]
        elif self.mode == "trellis":
            bits = trellis.BITS
            _choose("bits of mode trellis", self.bits, bits)
            for name in self.tensors:
                _choose("each of tensors in mode trellis", name, ROUTED)
            if self.group_size is not None:
                raise InputError("mode trellis takes no group_size")
        elif self.mode != "affine" and (self.bits, self.group_size) != (None, None):
            raise InputError(f"mode {self.mode} takes neither bits nor group_size")
        for key, value, allowed in (
            ("bits", self.bits, bits),
            ("group_size", self.group_size, groups),
        ):
            if value is not None:
                _choose(f"{key} of mode {self.mode}", value, allowed)
        if not isinstance(self.layers, tuple | None):
            raise InputError("layers must be a list of layer numbers")
        for number in (*(self.layers or ()), 0 if self.last_layers is None else self.last_layers):
            if type(number) is not int or number < 0:
                raise InputError(f"layers are counted in whole numbers from 0, not {number!r}")

    def covers(self, tensor_class: str, layer: int | None, layer_count: int) -> bool:
        if self.layers is not None and layer not in self.layers:
            return False
        if self.last_layers is not None and (
            layer is None or layer < layer_count - self.last_layers
        ):
            return False
        return any(tensor_class in CLASSES[name] for name in self.tensors)

    def format(self, dtype: mx.Dtype, width: int = 0) -> Format | None:
        """The format for rows of `width`, or None to keep theirs. Sizes default as in mlx-lm."""
        if self.mode == "trellis" and self.bits:
            return Format.trellis(dtype, self.bits, width)
        if self.mode == "affine":
            return Format("affine", dtype, self.bits or 4, self.group_size or 64)
        if self.mode in FLOAT_MODES:
            return Format.float_mode(self.mode)
        return Format.plain(dtype) if self.mode == "plain" else None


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

    def with_layers(self, layers: tuple[int, ...], better: "Recipe") -> "Recipe":
        """This recipe, but those `layers`, in ascending order, follow another."""
        if not layers:
            return self
        own = (rule for rule in better.rules if rule.tensors != ("drafter_experts",))
        rules = [replace(rule, layers=layers) for rule in (Rule(("all",), "keep"), *own)]
        description = f"{self.description}; {_in_words(layers)} as in {better.name}"
        return replace(
            self, name=f"{self.name}+", description=description, rules=(*self.rules, *rules)
        )

    def without_trellis(self) -> "Recipe":
        """This recipe with affine codes of the same bits in place of any trellis ones."""
        rules = (replace(r, mode="affine") if r.mode == "trellis" else r for r in self.rules)
        description = f"{self.description}; but affine codes in place of trellis ones"
        return replace(self, description=description, rules=tuple(rules), calibrate=True)

    def as_toml(self) -> str:
        head = {"version": VERSION, "description": self.description}
        head |= {k: getattr(self, k) for k, usual in SWITCHES.items() if getattr(self, k) != usual}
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


def load_recipe(name_or_file: str | Path) -> Recipe:
    path = BUILT_IN.get(str(name_or_file), user_path(name_or_file))
    if not path.is_file():
        raise InputError(f"recipe {str(path)!r} is neither a file nor one of {', '.join(BUILT_IN)}")
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise InputError("it is too large to be a recipe")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        _refuse_unknown(table, ("version", "description", *SWITCHES, "rule"))
        _choose("version", table.get("version"), (VERSION,))
        description, rules = table.get("description", path.name), table.get("rule", [])
        if not isinstance(description, str) or re.search(r"[\x00-\x1f\x7f-\x9f]", description):
            raise InputError("description must be one line of text")
        if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
            raise InputError("each rule must start with [[rule]]")
        switches = {key: table.get(key, usual) for key, usual in SWITCHES.items()}
        for key, value in switches.items():
            if not isinstance(value, bool):
                raise InputError(f"{key} must be true or false, not {value!r}")
        return Recipe(path.stem, description, tuple(map(_read_rule, rules)), **switches)
    except ValueError as error:  # ours, TOML's and Unicode's
        raise InputError(f"recipe {path}: {error}") from None


def _read_rule(table: dict) -> Rule:
    _refuse_unknown(table, [field.name for field in fields(Rule)])
    if "bits" not in table and table.get("mode", "affine") == "affine":
        raise InputError("a rule needs bits or a mode")
    given: dict = {key: tuple(v) if isinstance(v, list) else v for key, v in table.items()}
    return Rule(given.pop("tensors", ()), **given)


def _refuse_unknown(table: dict, known: Collection[str]) -> None:
    for key in table:
        _choose("a key", key, known)


def _choose(what: str, value: object, allowed: Collection) -> None:
    if not any(type(value) is type(option) and value == option for option in allowed):
        choices = " or ".join(", ".join(map(str, allowed)).rsplit(", ", 1))
        raise InputError(f"{what} must be {choices}, not {value!r}")
