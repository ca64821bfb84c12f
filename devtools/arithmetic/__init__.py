"""Counts the operations that kernels execute. `python -m devtools.arithmetic` prints the matvecs'.

A kernel is compiled through the simulator's shim to LLVM IR, at -O2 and unrolled as its source
asks. It then runs in the simulator with a counter in each basic block. Apple's compiler is also
LLVM, but may fold more, so the counts compare kernels and do not time them.
"""

from .counting import counting
from .instructions import Counts

__all__ = ["Counts", "counting"]
