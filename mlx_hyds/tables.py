"""Tables for the terminal."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def render_table(rows: Sequence[Sequence[str]], *, text_columns: int = 1) -> str:
    """Aligns `rows`, of which the first is the heading, with no cell wrapped or read as markup.

    The first `text_columns` are flush left, and the rest, which hold numbers, flush right.
    """
    heading, *body = rows
    columns = (
        Column(Text(title), justify="left" if index < text_columns else "right")
        for index, title in enumerate(heading)
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in body:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
