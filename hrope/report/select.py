"""Pick rows from the results table, and write their numbers out."""

import math
from typing import Any

import pandas as pd

Record = Any  # a row of the table, as a named tuple


def pooled(table: pd.DataFrame, analysis: str, *quantities: str) -> pd.DataFrame:
    """The rows that pool seeds."""
    rows = table[(table["analysis"] == analysis) & (table["run"].fillna("") == "")]
    return rows[rows["quantity"].isin(quantities)] if quantities else rows


def by_subject(rows: pd.DataFrame) -> list[dict[str, Record]]:
    """For each corpus, model and control, its rows by quantity."""
    subjects: dict[tuple[str, ...], dict[str, Record]] = {}
    for row in rows.itertuples():
        subjects.setdefault((row.corpus, row.model, row.control), {})[row.quantity] = row
    return list(subjects.values())


def sign(row: Record) -> int:
    """+1 or -1 if the interval lies wholly on that side of zero, else 0."""
    return int(row.ci_low > 0) - int(row.ci_high < 0)


def number(value: float, signed: bool = True) -> str:
    """Three decimals, or more where a value would otherwise print as zero."""
    if math.isinf(value):
        return "unbounded"
    if value == int(value):
        return f"{value:.0f}"
    digits = 1 if abs(value) >= 100 else 3 if abs(value) >= 0.001 else min(8, 1 - math.floor(math.log10(abs(value))))
    return f"{value:{'+' if signed else ''}.{digits}f}"


def estimate(row: Record | None, signed: bool = True) -> str:
    """`value [low, high]`, or the status where there is no value."""
    if row is None:
        return ""
    if math.isnan(row.value):
        return str(row.status)
    if math.isnan(row.ci_low) or row.ci_low == row.ci_high:
        return number(row.value, signed)
    return f"{number(row.value, signed)} [{number(row.ci_low, signed)}, {number(row.ci_high, signed)}]"


def basis(row: Record) -> str:
    """What an interval rests on."""
    if pd.isna(row.n_documents):
        return ""
    seeds = "" if pd.isna(row.n_seeds) else f", {row.n_seeds} seed{'s' * int(row.n_seeds != 1)}"
    kind = row.interval.removeprefix("documents and seeds").strip()
    return f"{row.n_documents} documents{seeds}" + (f": {kind}" if kind else "")
