"""The recipes that `--fit` climbs, in the order in which more bits buy the most.

On a small trained model, a bit more divides an expert's output error by nearly 4, and down
projections make 1.8 times the error of the others. So no projection gets a second extra bit before
all have one, and down goes first. Among layers, the first buy most there, and published mixes of
Flash favour the last, so `outermost` takes from both ends.
"""

import bisect
from collections.abc import Callable, Sequence

from mlx_hyds.converter.plan.recipe import Recipe, load_recipe
from mlx_hyds.converter.source import Source
from mlx_hyds.models.parameters import is_routed

# Best first. Under 4 bits the dense matrices that a token reads most shrink too: attention has
# about two bits more than the experts, for a 14th of their rounding error.
HIGH = ("lossless", "6bit", "5bit", "4bit")
PORTABLE = ("portable3", "portable2.5", "portable2", "portable-smallest")
TRELLIS = ("trellis4", "trellis3.3", "trellis3", "trellis2.3", "trellis2")
# Every token reads all of the attention but few of the experts. These stand in for the rungs that
# would give spare memory to the former.
LEAN = {"5bit": "lean5", "4bit": "lean4", "trellis4": "lean-trellis4"}


def outermost(count: int, layers: int) -> tuple[int, ...]:
    """The `count` of so many `layers` that get more bits first, in ascending order."""
    return (*range((count + 1) // 2), *range(layers - count // 2, layers))


def best_that_fits(
    rungs: Sequence[Recipe], layers: int, fits: Callable[[Recipe], bool]
) -> tuple[Recipe, Recipe] | None:
    """The first rung that `fits`, alone and with as many layers of the rung above as fit too."""
    index = next((n for n, rung in enumerate(rungs) if fits(rung)), None)
    if index is None:
        return None

    def mix(count: int) -> Recipe:
        return rungs[index].with_layers(outermost(count, layers), rungs[index - 1])

    counts = range(1, layers + 1) if index else ()
    return rungs[index], mix(bisect.bisect_left(counts, True, key=lambda n: not fits(mix(n))))


def ladder(source: Source, portable: bool, lean: bool = False) -> list[Recipe]:
    """The recipes to try for a source, best first. `lean` ones decode faster."""
    stand_ins = LEAN if lean else {}
    return [load_recipe(stand_ins.get(name, name)) for name in _rungs(source, portable)]


def _rungs(source: Source, portable: bool) -> tuple[str, ...]:
    stored = {weight.lossless for name, weight in source.weights.items() if is_routed(name)}
    bits = min((each.bits or 16 for each in stored if each.portable), default=16)
    # Coding 4-bit experts in 4 bits again would add an error to save almost nothing.
    low = tuple(name for name in TRELLIS if load_recipe(name).bits_of("expert_down") < bits)
    if portable or not low:
        return HIGH + PORTABLE
    # For trellis experts, affine codes would only be larger.
    return (HIGH if all(each.portable for each in stored) else HIGH[:1]) + low
