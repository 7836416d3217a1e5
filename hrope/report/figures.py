"""The report's figures: each analysis's own, then those that draw on them all."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.ticker import MaxNLocator

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC, Palette, ReportFigure, forest, panels
from hrope.report import contrasts, steps


def draw(results: Results) -> list[ReportFigure]:
    with matplotlib.rc_context(RC):
        own = [figure for analysis, findings in results.findings for figure in analysis.figures(findings)]
        shared = *steps.figures(results), *_effects(results), *_training(results.training, results.palette)
        return [*contrasts.figures(results), *own, *shared]


def _effects(results: Results) -> Iterator[ReportFigure]:
    effects = {
        title: [(f"{r.corpus}: {' less '.join(filter(None, (r.model, r.control)))}", r) for r in rows.itertuples()]
        for analysis, findings in results.findings
        for quantity, title in analysis.effects.items()
        if len(rows := findings.plotted(quantity))
    }
    if effects:
        caption = "Each effect with its 95% interval. One that crosses zero is unresolved."
        yield ReportFigure("effects", caption, forest(effects, results.palette, "change of log attention"))


def _training(curves: pd.DataFrame, palette: Palette) -> Iterator[ReportFigure]:
    if curves.empty:
        return
    cases = [(corpus, column) for corpus in curves["corpus"].unique() for column in ("train_loss", "val_loss")]
    figure, axes = panels([corpus for corpus, _ in cases], columns=2)
    for ax, (corpus, column) in zip(axes, cases, strict=True):
        for (model, _), run in curves[curves["corpus"] == corpus].dropna(subset=column).groupby(["model", "run"]):
            style: dict[str, Any] = palette[str(model)] | ({"marker": ""} if len(run) > 25 else {})
            ax.plot(run["step"], run[column], **style, linewidth=1, alpha=0.8)
        ax.set(xlabel="step", ylabel=f"{'training' if column == 'train_loss' else 'validation'} loss, nats a token")
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    palette.legend(figure, curves["model"])
    yield ReportFigure("training", "Loss during training, a line for each seed.", figure)
