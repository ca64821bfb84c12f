"""What an op must provide to run on Metal: a launcher, and the variants that it comes in."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from mlx_hyds.ops.runtime.examples import Draw, Example
from mlx_hyds.ops.runtime.kernel import Kernel


class Variant:
    """One way to launch an op, such as a tile shape: keyword arguments for its launcher.

    An `optional` one needs what some Macs lack, such as tensor units, so failing the self-check
    is no fault in it. One with the option `int8` rounds its inputs, so it runs only as a winner.
    """

    def __init__(self, *, optional: bool = False, **options: Hashable) -> None:
        self.optional, self.options = optional, options
        self.int8 = bool(options.get("int8"))
        self.name = " ".join(f"{name}={value}" for name, value in options.items()) or "kernel"

    def __repr__(self) -> str:
        return self.name


PLAIN = Variant()  # the op's definition, as a candidate beside its kernels
PLAIN.name = "plain MLX"


class Trial(NamedTuple):
    """The variants that can serve a call, best guess first.

    The first that passes the self-check runs, unless the tuner has found a faster one on this
    Mac. Calls of an op whose trials have one `name` share that winner, so the name holds what speed
    depends on: decode or prefill, formats and widths. One row and a verify must get the same bits,
    so they share a name unless all the variants round alike.
    """

    name: str
    variants: Sequence[Variant]


UNTUNED = Trial("", [Variant()])


class Launcher:
    """Runs an op for one family of calls. It is made once, and plans all that it can then.

    `key` takes the op's arguments and returns those of `trial` and `__init__`, or None to leave the
    call to the definition. It runs at every call, so it does little. `__init__` also gets the
    options of one variant, and keeps each `Kernel` as an attribute. `__call__` takes the op's
    arguments and launches them.
    """

    key: ClassVar[Callable[..., tuple[Hashable, ...] | None]]
    trial: ClassVar[Callable[..., Trial]] = staticmethod(lambda *key: UNTUNED)
    __call__: Callable[..., Any]
    variant: Variant = UNTUNED.variants[0]  # the one that it was made for

    def examples(self, draw: Draw) -> Iterator[Example]:
        """Arguments for the self-check, with edge cases. They must reach the same kernels."""
        raise NotImplementedError

    @property
    def kernels(self) -> list[Kernel]:
        return [value for value in vars(self).values() if isinstance(value, Kernel)]

    @cached_property
    def digest(self) -> str:
        """A hash of its kernels' sources. Launchers that share it share their verdict."""
        digests = "".join(kernel.digest for kernel in self.kernels)
        return hashlib.sha256(digests.encode()).hexdigest()[:24]
