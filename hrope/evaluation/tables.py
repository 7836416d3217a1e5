"""Tables of text, in which every result brings its unit, its sample size and its caveats."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

TableLine = Any  # one line of the results, as pandas' `itertuples` gives it: see `ResultRow.record`
Cell = str | TableLine | None  # a text, a result, or nothing

_NAMES = ("corpus", "task", "model", "control", "of", "quantity", "axis", "layer", "step", "unit")


@dataclass(frozen=True)
class Table:
    """A table of text cells, for the terminal, the HTML page and LaTeX alike."""

    name: str
    title: str
    header: list[str]
    rows: list[list[str] | str]  # a single string is a heading across all columns
    notes: Sequence[str] = ()


def tabulate(
    name: str, title: str, header: list[str], lines: Sequence[list[Cell] | str], *notes: str,
    brief: bool = False, units: bool = True,
) -> Table:  # fmt: skip
    """Add the sample sizes after the last column of results, and move what all lines share into the notes.

    Each remark stands once below, with a number unless it holds for all results. `brief` keeps only the caveats.
    Without `units`, the lines name their units themselves.
    """
    body = [line for line in lines if not isinstance(line, str)]
    results: list[TableLine] = [cell for line in body for cell in line if isinstance(cell, tuple)]
    if not results:
        return Table(name, title, header, [])
    remarks = {id(row): _remarks(row, brief) for row in results}
    distinct = list(dict.fromkeys(remark for own in remarks.values() for remark in own))
    numbered = [remark for remark in distinct if not all(remark in own for own in remarks.values())]

    def text(cell: Cell) -> str:
        if not isinstance(cell, tuple):
            return cell or ""
        row: TableLine = cell
        marks = sorted(numbered.index(remark) + 1 for remark in remarks[id(row)] if remark in numbered)
        return estimate(row, row.signed) + f" ({','.join(map(str, marks))})" * bool(marks)

    def sizes(column: str) -> list[str]:
        counts = ([getattr(cell, column) for cell in line if isinstance(cell, tuple)] for line in body)
        texts = (["" if pd.isna(n) else str(n) for n in line] for line in counts)
        return [" / ".join(line[:1] if len(set(line)) == 1 else line) for line in texts]

    cells = list(zip(*body, strict=True))
    unit_of = [{cell.unit for cell in column if hasattr(cell, "unit")} for column in cells]
    shared, every_unit = list[str](), set().union(*unit_of)
    if units and len(every_unit) == 1:
        shared += [f"Unit: {unit}." for unit in every_unit if unit]
    elif units:
        header = [h + f" ({max(u, default='')})" * any(u) for h, u in zip(header, unit_of, strict=True)]
    columns = [(heading, list(map(text, column))) for heading, column in zip(header, cells, strict=True)]
    place = 1 + max(index for index, own in enumerate(unit_of) if own)
    sampled = "examples" if all(row.is_task for row in results) else "documents"
    columns[place:place] = [(sampled, sizes("n_documents")), ("seeds", sizes("n_seeds"))]
    columns = [(heading, texts) for heading, texts in columns if any(texts)]
    for heading, texts in list(columns):
        if heading in (*_NAMES, sampled, "seeds") and len(set(texts)) == 1 and " / " not in texts[0]:
            shared.append(f"{heading.capitalize()}: {texts[0]}.")
            columns.remove((heading, texts))

    below = [" ".join(shared), *notes, *(sentence(remark) for remark in distinct if remark not in numbered)]
    below += [f"({number}) {sentence(remark)}" for number, remark in enumerate(numbered, start=1)]
    filled = map(list, zip(*(texts for _, texts in columns), strict=True))
    rows = [line if isinstance(line, str) else next(filled) for line in lines]
    return Table(name, title, [heading for heading, _ in columns], rows, list(filter(None, below)))


def listing(name: str, title: str, rows: Iterable[TableLine]) -> Table:
    """A line for each result."""
    lines: list[list[Cell] | str] = [
        [r.corpus, r.model, r.control, r.axis, "" if pd.isna(r.layer) else str(r.layer), r.title, r, r.unit]
        for r in rows
    ]
    header = ["corpus", "model", "control", "axis", "layer", "quantity", "estimate", "unit"]
    return tabulate(name, title, header, lines, brief=True, units=False)


def _remarks(row: TableLine, brief: bool) -> list[str]:
    flags = [str(flag) for flag in row.flags if flag.is_caveat or not brief]
    covered = row.interval.replace("documents", "examples") if row.is_task else row.interval
    return [*flags, *[f"the interval covers {covered}"] * bool(row.interval_caveat)]


def sentence(words: str) -> str:
    """With a capital and a full stop. A name from the code at its start stays as it is."""
    return f"{words[0].upper() if words.split()[0].isalpha() else words[0]}{words[1:].rstrip('.')}."


def number(value: float, signed: bool = True) -> str:
    """Three decimals, or more where a value would otherwise print as zero."""
    if math.isinf(value):
        return "unbounded"
    if value == int(value):
        return f"{value:.0f}"
    digits = 1 if abs(value) >= 100 else 3 if abs(value) >= 0.001 else min(8, 1 - math.floor(math.log10(abs(value))))
    return f"{value:{'+' if signed else ''}.{digits}f}"


def estimate(row: TableLine, signed: bool = True) -> str:
    """`value [low, high]`, or in words why there is no value."""
    if math.isnan(row.value) or row.status == "not_applicable":
        return "no estimate" if row.status == "unsupported" else str(row.status).replace("_", " ")
    if math.isnan(row.ci_low) or row.ci_low == row.ci_high:
        return number(row.value, signed)
    return f"{number(row.value, signed)} [{number(row.ci_low, signed)}, {number(row.ci_high, signed)}]"


def p_value(p: float) -> str:
    """Rounded down, so that a p below 0.05 never prints as 0.050."""
    return "" if math.isnan(p) else "<0.001" if p < 0.001 else f"{math.floor(p * 1000) / 1000:.3f}"
