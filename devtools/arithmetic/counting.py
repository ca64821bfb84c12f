"""Runs kernels in the simulator with a counter in each basic block of their optimised IR."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx

from devtools.metalsim import compiler, launch
from devtools.metalsim.intercept import Call, Kernel, intercept
from devtools.metalsim.translate import Program, generated_source, translate

from .instructions import Counts, cost_of
from .registers import peak_registers

UNROLL = '_Pragma("clang loop unroll(full)")'
_SCALAR_CODE = [
    *["-O2", "-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops"],
    *["-mllvm", "-disable-vector-combine", "-ftrivial-auto-var-init=uninitialized"],
    *["-mllvm", "-inline-threshold=1000000", "-mllvm", "-pragma-unroll-threshold=1000000"],
]
_BODY = re.compile(r"^define [^\n]*\{\n(.*?)^\}", re.M | re.S)
_LABEL = re.compile(r"^(?=[\w.\"-]+:)", re.M)


@contextmanager
def counting() -> Iterator[list[tuple[str, Counts]]]:
    """Runs custom kernels on the CPU, and collects each launch's name and counts."""
    launches = []

    def run(kernel: Kernel, call: Call) -> list[mx.array]:
        record = launch.Launch(kernel.name, call.threadgroups, call.group[0])
        with _counted(kernel, call) as counts:
            outputs = launch.execute(kernel, call, record, checked=False, reverse=False)
        launches.append((kernel.name, counts))
        return outputs

    with intercept(run):
        yield launches


def count_sampled(kernel: Kernel, call: Call, most: int) -> Counts:
    """The counts of a call too large to run whole, scaled up from `most` of its threadgroups."""
    with _counted(kernel, call) as counts:
        launch.survey(kernel, call, most, checked=False)
    scale = call.threadgroups / min(most, call.threadgroups)
    return Counts({kind: count * scale for kind, count in counts.items()})


def registers_of(kernel: Kernel, call: Call) -> float:
    """The most registers that a thread of this call fills at once."""
    *_, ir = _compile(generated_source(kernel, call))
    return max(map(peak_registers, _BODY.findall(ir)))


@contextmanager
def _counted(kernel: Kernel, call: Call) -> Iterator[Counts]:
    """Makes the simulator run this call with counters. The counts are there once the block ends."""
    program, library, blocks, _ = _compile(generated_source(kernel, call))
    visits = (ctypes.c_uint64 * len(blocks)).in_dll(library, "visits")
    ctypes.memset(visits, 0, ctypes.sizeof(visits))
    total = Counts()
    with patch.object(launch, "_program", lambda *_: (program, library)):
        yield total
    for block, times in zip(blocks, visits, strict=True):
        total.update({kind: cost * times for kind, cost in block.items()})


@cache
def _compile(metal: str) -> tuple[Program, ctypes.CDLL, list[Counts], str]:
    """A kernel with counters, the cost of each of its blocks, and its IR without the counters."""
    program = translate(metal.replace(UNROLL, "KEPT_PRAGMA"))  # the simulator would drop them
    cpp = program.cpp.replace("KEPT_PRAGMA", UNROLL)

    def optimise(path: Path) -> None:
        flags = [*compiler._TARGET, *compiler._METAL, *_SCALAR_CODE, "-include", "prelude.h"]
        compiler._zig("clang", *flags, "-S", "-emit-llvm", "-o", path, "-xclcpp", "-", source=cpp)

    def link(path: Path) -> None:
        flags = [*compiler._TARGET, "-O0", "-xir", "-"]
        compiler._link(path, flags, compiler.runtime_library(), source=counted)

    name = compiler._digest(f"{cpp}{Path(__file__).read_text()}".encode())
    counted, blocks = _add_counters(ir := compiler._cached(f"{name}.ll", optimise).read_text())
    return program, ctypes.CDLL(compiler._cached(f"{name}-counted.so", link)), blocks, ir


def _add_counters(ir: str) -> tuple[str, list[Counts]]:
    blocks: list[Counts] = []

    def count(block: str) -> str:
        lines = block.splitlines(keepends=True)
        code = [n for n, line in enumerate(lines) if re.match(r"  [%a-z]", line)]
        if not code:
            return block
        cost, n = Counts(), len(blocks)
        for line in code:
            cost.update(cost_of(lines[line]))
        blocks.append(cost)
        counter = f"ptr getelementptr (i64, ptr @visits, i64 {n})"
        increment = f"  %old{n} = load i64, {counter}\n  %new{n} = add i64 %old{n}, 1\n"
        lines.insert(code[-1], f"{increment}  store i64 %new{n}, {counter}\n")
        return "".join(lines)

    def function(match: re.Match) -> str:
        return match[0].replace(match[1], "".join(map(count, _LABEL.split(match[1]))))

    counted = _BODY.sub(function, ir)
    return f"{counted}\n@visits = global [{len(blocks)} x i64] zeroinitializer\n", blocks
