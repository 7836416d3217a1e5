"""The report's figures: each analysis's own, then those that draw on them all."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.ticker import MaxNLocator

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC, Palette, ReportFigure, forest, panels
from hrope.report import contrasts, search, steps
from hrope.report.findings import subject


def by_section(results: Results) -> dict[str, list[ReportFigure]]:
    with matplotlib.rc_context(RC):
        return {
            "contrasts": list(contrasts.figures(results)),
            **{f"of {own.name}": list(analysis.figures(own)) for analysis, own in results.findings},
            "search": list(search.figures(results)),
            "effects": list(_effects(results)),
            "training": [*steps.figures(results), *_training(results.training, results.palette)],
        }


def draw(results: Results) -> list[ReportFigure]:
    return [figure for figures in by_section(results).values() for figure in figures]


def _effects(results: Results) -> Iterator[ReportFigure]:
    rows = (findings.plotted(quantity) for analysis, findings in results.findings for quantity in analysis.effects)
    if effects := [(subject(results, row), row) for own in rows for row in own.itertuples()]:
        caption = "Each effect with its own 95% interval, which is not corrected for their number."
        yield ReportFigure("effects", caption, forest(effects, results.palette))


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
