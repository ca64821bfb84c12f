"""Runs one kernel call: lays out its buffers, starts the runtime and reads the results back."""

import ctypes
import math
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from random import Random

import mlx.core as mx
import numpy as np

from . import compiler
from .errors import CompileError, KernelFault
from .intercept import Call, Kernel
from .lines import calling_line
from .translate import Program, generated_source, translate

# These mirror runtime/launch.h.
_STRETCH, _FIRST_VARIABLE, _STACK_STRETCH, _LINE = 1 << 35, 31, 63, 128
_MAP_NORESERVE = 0x4000
_KEPT_BYTES = 1 << 20  # of each stretch, between launches

Shadow = tuple[np.ndarray, ...]  # what the runtime remembers of a buffer's accesses


class _Buffer(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            *("size", "item_bits", "writable", "initialised"),
            *("touched", "last_loader", "history", "read", "written", "loaded"),
        )
    ]


class _Launch(ctypes.Structure):
    _fields_ = [
        ("arena", ctypes.c_void_p),
        ("kernel", ctypes.c_void_p),
        ("grid", ctypes.c_uint32 * 3),
        ("group", ctypes.c_uint32 * 3),
        ("checked", ctypes.c_uint32),
        ("reversed", ctypes.c_uint32),
        ("sampled", ctypes.c_void_p),
        ("sampled_count", ctypes.c_uint32),
        ("groups_started", ctypes.c_uint32),
        ("matrix_flops", ctypes.c_uint64),
        ("buffers", _Buffer * _STACK_STRETCH),
        ("fault_buffer", ctypes.c_int),
        ("fault_line", ctypes.c_int),
        ("fault_caller", ctypes.c_void_p),
        ("fault", ctypes.c_char * 400),
    ]


@dataclass
class Launch:
    """What one call did. Bytes are by buffer name, and only a checked simulation counts them."""

    name: str
    threadgroups: int
    threads_per_group: int
    bytes_read: dict[str, int] = field(default_factory=dict)  # every load issued
    bytes_touched: dict[str, int] = field(default_factory=dict)  # each input byte once
    # Each 128-byte line of an input once for every threadgroup that loads from it.
    bytes_loaded: dict[str, int] = field(default_factory=dict)
    bytes_written: dict[str, int] = field(default_factory=dict)
    matrix_flops: int = 0  # of matrix products, padding included


_evaluate = mx.eval  # the graph counter replaces it
_lock = threading.Lock()  # there is one arena and one scheduler
_programs: dict[tuple, tuple[Program, ctypes.CDLL]] = {}


def execute(
    kernel: Kernel, call: Call, launch: Launch, checked: bool, reverse: bool
) -> list[mx.array]:
    """Return the call's outputs, and add its counts to `launch`."""
    with _finished(kernel, call, launch, checked, reverse, None) as outputs:
        return [
            mx.array(data).view(dtype).reshape(shape)
            for data, shape, dtype in zip(
                outputs, call.output_shapes, call.output_dtypes, strict=True
            )
        ]


