"""What the report shows of several checkpoints: the main quantities against the step."""

from collections.abc import Iterator

import pandas as pd

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import ReportFigure, draw_curves, panels
from hrope.evaluation.tables import Cell, Table, tabulate


def _headlines(results: Results) -> pd.DataFrame:
    """The pooled rows of each analysis's main quantities at every step, with their titles."""
    rows = results.every_step.query("run == '' and status != 'not_applicable'").dropna(subset=["step", "value"])
    parts = [
        rows[(rows["analysis"] == findings.name) & (rows["quantity"] == quantity) & rows["x"].isna()].assign(of=title)
        for analysis, findings in results.findings
        for quantity, title in analysis.headlines(findings).items()
    ]
    return pd.concat(parts) if parts and len(results.earlier) else pd.DataFrame()


def tables(results: Results) -> Iterator[Table]:
    rows = _headlines(results)
    for analysis, own in rows.groupby("analysis", sort=False) if len(rows) else ():
        titles = list(own["of"].unique())
        lines: list[list[Cell]] = []
        for (corpus, model, control, step), line in own.groupby(["corpus", "model", "control", "step"]):
            found = {row.of: row for row in line.itertuples()}
            name = f"{model} less {control}" if control else str(model)
            lines.append([str(corpus), name, str(step), *((found.get(title), bool(control)) for title in titles)])
        yield tabulate(f"steps_{analysis}", f"During training: {analysis}", ["corpus", "model", "step", *titles], lines)


def figures(results: Results) -> Iterator[ReportFigure]:
    rows = _headlines(results)
    if rows.empty:
        return
    cases = [(corpus, title) for corpus in rows["corpus"].unique() for title in rows["of"].unique()]
    curves = {case: rows[(rows["corpus"] == case[0]) & (rows["of"] == case[1])] for case in cases}
    curves = {
        case: own.assign(x=own["step"].astype(float)).sort_values("x") for case, own in curves.items() if len(own)
    }
    figure, axes = panels([corpus for corpus, _ in curves], size=(3.5, 2.6))
    for ax, ((_, title), own) in zip(axes, curves.items(), strict=True):
        for _, curve in own.groupby(["model", "control"], sort=False):
            control = curve["control"].iloc[0]
            colour = {"color": results.palette[control]["color"]} if control else {}
            draw_curves(ax, curve, results.palette, baseline=None if title == "loss" else 0, **colour)
        ax.set(xlabel="step", ylabel=title)
    results.palette.legend(figure, [*rows["model"], *filter(None, rows["control"])])
    caption = "During training, with 95% intervals. A gap has its model's line and its control's colour."
    yield ReportFigure("steps", caption, figure)
