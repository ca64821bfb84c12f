"""The most 32-bit registers that a thread's values fill at once, in the order of the optimised IR.

Apple's compiler schedules anew, so this compares tile shapes and predicts no allocation. An M1 or
M2 core runs 1,024 threads of up to 52 registers, 512 of 104 and 384 of 128 (Mesa's
`agx_performance.c`). Later chips allocate registers as they run.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field

# These make no value of their own: an instruction takes their operands as they are.
ALIASES = {
    *("bitcast", "addrspacecast", "inttoptr", "ptrtoint", "zext", "sext", "trunc", "fpext"),
    *("fneg", "freeze", "getelementptr", "extractelement", "extractvalue"),
}
_SIZES = {"i1": 0, "i8": 0.5, "i16": 0.5, "half": 0.5, "i32": 1, "float": 1, "i64": 2, "ptr": 2}
_TYPE = re.compile(rf"(?:<(\d+) x )?\b({'|'.join(_SIZES)})\b")
_NAME = re.compile(r"%\d+")


@dataclass
class _Block:
    """Each instruction is its result, if any, and its operands."""

    instructions: list[tuple[str | None, list[str]]] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)


def peak_registers(function: str) -> float:
    """Of the body of one function. Its arguments, which all threads share, count nothing."""
    blocks, sizes, aliases = _parse(function)

    def values(names: list[str]) -> set[str]:
        own = {name for name in names if name in sizes}
        return own.union(*(values(aliases[name]) for name in names if name in aliases))

    live_in: dict[str, set[str]] = defaultdict(set)
    peak, growing = 0.0, True
    while growing:
        growing = False
        for label, block in reversed(blocks.items()):
            live = set().union(*(live_in[successor] for successor in block.successors))
            for result, operands in reversed(block.instructions):
                live = (live - {result}) | values(operands)
                peak = max(peak, sum(map(sizes.__getitem__, live)))
            growing |= live != live_in[label]
            live_in[label] = live
    return peak


def _parse(function: str) -> tuple[dict[str, _Block], dict[str, float], dict[str, list[str]]]:
    """The blocks by label, the size of each value, and the operands of each alias."""
    blocks = {"entry": (block := _Block())}
    sizes, aliases, incoming = {}, {}, []
    for line in function.splitlines():
        if label := re.match(r"(\d+):", line):
            block = blocks[f"%{label[1]}"] = _Block()
            continue
        if not (instruction := re.match(r"\s+(?:(%\d+) = )?(?:tail )?(\w+)(.*)", line)):
            continue
        result, name, rest = instruction.groups()
        block.successors += re.findall(r"label (%\d+)", rest)
        operands = _NAME.findall(rest)
        if name in ALIASES or (name == "lshr" and rest.endswith(", 16")):  # a register's upper half
            aliases[result] = operands
            continue
        if name == "phi":  # each operand is used where the block that it comes from ends
            incoming += re.findall(r"\[ (%\d+), (%\d+) \]", rest)
            operands = []
        if result and name != "alloca" and "@sim_threadgroup_variable" not in rest:
            sizes[result] = _size(name, rest)
        block.instructions.append((result, operands))
    for value, label in incoming:
        blocks.get(label, blocks["entry"]).instructions.append((None, [value]))
    return blocks, sizes, aliases


def _size(name: str, operands: str) -> float:
    if name in ("icmp", "fcmp"):
        return 0
    types = _TYPE.findall(operands)
    lanes, kind = types[-1 if name == "select" or " to " in operands else 0]
    return int(lanes or 1) * _SIZES[kind]