def survey(kernel: Kernel, call: Call, most: int, checked: bool = True) -> Launch:
    """The counts of a call too large to run whole, scaled up from `most` spread-out threadgroups.

    Threadgroups may share bytes, so `bytes_touched` cannot be scaled, and is left empty.
    """
    launch = Launch(kernel.name, call.threadgroups, math.prod(call.group))
    random, parts = Random(0), min(most, call.threadgroups)
    bounds = (call.threadgroups * part // parts for part in range(parts + 1))
    sampled = [random.randrange(*part) for part in pairwise(bounds)]
    with _finished(kernel, call, launch, checked, False, np.array(sampled, np.uint32)):
        return launch


@contextmanager
def _finished(
    kernel: Kernel,
    call: Call,
    launch: Launch,
    checked: bool,
    reverse: bool,
    sampled: np.ndarray | None,
) -> Iterator[list[np.ndarray]]:
    """Runs the call, and lends out the bytes of its outputs."""
    if math.prod(call.threadgroup) > 1024:
        raise KernelFault(
            f"{kernel.name}: a threadgroup of {call.threadgroup} is over 1024 threads"
        )
    inputs = _input_arrays(kernel, call)
    with _lock:
        program, library = _program(kernel, call, checked)
        state = _Launch(
            arena=_arena()[1].ctypes.data,
            kernel=ctypes.cast(library.sim_kernel, ctypes.c_void_p),
            grid=tuple(call.grid),
            group=call.group,
            checked=checked,
            reversed=reverse,
            fault_buffer=-1,
        )
        if sampled is not None:
            state.sampled, state.sampled_count = sampled.ctypes.data, len(sampled)
        first_output = len(program.buffers) - len(kernel.output_names)
        outputs = list(zip(call.output_shapes, call.output_dtypes, strict=True))
        shadows = [
            _bind_input(state, slot, inputs[name])
            for slot, name in enumerate(program.buffers[:first_output])
        ] + [
            _bind_output(state, slot, math.prod(shape), dtype, call.init_value)
            for slot, (shape, dtype) in enumerate(outputs, first_output)
        ]
        try:
            _runtime().sim_run(ctypes.byref(state))
            if state.fault:
                raise KernelFault(f"{kernel.name}: {_describe_fault(state, program)}")
            _count(launch, state, program)
            if checked and sampled is None:
                _read_shadows(launch, state, program, shadows)
            slots = range(first_output, len(program.buffers))
            yield [_data(slot, state.buffers[slot].size) for slot in slots]
        finally:
            _release_large_buffers(state)


def _program(kernel: Kernel, call: Call, checked: bool) -> tuple[Program, ctypes.CDLL]:
    # All that MLX's generated source depends on: small inputs are `constant`, 0-d ones references.
    inputs = [(x.dtype, x.size < 8, x.ndim == 0) for x in call.inputs]
    key = kernel, checked, repr((inputs, call.output_dtypes, call.template))
    if key not in _programs:
        try:
            program = translate(generated_source(kernel, call))
            _programs[key] = program, ctypes.CDLL(compiler.kernel_library(program.cpp, checked))
        except CompileError as error:
            raise CompileError(f"{kernel.name}: {error}") from None
    return _programs[key]


def _input_arrays(kernel: Kernel, call: Call) -> dict[str, mx.array | np.ndarray]:
    """Every buffer that the kernel may have been given, by name."""
    _evaluate(call.inputs)
    buffers = {}
    for name, x in zip(kernel.input_names, call.inputs, strict=True):
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        buffers[name] = x
        buffers[f"{name}_shape"] = np.array(x.shape, np.int32)
        buffers[f"{name}_strides"] = np.array(strides, np.int64)
        buffers[f"{name}_ndim"] = np.array(x.ndim, np.int32)
    return buffers


def _as_bytes(x: mx.array | np.ndarray) -> np.ndarray:
    """Contiguous. NumPy has no bfloat16, so that crosses as unsigned integers."""
    if isinstance(x, mx.array) and x.dtype == mx.bfloat16:
        x = x.view(mx.uint16)
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _bind_input(state: _Launch, slot: int, x: mx.array | np.ndarray) -> Shadow:
    if x.nbytes > _KEPT_BYTES and not any(memoryview(x).strides) and not x[(0,) * x.ndim]:
        _release(slot, x.nbytes)  # one zero, broadcast: real-size blank weights take no memory
    else:
        _data(slot, x.nbytes)[:] = _as_bytes(x)
    touched = np.zeros(x.nbytes * state.checked, np.uint8)
    loaders = np.zeros(-(-touched.size // _LINE), np.uint32)
    state.buffers[slot] = _Buffer(
        size=x.nbytes, touched=touched.ctypes.data, last_loader=loaders.ctypes.data
    )
    return touched, loaders


def _bind_output(
    state: _Launch, slot: int, count: int, dtype: mx.Dtype, fill: float | None
) -> Shadow:
    if not state.sampled:  # nobody reads a survey's outputs
        item = 0xFF if fill is None else _as_bytes(mx.array(float(fill)).astype(dtype))
        _data(slot, count * dtype.size).reshape(count, dtype.size)[:] = item
    history = np.zeros((count * state.checked, 2), np.uint64)  # last write, last read
    state.buffers[slot] = _Buffer(
        size=count * dtype.size,
        item_bits=dtype.size.bit_length() - 1,
        writable=True,
        initialised=fill is not None,
        history=history.ctypes.data,
    )
    return (history,)


def _count(launch: Launch, state: _Launch, program: Program) -> None:
    def scaled(count: int) -> int:
        return count and count * launch.threadgroups // state.groups_started

    launch.matrix_flops = scaled(state.matrix_flops)
    for name, buffer in zip(program.buffers, state.buffers, strict=False):
        if state.checked:
            launch.bytes_read[name] = scaled(buffer.read)
            if buffer.writable:
                launch.bytes_written[name] = scaled(buffer.written)
            else:
                launch.bytes_loaded[name] = scaled(buffer.loaded)


def _read_shadows(launch: Launch, state: _Launch, program: Program, shadows: list[Shadow]) -> None:
    """Counts the input bytes that were touched, and finds outputs that were never written."""
    for name, buffer, (shadow, *_) in zip(program.buffers, state.buffers, shadows, strict=False):
        if not buffer.writable:
            launch.bytes_touched[name] = int(np.count_nonzero(shadow))
        elif not buffer.initialised and (unwritten := np.flatnonzero(shadow[:, 0] == 0)).size:
            raise KernelFault(
                f"{launch.name}: {name}: {unwritten.size} of {len(shadow)} elements are never "
                f"written, first {unwritten[0]}"
            )


def _describe_fault(state: _Launch, program: Program) -> str:
    message = state.fault.decode()
    if (slot := state.fault_buffer) >= _FIRST_VARIABLE:
        message = f"{program.threadgroup_variables[slot - _FIRST_VARIABLE]}: {message}"
    elif slot >= 0:
        message = f"{program.buffers[slot]}: {message}"
    line = state.fault_line
    if not line and state.checked and state.fault_caller:
        line = calling_line(program.cpp, state.fault_caller - state.kernel)
    return "\n    ".join([message, *map(str.strip, program.metal.splitlines()[line - 1 : line])])


def _release_large_buffers(state: _Launch) -> None:
    for slot in range(_FIRST_VARIABLE):
        if (size := state.buffers[slot].size) > _KEPT_BYTES:
            _release(slot, size)


def _release(slot: int, size: int) -> None:
    """The pages read as zeros afterwards."""
    _arena()[0].madvise(mmap.MADV_DONTNEED, slot * _STRETCH + _STRETCH // 2, size)


def _data(slot: int, size: int) -> np.ndarray:
    return _arena()[1][slot * _STRETCH + _STRETCH // 2 :][:size]


@cache
def _arena() -> tuple[mmap.mmap, np.ndarray]:
    """Address space only: a page takes memory when it is first touched."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    pages = mmap.mmap(-1, (_STACK_STRETCH + 1) * _STRETCH, flags=flags)
    return pages, np.frombuffer(pages, np.uint8)


@cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(compiler.runtime_library())
