"""Prints the operations per weight of the matvecs, beside MLX's, and what prefill wastes."""

from itertools import product

from rich.console import Console
from rich.table import Table

from .experts import of_chunk
from .matvecs import FORMATS, PerWeight, of_experts, of_mlx, of_project

PROJECT_ROWS, EXPERT_ROWS = (1, 4, 6, 8), (1, 2, 4)


def _cell(counts: PerWeight) -> str:
    return f"{counts.loop.operations:.2f} ({counts.whole.operations:.1f})"


table = Table("Format", "MLX, 1 row", title="Operations per weight: loops (whole launch)")
for rows in PROJECT_ROWS:
    table.add_column(f"project, {rows}")
    table.add_column("with norm")
for rows in EXPERT_ROWS:
    table.add_column(f"expert, {rows}")
for name, form in FORMATS.items():
    ours = [of_project(form, rows, normed) for rows in PROJECT_ROWS for normed in (False, True)]
    ours += [of_experts(form, rows) for rows in EXPERT_ROWS]
    table.add_row(name, _cell(of_mlx(form)) if form.bits else "", *map(_cell, ours))
Console(width=200).print(table)

columns = "Experts a token", "Skew", "Tensor units", "Tokens", "Weight bytes", "FLOPs"
table = Table(*columns, title="Routed experts in prefill: issued over needed")
for case in product((6, 8), (0, 1), (False, True), (32, 128, 512, 2048, 8192)):
    top_k, skew, tensor_units, tokens = case
    excess = of_chunk(tokens, top_k, skew, rows=32, tensor_units=tensor_units)
    table.add_row(*map(str, case), *(f"{ratio:.3f}" for ratio in excess))
Console().print(table)
