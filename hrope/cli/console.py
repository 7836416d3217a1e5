"""What every command shares: its messages, and how it ends."""

import io
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path

from data_modules.base import HropeError


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, so that a progress bar can keep the message above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_messages() -> logging.Logger:
    log = logging.getLogger("hrope")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    return log


def command(body: Callable[[list[str]], int]) -> Callable[[], None]:
    """Make an entry point. A fault that the user can mend ends in one message, not a traceback."""

    @wraps(body)
    def main() -> None:
        log = show_messages()
        if isinstance(sys.stdout, io.TextIOWrapper):  # corpus text may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        sys.path.append(str(Path.cwd()))  # for a user's own modules; last, so that they shadow nothing
        try:
            sys.exit(body(sys.argv[1:]))
        except HropeError as error:
            log.error("%s", error)
            sys.exit(1)
        except KeyboardInterrupt:
            log.info("Interrupted. The same command continues from what was saved.")
            sys.exit(130)

    return main


def printable(text: str) -> str:
    """A user's text without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" or (c.isspace() and c > "\x9f") else repr(c)[1:-1] for c in text)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(printable(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
