"""Tables of text, in which every caveat of a result becomes a note."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

TableLine = Any  # one line of the results, as pandas' `itertuples` gives it: see `ResultRow.record`
Cell = str | tuple[TableLine | None, bool]  # a text; or a result, and whether it shows a plus


@dataclass(frozen=True)
class Table:
    """A table of text cells, for the terminal, the HTML page and LaTeX alike."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    in_appendix: bool = False


def tabulate(name: str, title: str, header: list[str], lines: Sequence[Sequence[Cell]], *notes: str) -> Table:
    """Each remark on a result stands once below the table, with a number unless it holds for all of them."""
    remarks = [_remarks(cell[0]) for line in lines for cell in line if isinstance(cell, tuple) and cell[0]]
    distinct = list(dict.fromkeys(remark for own in remarks for remark in own))
    numbered = [remark for remark in distinct if not all(remark in own for own in remarks)]

    def text(cell: Cell) -> str:
        if isinstance(cell, str):
            return cell
        marks = sorted(numbered.index(remark) + 1 for remark in _remarks(cell[0]) if remark in numbered)
        return estimate(*cell) + f" ({','.join(map(str, marks))})" * bool(marks)

    sentences = {remark: f"{remark[0].upper()}{remark[1:].rstrip('.')}." for remark in distinct}
    below = [sentences[remark] for remark in distinct if remark not in numbered]
    below += [f"({number}) {sentences[remark]}" for number, remark in enumerate(numbered, start=1)]
    return Table(name, title, header, [list(map(text, line)) for line in lines], [*notes, *below])


def _remarks(row: TableLine | None) -> list[str]:
    if row is None:
        return []
    return [*map(str, row.flags), *[f"the interval covers {row.interval}"] * bool(row.interval_caveat)]


def number(value: float, signed: bool = True) -> str:
    """Three decimals, or more where a value would otherwise print as zero."""
    if math.isinf(value):
        return "unbounded"
    if value == int(value):
        return f"{value:.0f}"
    digits = 1 if abs(value) >= 100 else 3 if abs(value) >= 0.001 else min(8, 1 - math.floor(math.log10(abs(value))))
    return f"{value:{'+' if signed else ''}.{digits}f}"


def estimate(row: TableLine | None, signed: bool = True) -> str:
    """`value [low, high]`, or the status where there is no value."""
    if row is None or math.isnan(row.value) or row.status == "not_applicable":
        return "" if row is None else str(row.status).replace("_", " ")
    if math.isnan(row.ci_low) or row.ci_low == row.ci_high:
        return number(row.value, signed)
    return f"{number(row.value, signed)} [{number(row.ci_low, signed)}, {number(row.ci_high, signed)}]"


def basis(row: TableLine) -> str:
    """The documents and seeds that an interval rests on."""
    if pd.isna(row.n_documents):
        return ""
    seeds = "" if pd.isna(row.n_seeds) else f", {row.n_seeds} seed{'s' * int(row.n_seeds != 1)}"
    return f"{row.n_documents} documents{seeds}"
