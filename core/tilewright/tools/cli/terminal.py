"""Tables and JSON. Names come from users' files, so they are shown as text and never as markup."""

import itertools
import json
from collections.abc import Iterable, Sequence

from tilewright.errors import printable


def print_json(data: object) -> None:
    """Print data as JSON. An infinity becomes null, and a value of a type that JSON lacks becomes text."""
    print(json.dumps(json.loads(json.dumps(data, default=str), parse_constant=lambda _: None), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console = Console()
    columns = [Column(heading, overflow="fold") for heading in headings]
    table = Table(*columns, box=None, pad_edge=False, show_header=any(headings))
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    if not console.is_terminal:  # One line a row, for other programs to read.
        console.width = 1000
    console.print(table)


def print_wide_table(headings: Sequence[str], rows: Iterable[Sequence[object]], figures: Sequence[str]) -> None:
    """Print a table that may be wider than the terminal, with the columns that do not fit under each row.

    The columns that are named in `figures` are aligned to the right.
    """
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    console = Console()
    lines = [headings, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ends = itertools.accumulate(width + 2 for width in widths)
    fitting = sum(end <= console.width + 2 or not console.is_terminal for end in ends)
    for line in lines:
        cells = zip(line[:fitting], widths, headings, strict=False)
        text = "  ".join(cell.rjust(width) if name in figures else cell.ljust(width) for cell, width, name in cells)
        console.print(Text(text.rstrip(), "bold" if line is headings else ""), soft_wrap=True)
        if rest := "  ".join(filter(None, line[fitting:])):
            console.print(Padding(Text(rest, "dim", overflow="fold"), (0, 0, 0, widths[0] + 2), expand=False))
