"""What the report shows of `compare=`, beside its verdicts: one table and one figure."""

import math
from collections.abc import Iterator

import pandas as pd

from hrope.evaluation.analysis import LOG_ATTENTION
from hrope.evaluation.engine import Results
from hrope.evaluation.plots import ReportFigure, forest
from hrope.evaluation.tables import Cell, Table, TableLine, number, p_value, tabulate
from hrope.report.findings import subject


def _judged(results: Results) -> list[TableLine]:
    return [row for _, own in results.findings for _, rows in own.asked for row in rows if row.comparison]


def _model(row: TableLine) -> str:
    return f"{row.comparison.model} less {row.comparison.control}" if row.is_gap else row.comparison.model


def setting(results: Results) -> str:
    return ", ".join(results.settings.compared)


def table(results: Results) -> Table:
    """A line for each quantity, model and variant: the baseline's value, and the variant's change from it."""
    lines: list[list[Cell] | str] = []
    for row in (found := _judged(results)):
        base = (
            ""
            if math.isnan(row.baseline_value)
            else number(row.baseline_value, row.is_gap or row.unit == LOG_ATTENTION)
        )
        if (heading := row.question + f" ({row.unit})" * bool(row.unit)) not in lines:
            lines.append(heading)
        lines.append([row.comparison.corpus, _model(row), row.variant, base, row, p_value(row.p_holm), row.verdict])
    baseline = found[0].baseline if found else ""
    header = ["corpus", "model", "variant", baseline, f"variant less {baseline}", "p (Holm)", "verdict"]
    return tabulate("contrasts", f"The effect of {setting(results)}", header, lines, units=False)


def numbers(results: Results) -> pd.DataFrame:
    """The table's contents with a number in each cell, for a CSV file."""
    keys = "variant baseline baseline_value value ci_low ci_high n_seeds verdict note n_documents p_value p_holm unit"
    table = pd.DataFrame(
        {"corpus": row.comparison.corpus, "quantity": row.quantity, "model": _model(row)}
        | {key: getattr(row, key) for key in keys.split()}
        for row in _judged(results)
    )
    return table.astype({"n_documents": "Int64"}) if len(table) else table


def figures(results: Results) -> Iterator[ReportFigure]:
    if found := [(subject(results, row), row) for row in _judged(results) if row.status == "ok"]:
        caption = f"What {setting(results)} changes. Each line is a 95% interval, before the correction of its p."
        yield ReportFigure("contrasts", caption, forest(found, results.palette))
