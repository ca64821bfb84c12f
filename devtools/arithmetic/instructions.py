"""What each LLVM instruction costs a lane of an Apple GPU.

Arithmetic, logic, comparisons, selects and conversions cost 1, and so does a fused multiply-add.
A bfloat16 widens by a shift, so that costs 1; a half is an operand as it is, and costs 0. Casts
between integers, branches, and the last addition of an address cost 0. Costs above 1 are from
Mesa's `agx_performance.c`.
"""

import re
from collections import Counter

FREE = {
    *("alloca", "phi", "br", "switch", "ret", "unreachable", "freeze", "getelementptr"),
    *("bitcast", "addrspacecast", "inttoptr", "ptrtoint", "zext", "sext", "trunc", "fpext", "fneg"),
    *("extractelement", "insertelement", "shufflevector", "extractvalue", "insertvalue"),
}
# Patterns of instructions and called functions, each with its kind and its cost.
COSTS = [
    (r"_Z\w+", "alu", 0),  # a function of the kernel's own, whose blocks are counted
    (r"llvm\.(lifetime|assume|experimental|fabs|mem).*|sim_(lane|threadgroup_variable)", "alu", 0),
    (r"f?(add|sub|mul)|and|or|xor|[if]cmp|select|fptrunc", "alu", 1),
    (
        r"llvm\.(fma|fmuladd|[su]m(in|ax)|m(in|ax)num|abs|copysign|is\.fpclass|u(add|sub)).*",
        "alu",
        1,
    ),
    (r"shl|[la]shr|llvm\.(fsh|ct|bswap|bitreverse).*", "shift", 1),
    (r"[su]itofp|fpto[su]i|llvm\.(floor|ceil|rint|round|trunc).*", "conversion", 1),
    (r"[fsu](div|rem)|(llvm\.)?(exp|log|sqrt|sin|cos|pow|tanh|ldexp|fmod).*", "special", 4),
    ("sim_shuffle", "simd", 2),
    ("sim_reduce", "simd", 24),
    ("sim_multiply_accumulate", "matrix", 16),  # 8 x 8 x 8 multiply-adds, over 32 lanes
    # 16 x 32 x 16 multiply-adds over 32 lanes, at four times their rate, and at eight for int8.
    ("sim_tensor_multiply", "matrix", 64),
    ("sim_tensor_multiply_int8", "matrix", 32),
    ("sim_tensor_(put|get)", "alu", 0),  # its operands lie in registers
    (r"sim_\w+_barrier", "barrier", 1),
    ("store|sim_atomic_update", "store", 1),
]
OPERATIONS = ("alu", "shift", "conversion", "special", "simd", "matrix")
_BYTES = {"half": 2, "float": 4, "double": 8, "ptr": 8}


class Counts(Counter):
    """Sums over all threads: the costs of each kind in `COSTS`, and `loaded_bytes`."""

    @property
    def operations(self) -> float:
        """Issue slots, without loads, stores and barriers."""
        return sum(self[kind] for kind in OPERATIONS)

    @property
    def slots(self) -> float:
        """Issue slots, with one for each store, each barrier and every 4 bytes loaded."""
        return self.operations + self["store"] + self["barrier"] + self["loaded_bytes"] / 4

    @property
    def products(self) -> float:
        """The share of the `slots` that matrix products take."""
        return self["matrix"] / self.slots


def cost_of(instruction: str) -> Counts:
    """The cost of one line of IR to one thread."""
    name, _, operands = re.sub(r"^\s*(%\S+ = )?(tail )?", "", instruction).partition(" ")
    if name in FREE:
        return Counts()
    if name == "call":
        name = re.search(r"@([\w.]+)", operands)[1]
    vector = re.match(r"[^<%@]*<(\d+) x ", operands)
    lanes = int(vector[1]) if vector and not name.startswith("sim_") else 1
    if name == "load":
        kind = re.search(r"\b(half|float|double|ptr|i\d+)\b", operands)[1]
        return Counts(loaded_bytes=lanes * (_BYTES.get(kind) or int(kind[1:]) // 8))
    for pattern, kind, cost in COSTS:
        if re.fullmatch(pattern, name):
            return Counts({kind: cost * lanes})
    raise ValueError(f"no cost is known for: {instruction.strip()}")
