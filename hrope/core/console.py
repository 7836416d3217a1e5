"""Users' text and tables on the terminal."""

import sys
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """A user's text, with escapes in place of the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" or (c.isspace() and c > "\x9f") else repr(c)[1:-1] for c in text)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], width: int = 1000) -> None:
    """Print a table of at most `width` columns. Cells are plain text, never rich's markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=min(width, Console().width) if sys.stdout.isatty() else width).print(table)
