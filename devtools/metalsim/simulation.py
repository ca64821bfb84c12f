"""The simulator's one entry point, and the record that it keeps."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn
from unittest import SkipTest
from unittest.mock import patch

import mlx.core as mx

from .intercept import HAS_GPU, Call, Kernel, intercept
from .launch import Launch, execute
from .probe import runs_kernels
from .staging import staged


@dataclass
class Record:
    """The launches of one simulation: counted by kernel name, and one by one in `log`."""

    launches: Counter[str] = field(default_factory=Counter)
    log: list[Launch] = field(default_factory=list)

    def table(self) -> str:
        width = max(map(len, ["kernel", *self.launches]))
        row = f"{{:<{width}}} {{:>9}} {{:>13}} {{:>15}} {{:>15}}".format
        lines = [row("kernel", "launches", "threadgroups", "bytes read", "bytes written")]
        for name in [*sorted(self.launches), None]:
            log = [launch for launch in self.log if name in (launch.name, None)]
            totals = (
                len(log),
                sum(launch.threadgroups for launch in log),
                sum(sum(launch.bytes_read.values()) for launch in log),
                sum(sum(launch.bytes_written.values()) for launch in log),
            )
            lines.append(row(name or "total", *(f"{total:,}" for total in totals)))
        return "\n".join(lines)


_records: list[Record] = []


def _opaque(outputs: list[mx.array], inputs: Sequence[mx.array]) -> list[mx.array]:
    """Outputs that refuse a derivative as a kernel's do. Bare values would make it zero."""

    def refusal(transform: str) -> Callable:
        def refuse(*_: object) -> NoReturn:
            raise ValueError(f"[Primitive::{transform}] Not implemented for CustomKernel.")

        return refuse

    kernel = mx.custom_function(lambda *_: outputs)
    kernel.vjp(refusal("vjp"))
    kernel.jvp(refusal("jvp"))
    mx.eval(results := kernel(*inputs))  # which lets go of the inputs, unless they are traced
    return results


@contextmanager
def simulate(checked: bool = True, reverse: bool = False, traced: bool = False) -> Iterator[Record]:
    """Run custom Metal kernels on the CPU; on a Mac, leave them on the GPU and only count.

    `checked=False` skips the checks of memory accesses, and is several times faster. `reverse`
    runs threadgroups and threads last to first. `mx.compile` is off, unless `traced`: then what is
    compiled inside the block runs as a real trace. When nested, the innermost options hold and
    every record sees the launch.
    """
    if HAS_GPU and not runs_kernels():
        raise SkipTest("this Mac's GPU cannot multiply simdgroup matrices of bfloat")

    def run(kernel: Kernel, call: Call) -> list[mx.array]:
        launch = Launch(kernel.name, call.threadgroups, math.prod(call.group))
        if HAS_GPU:
            outputs = kernel.real(**vars(call))
        else:
            outputs = _opaque(execute(kernel, call, launch, checked, reverse), call.inputs)
        for record in _records:
            record.launches[kernel.name] += 1
            record.log.append(launch)
        return outputs

    _records.append(Record())
    with ExitStack() as stack:
        stack.callback(_records.pop)
        if len(_records) == 1 and "MLX_DISABLE_COMPILE" not in os.environ:
            stack.callback(mx.enable_compile)
        if not traced:  # a compiled function would hand kernels tracers, which have no values
            mx.disable_compile()
        elif not HAS_GPU:
            stack.enter_context(patch.object(mx, "compile", partial(staged, run=run)))
        stack.enter_context(intercept(run))
        yield _records[-1]
