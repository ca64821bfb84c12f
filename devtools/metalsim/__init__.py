"""Type-checks and executes Metal kernels without a Mac. See docs/simulator.md."""

from .errors import CompileError, KernelFault
from .simulation import Launch, Record, simulate

__all__ = ["CompileError", "KernelFault", "Launch", "Record", "simulate"]
