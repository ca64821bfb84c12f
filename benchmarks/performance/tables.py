"""Tables as rows of text: printed, and written between the markers of a page."""

from pathlib import Path

from benchmarks.cost_model.projection import Speed
from mlx_hyds.tables import render_table

README = Path(__file__).parents[2] / "README.md"
PERFORMANCE = README.with_name("docs") / "performance.md"
Rows = list[list[str]]  # the first is the heading


def publish(name: str, rows: Rows, text_columns: int = 1, page: Path = PERFORMANCE) -> None:
    print(render_table(rows, text_columns=text_columns), end="\n\n", flush=True)
    rule = ["---" if n < text_columns else "---:" for n in range(len(rows[0]))]
    fill(name, "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]]), page)


def fill(name: str, text: str, page: Path = PERFORMANCE) -> None:
    marker = f"<!-- {name} -->\n"
    before, after = page.read_text().split(marker)
    page.write_text(f"{before}{marker}{text}\n{after[after.index('<!-- end -->') :]}")


def largest_terms(speed: Speed) -> str:
    terms = speed.costs.seconds.most_common(3)
    return ", ".join(f"{name} {seconds / speed.costs.total:.0%}" for name, seconds in terms)
