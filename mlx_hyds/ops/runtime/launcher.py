"""What an op must provide to run on Metal."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, ClassVar

from mlx_hyds.ops.runtime.kernel import Kernel
from mlx_hyds.ops.runtime.samples import Draw, Sample


class Launcher:
    """Runs an op for one family of calls. It is made once, and plans all that it can then.

    `key` takes the op's arguments and returns those of `__init__`, or None to leave the call to
    the definition. It runs at every call, so it does little. `__init__` keeps each `Kernel` as an
    attribute, and `__call__` takes the op's arguments and launches them.
    """

    key: ClassVar[Callable[..., tuple[Hashable, ...] | None]]
    __call__: Callable[..., Any]

    def samples(self, draw: Draw) -> Iterator[Sample]:
        """Hard calls for the self-check. Sizes may be smaller if the kernels stay the same."""
        raise NotImplementedError

    @property
    def kernels(self) -> list[Kernel]:
        return [value for value in vars(self).values() if isinstance(value, Kernel)]

    @cached_property
    def digest(self) -> str:
        """Names the compiled code. Launchers that share it share their verdict."""
        digests = "".join(kernel.digest for kernel in self.kernels)
        return hashlib.sha256(digests.encode()).hexdigest()[:24]
