"""What a verify costs in each of our kernels, at real size, and what each further row adds.

python -m devtools.arithmetic.rows FOLDER [ROWS...]

FOLDER is a converted checkpoint, whose tensors may be holes. The context is 8,192 tokens. Each row
chooses its experts at random, so rows share few: consecutive tokens of a text share more.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from devtools.graphcount import as_on_a_gpu, traffic
from devtools.graphcount.ours import Ours
from devtools.graphcount.sizes import measure_sizes

from .counting import count_sampled, registers_of
from .instructions import Counts

CONTEXT = 8192
_count = partial(count_sampled, most=128)


def of_verify(ours: Ours, rows: int) -> tuple[dict[str, Counts], dict[str, float]]:
    """By kernel: the counts of all its launches, and its most registers. Use `as_on_a_gpu()`."""
    measure_sizes(tape := ours.at(CONTEXT).tape(1, rows, logits=True))
    counts: dict[str, Counts] = defaultdict(Counts)
    registers: dict[str, float] = defaultdict(float)
    for node in tape:
        if node.custom:
            counts[node.name].update(traffic.simulated(node, _count))
            registers[node.name] = max(registers[node.name], traffic.simulated(node, registers_of))
    return counts, registers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", type=int, nargs="*", default=[2, 4, 8])
    options = parser.parse_args()
    with as_on_a_gpu():
        ours = Ours(options.folder)
        passes = {rows: of_verify(ours, rows) for rows in (1, *options.rows)}
    headings = ["1 row", *(f"each further row of {rows}" for rows in options.rows)]
    table = Table("Kernel", *headings, title="10^9 operations; GB that lanes load; registers")
    alone = passes[1][0]
    for name in dict.fromkeys(name for counts, _ in passes.values() for name in counts):
        cells = []
        for rows, (counts, registers) in passes.items():
            own, first = counts[name], alone[name] if rows > 1 else Counts()
            added = own.operations - first.operations, own["loaded_bytes"] - first["loaded_bytes"]
            operations, loaded = (count / max(rows - 1, 1) / 1e9 for count in added)
            cells.append(f"{operations:.2f}; {loaded:.2f}; {registers[name]:.0f}")
        table.add_row(name, *cells)
    Console(width=200).print(table)


if __name__ == "__main__":
    main()
