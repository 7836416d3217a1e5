"""What the report shows of several checkpoints: the main quantities and their contrasts against the step."""

from collections.abc import Iterator

import pandas as pd

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import ReportFigure, draw_curves, panels
from hrope.evaluation.tables import Cell, Table, TableLine, tabulate
from hrope.report.findings import subject


def _over_steps(results: Results) -> pd.DataFrame:
    rows = results.every_step.query("run == '' and status == 'ok' and stands_alone").dropna(subset="step")
    parts = [
        rows[(rows["analysis"] == findings.name) & (rows["quantity"] == quantity + ending)].sort_values("step")
        for analysis, findings in results.findings
        for ending in ("", "_contrast")
        for quantity in analysis.main_quantities(findings.rows)
    ]
    return pd.concat(parts) if parts and len(results.earlier) else rows[:0]


def tables(results: Results) -> Iterator[Table]:
    for analysis, own in _over_steps(results).groupby("analysis", sort=False):
        lines: list[list[Cell] | str] = []
        for (title, unit), rows in own.groupby(["title", "unit"], sort=False):
            lines.append(f"The {title}" + f" ({unit})" * bool(unit))
            lines += sorted(([subject(results, r), str(r.step), r] for r in rows.itertuples()), key=lambda x: str(x[0]))
        yield tabulate(f"steps_{analysis}", "At each checkpoint", ["of", "step", "estimate"], lines, units=False)


def _series(results: Results, row: TableLine) -> str:
    if row.is_gap or (row.control and not row.comparison):
        return " of ".join(filter(None, ("gap", subject(results, row))))
    return subject(results, row) if row.comparison else row.model


def figures(results: Results) -> Iterator[ReportFigure]:
    if (rows := _over_steps(results)).empty:
        return
    names = [_series(results, row) for row in rows.itertuples()]
    rows, palette = rows.assign(model=names, x=rows["step"].astype(float)), results.palette.with_others(names)
    cases = list(rows.groupby(["corpus", "title", "unit"], sort=False))
    figure, axes = panels([f"{corpus}: {title}" for (corpus, title, _), _ in cases], size=(3.5, 2.6))
    for ax, ((_, _, unit), own) in zip(axes, cases, strict=True):
        draw_curves(ax, own, palette, baseline=0 if own["signed"].all() else None)
        ax.set(xlabel="step", ylabel=unit)
    palette.legend(figure, names)
    yield ReportFigure("steps", "The main quantities during training, with 95% intervals.", figure)
