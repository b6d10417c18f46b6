"""Writes measured rows as Markdown, and into the manual, under the comment that names their table."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
Rows = dict[str, dict[str, Any]]

# The README's lines: a table, one of its columns, and what to call that.
_HEADLINES = [
    ("models", "Block, x eager", "Whole jobs in a block, over eager"),
    ("programs", "Block, x eager", "Programs that are hard to fuse, over eager"),
    ("blocks", "Block, x eager", "Memory-bound blocks, over eager"),
    ("blocks", "Block, x Inductor", "The same blocks, over plain `torch.compile`"),
    ("hard-blocks", "Block, x Inductor", "Blocks that are hard for our kernels, over plain `torch.compile`"),
    ("compiled", "npufuse backend, x eager", 'Models under `backend="npufuse"`, over eager'),
]


def markdown(heading: str, rows: Rows) -> str:
    return "\n".join(_lines(heading, rows))


def _lines(heading: str, rows: Rows) -> Iterator[str]:
    """Ratios are floats, and get a geometric mean."""
    columns = list(next(iter(rows.values())))
    ratios = [column for column in columns if all(isinstance(row[column], float) for row in rows.values())]
    means = {column: statistics.geometric_mean(row[column] for row in rows.values()) for column in ratios}
    yield f"| {' | '.join([heading, *columns])} |\n|---|{'--:|' * len(columns)}"
    for name, row in (rows | ({"**Geometric mean**": means} if means and len(rows) > 2 else {})).items():
        cells = [f"{row[column]:.2f}" if column in ratios else row.get(column, "") for column in columns]
        yield f"| {' | '.join([name, *cells])} |"


def publish(name: str, table: str) -> None:
    """The README's summary is read back from the page, so the two cannot disagree."""
    page = _replace(ROOT / "docs/performance.md", name, table)
    summary: Rows = {}
    for source, column, label in _HEADLINES:
        lines = re.findall(rf"<!-- {source} -->\n((?:\|.*\n)*)", page)[0].splitlines()
        cells = [line.strip("| ").split(" | ") for line in lines if "Geometric mean" not in line]
        if cells and column in cells[0]:
            ratios = [float(row[cells[0].index(column)]) for row in cells[2:]]
            figures = {"Geometric mean": statistics.geometric_mean(ratios), "Worst": min(ratios), "Best": max(ratios)}
            summary[label] = {"Cases": str(len(ratios))} | {key: f"{each:.2f}x" for key, each in figures.items()}
    if summary:
        _replace(ROOT / "README.md", "summary", markdown("Speed", summary))


def _replace(path: Path, name: str, table: str) -> str:
    path.write_text(text := re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", lambda at: f"{at[1]}{table}\n", path.read_text()))
    return text
