"""The report on the terminal: what was compared, and the findings."""

import textwrap
from collections.abc import Iterator

from hrope.core.console import printable
from hrope.evaluation.engine import Results
from hrope.evaluation.tables import Table
from hrope.report import search
from hrope.report.findings import Block, all_blocks, findings_table
from hrope.report.opening import opening
from hrope.report.sections import not_applicable

WIDTH = 100
_LINES = 46


def wrapped(text: str, first: str = "", later: str = "") -> str:
    return textwrap.fill(printable(text), WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def print_report(results: Results) -> None:
    """All findings if there is room for them, else the main ones. Of two models, only as many as there is room for."""
    every, main = all_blocks(results, None), all_blocks(results, True)
    fewer = [main[:count] for count in range(len(main), 0, -1)]
    for shown in (every, *(fewer if len(results.study.groups) <= 2 else fewer[:1])):
        if len(lines := "\n".join(_report(results, shown)).split("\n")) <= _LINES:
            break
    print(*lines, sep="\n")
    if len(shown) < len(every):
        print("The report answers further questions.")


def _report(results: Results, shown: list[Block]) -> Iterator[str]:
    lead, models, details = opening(results)
    yield from (wrapped(lead), *(wrapped(f"{label} {text}", "  ", "    ") for label, text in models.items()))
    yield from (*map(wrapped, details), "")
    if results.study.searches:
        yield from (*_lines(search.table(results)), "")
    own = (table for analysis, findings in results.findings for table in analysis.tables(findings))
    for table in [findings_table(results, shown)] if shown else own:
        yield from table_lines(table)
    for named, why in (row for row in not_applicable(results).rows if isinstance(row, list)):
        yield wrapped(f"Not applicable to {named}. {why}", "", "    ")


def table_lines(table: Table) -> Iterator[str]:
    """A table for the terminal, with its notes below it."""
    yield from (*_lines(table), *(wrapped(note, "", "    ") for note in table.notes))


def _lines(table: Table) -> Iterator[str]:
    """Aligned columns. A first cell that is too long for its column gets a line of its own."""
    header = [{"documents": "docs"}.get(name, name) for name in table.header]
    rows = [row if isinstance(row, str) else list(map(printable, row)) for row in (header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if isinstance(row, list)), strict=True)]
    widths[0] = max(0, min(widths[0], WIDTH - sum(widths[1:]) - 2 * len(widths)))
    for row in rows if table.rows else ():
        if isinstance(row, str):
            yield wrapped(row)
            continue
        if len(row[0]) > widths[0]:
            yield wrapped(row[0], "  ", "  ")
            row[0] = ""
        yield "".join(f"  {cell:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
