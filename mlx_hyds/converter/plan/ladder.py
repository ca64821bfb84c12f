"""The recipes that `--fit` climbs, in the order in which more bits buy the most.

On a small trained model, a bit more divides an expert's output error by nearly 4, and down
projections make 1.8 times the error of the others. So no projection gets a second extra bit before
all have one, and down goes first. Among layers, the first buy most there, and published mixes of
Flash favour the last, so `outermost` takes from both ends.
"""

from dataclasses import dataclass, replace

from mlx_hyds.converter.plan.recipe import Recipe, Rule, load_recipe
from mlx_hyds.converter.source import Source
from mlx_hyds.models.budget import is_routed

LADDER = ("lossless", "6bit", "5bit", "4bit", "3bit", "2.5bit", "2bit", "smallest")  # best first
# With the bits of attention: two more than the experts', for about a 14th of their rounding error.
_AFFINE_ATTENTION = {"3bit": 5, "2.5bit": 4, "2bit": 4, "smallest": 4}
TRELLIS_ATTENTION = {(4, 4): None, (3, 4): 5, (3, 3): 5, (2, 3): 4, (2, 2): 4}  # gate and up, down
HEAD_BITS = 6  # and those of the shared experts, wherever attention shrinks


@dataclass(frozen=True)
class Rung:
    """A recipe. With `attention_bits`, the dense matrices that a token reads most shrink too."""

    base: Recipe
    attention_bits: int | None = None

    def recipe(self, layers: tuple[int, ...] = (), better: "Rung | None" = None) -> Recipe:
        """With the experts of a `better` rung in those `layers`."""
        recipe = self.base.with_layers(layers, better.base) if better else self.base
        if self.attention_bits is None:
            return recipe
        dense = (
            Rule(("attention",), bits=self.attention_bits),
            Rule(("mlp", "head"), bits=HEAD_BITS),
            Rule(("compressor", "indexer"), bits=8),
        )
        words = f"; but attention at {self.attention_bits}, shared experts and head at {HEAD_BITS}"
        return replace(recipe, description=recipe.description + words, rules=recipe.rules + dense)


def outermost(count: int, layers: int) -> tuple[int, ...]:
    """The `count` of so many `layers` that get more bits first, in ascending order."""
    return (*range((count + 1) // 2), *range(layers - count // 2, layers))


def ladder(source: Source, portable: bool) -> list[Rung]:
    """The rungs for a source, best first."""
    affine = [Rung(load_recipe(name), _AFFINE_ATTENTION.get(name)) for name in LADDER]
    stored = {weight.lossless for name, weight in source.weights.items() if is_routed(name)}
    bits = min((f.bits or 16 for f in stored if f.mode != "trellis"), default=16)
    # Coding 4-bit experts in 4 bits again would add an error to save almost nothing.
    trellis = [
        Rung(_trellis_recipe(*pair), attention)
        for pair, attention in TRELLIS_ATTENTION.items()
        if max(pair) < bits
    ]
    if portable or not trellis:
        return affine
    if any(each.mode == "trellis" for each in stored):  # affine codes would only make it larger
        return [affine[0], *trellis]
    return [rung for rung in affine if rung.attention_bits is None] + trellis


def _trellis_recipe(gate_up: int, down: int) -> Recipe:
    rules = (
        Rule(("others",), bits=8),
        Rule(("drafter_experts",), "trellis", max(down - 1, 2)),  # its errors cost only speed
        Rule(("expert_gate_up",), "trellis", gate_up),
        Rule(("expert_down",), "trellis", down),
    )
    bits = f"{down} bits" if gate_up == down else f"{gate_up} bits (gate, up) and {down} (down)"
    description = f"routed experts in a trellis code of {bits}, the other matrices at 8"
    return Recipe(f"trellis{round((2 * gate_up + down) / 3, 1):g}", description, rules)
