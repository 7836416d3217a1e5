"""The report's figures: each analysis's own, then the two that draw on them all."""

from collections.abc import Iterator
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC, Palette, ReportFigure, panels, wrap


def draw(results: Results) -> list[ReportFigure]:
    with matplotlib.rc_context(RC):
        own = [figure for analysis, findings in results.findings for figure in analysis.figures(findings)]
        return [*own, *_effects(results), *_training(results.training, results.palette)]


def _effects(results: Results) -> Iterator[ReportFigure]:
    effects = {
        title: findings.pooled(quantity).dropna(subset="value")
        for analysis, findings in results.findings
        for quantity, title in analysis.effects.items()
    }
    effects = {title: rows for title, rows in effects.items() if not rows.empty}
    if not effects:
        return
    labels = {
        title: [wrap(f"{r.corpus}: {' less '.join(filter(None, (r.model, r.control)))}", 64) for r in rows.itertuples()]
        for title, rows in effects.items()
    }
    heights = [0.3 + len(texts) * (0.08 + 0.15 * max(t.count("\n") + 1 for t in texts)) for texts in labels.values()]
    figure = Figure((8.5, sum(heights) + 0.55 * len(heights) + 0.3), layout="constrained")
    axes = figure.subplots(len(effects), height_ratios=heights, squeeze=False)[:, 0]
    for ax, (title, rows) in zip(axes, effects.items(), strict=True):
        for y, row in enumerate(rows.itertuples()):
            style = results.palette[row.model]
            ax.plot([row.ci_low, row.ci_high], [y, y], color=style["color"])
            ax.plot(row.value, y, color=style["color"], marker=style["marker"], markersize=5)
        ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
        ax.set_yticks(range(len(rows)), labels[title])
        ax.set_ylim(len(rows) - 0.4, -0.6)
        ax.set_title(title, loc="left", fontweight="bold")
    axes[-1].set_xlabel("change of log attention")
    yield ReportFigure("effects", "Each effect with its 95% interval. One that crosses zero is unresolved.", figure)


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
