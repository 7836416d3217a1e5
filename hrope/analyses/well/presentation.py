"""The well's questions, words, tables and figures."""

import math
from collections.abc import Iterator
from functools import partial

from matplotlib.ticker import NullLocator

from hrope.evaluation.findings import Findings
from hrope.evaluation.plots import ReportFigure, curves_by_corpus, draw_curves, panels, quantity_figure
from hrope.evaluation.tables import Cell, Table, tabulate
from hrope.evaluation.verdicts import MORE_TEXT, Question

_of_u = partial(Question, yes="below", more=f"{MORE_TEXT}, or lower analysis.well.min_pairs")
QUESTIONS = (
    Question("Is attention lower across boundaries than within them?", "depth_within", "below"),
    Question("Does the model's attention dip further than its control's?", "gap_within", "below"),
    Question("Across the true boundaries too, does it dip further than its control's?", "gap_true", "below"),
    _of_u("Does the paper's fit find a well in its curve U?", "u_star", fallback="u_min", asks_for_well=True),
    _of_u("Does the model's curve U go deeper than its control's?", "gap", fallback="gap_u_min"),
    _of_u("Does U vary more between corpora than the control's?", "spread_ratio.*", yes="above", null=1, main=False),
)
TITLES = {
    "depth_within": "depth",
    "depth_true": "depth by true labels",
    "gap_within": "gap in depth",
    "gap_true": "coordinate's part",
    "u_star": "U*",
    "u_min": "lowest U",
    "location": "place of U*",
    "gap": "gap in U*",
    "gap_u_min": "gap in the lowest U",
    "spread_ratio": "ratio of the ranges of U*",
    "spread_ratio_u_min": "ratio of the ranges of the lowest U",
}
TERMS = {
    "Displacement, k": "How many boundaries lie between a token and an earlier one that it attends to, by the labels "
    "that the model was fed, or the true ones if it reads none. Within one paragraph it is 0.",
    "Depth": "The mean of W(1) to W(3). The within-query curve W(k) compares the log attention at displacement k with "
    "that at 0, for the same query and at the same distance in tokens. A depth of -0.3 is 26% less attention.",
    "The shared part, and the coordinate's": "A control also attends less across true boundaries, because of the text "
    "and of any true sentence index that it reads. Its depth by true labels is the shared part. What the model has "
    "beyond it is the coordinate's part.",
    "Well, U*": "The published measure. U(k) is like W(k), but compares different queries, so the softmax bends it. "
    "U* is the bottom of a parabola through it. There is a well if that lies inside the fitted range, and its "
    "interval is below zero.",
}


def tables(findings: Findings) -> Iterator[Table]:
    yield findings.table("depth", "Depth of the within-query curve", ("depth_within", "depth_true"))
    yield findings.table("well", "The well", ("u_star", "location", "u_min"))
    for name, quantity, letter in (("curve_within", "u_within", "W"), ("curve", "u", "U")):
        curves, lines = findings.pooled(quantity), list[list[Cell] | str]()
        shown = range(1, 1 + int(min(6, max(curves["x"], default=0))))
        for (corpus, model), curve in curves.assign(ci_low=math.nan).groupby(["corpus", "model"], sort=False):
            points = {row.x: row for row in curve.itertuples()}
            lines.append([str(corpus), str(model), *map(points.get, shown)])
        yield tabulate(name, f"The curve {letter}(k)", ["corpus", "model", *(f"{letter}({k})" for k in shown)], lines)


def within_figure(findings: Findings) -> Iterator[ReportFigure]:
    caption = (
        "The within-query curve W: log attention to a token k boundaries back, less that to an equally distant one "
        "with no boundary between. A value of -0.3 is 26% less attention. On the left, boundaries are those that each "
        "model is told of. On the right they are the true ones, so a control shows the shared part of the dip. Bands "
        "are 95% intervals."
    )
    labels = {"u_within": "W(k), by its own labels", "u_true": "W(k), by true labels"}
    rows, x_label = findings.pooled(), "displacement k, in boundaries"
    return quantity_figure("within", caption, rows, findings.palette, x_label, labels, baseline=0)


def curve_figure(findings: Findings, estimator: str) -> Iterator[ReportFigure]:
    rows, palette = findings.pooled("u"), findings.palette
    if rows.empty:
        return
    x_label = f"{rows['axis'].iloc[0]} displacement k"
    figure, axes = curves_by_corpus(rows, palette, x_label, "U(k), change of log attention")
    for found in findings.by_subject("u_star", "location"):
        if (depth := found["u_star"]).status == "ok":
            star = {"color": palette[depth.model]["color"], "markersize": 11, "markeredgecolor": "white"}
            axes[depth.corpus].plot(found["location"].value, depth.value, "*", **star)
    caption = (
        "The published curve: log attention at displacement k, less that at displacement 0 and the same token distance."
    )
    if estimator == "linear":
        caption = "The residual of log attention at displacement k from a straight line against token distance."
    yield ReportFigure("well", f"{caption} Bands are 95% intervals; a star marks U*.", figure)


def sensitivity_figure(findings: Findings) -> Iterator[ReportFigure]:
    varied = {
        "u_star_by_min_pairs": "pairs that a cell needs",
        "u_star_by_fit_range": "K, the last displacement in the fit",
    }
    rows = findings.pooled(*varied)
    rows = rows[rows.groupby(["corpus", "model"])["value"].transform("count") > 0]
    if rows.empty:
        return
    cases = [(corpus, quantity) for corpus in rows["corpus"].unique() for quantity in varied]
    figure, axes = panels([corpus for corpus, _ in cases], columns=2)
    for ax, (corpus, quantity) in zip(axes, cases, strict=True):
        own = rows[(rows["corpus"] == corpus) & (rows["quantity"] == quantity)]
        draw_curves(ax, own, findings.palette, baseline=0)
        if quantity == "u_star_by_min_pairs":
            ax.set_xscale("log")
            ax.xaxis.set_minor_locator(NullLocator())
        ticks = sorted(set(own["x"]))
        ax.set_xticks(ticks[:: 1 + len(ticks) // 9], [f"{tick:g}" for tick in ticks[:: 1 + len(ticks) // 9]])
        ax.set(xlabel=varied[quantity], ylabel="U*")
    findings.palette.legend(figure, rows["model"])
    caption = "How U* moves with the settings of its fit. A missing point has no well."
    yield ReportFigure("sensitivity", caption, figure)
