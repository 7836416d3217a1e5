"""What the report shows of `compare=`, beside its verdicts: a figure, and the numbers for a CSV file."""

from collections.abc import Iterator

import pandas as pd

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import ReportFigure, forest
from hrope.evaluation.tables import TableLine
from hrope.report.findings import subject


def _judged(results: Results) -> list[TableLine]:
    return [row for _, own in results.findings for _, rows in own.asked for row in rows if row.comparison]


def setting(results: Results) -> str:
    return ", ".join(results.settings.compared)


def _model(row: TableLine) -> str:
    """The model that a variant and its baseline share, or the variant's own if they are different models."""
    comparison = row.comparison
    return comparison.model if comparison.is_one_model else row.model


def numbers(results: Results) -> pd.DataFrame:
    keys = "variant baseline baseline_value value ci_low ci_high n_seeds verdict note n_documents p_value p_holm unit x"
    table = pd.DataFrame(
        {"corpus": row.comparison.corpus, "quantity": row.quantity, "model": name}
        | {key: getattr(row, key) for key in keys.split()}
        for row in _judged(results)
        for name in [" less ".join(filter(None, (_model(row), row.comparison.control)))]
    )
    return table.astype({"n_documents": "Int64"}) if len(table) else table


def figures(results: Results) -> Iterator[ReportFigure]:
    if found := [(subject(results, row), row) for row in _judged(results) if row.status == "ok"]:
        caption = f"What {setting(results)} changes. Each line is a 95% interval, before the correction of its p."
        yield ReportFigure("contrasts", caption, forest(found, results.palette))
