"""What the report shows of `compare=`, beside its verdicts: one table and one figure."""

import math
from collections.abc import Iterator

import pandas as pd

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import ReportFigure, forest
from hrope.evaluation.tables import Cell, Table, TableLine, number, p_value, tabulate
from hrope.report.findings import subject


def _judged(results: Results) -> list[TableLine]:
    return list(results.rows.query("baseline != '' and question != ''").itertuples())


def _model(row: TableLine) -> str:
    return f"{row.comparison.model} less {row.comparison.control}" if row.is_gap else row.comparison.model


def setting(results: Results) -> str:
    return ", ".join(results.settings.compared)


def table(results: Results) -> Table:
    """A line for each quantity, model and variant: the baseline's value, and the variant's change from it."""
    lines: list[list[Cell] | str] = []
    for row in (found := _judged(results)):
        base = "" if math.isnan(row.baseline_value) else number(row.baseline_value, row.is_gap)
        names = row.comparison.corpus, row.title.removeprefix("change of "), _model(row), row.variant
        lines.append([*names, base, row, p_value(row.p_holm), row.verdict])
    baseline = found[0].baseline if found else ""
    header = ["corpus", "quantity", "model", "variant", baseline, f"variant less {baseline}", "p (Holm)", "changes?"]
    units = [f"The {row.title.removeprefix('change of ')} is in {row.unit}." for row in found if row.unit]
    note = " ".join(dict.fromkeys(units))
    return tabulate("contrasts", f"The effect of {setting(results)}", header, lines, note, units=False)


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
