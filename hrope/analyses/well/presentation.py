"""The well's flags, verdicts, tables and figures."""

import math
from collections.abc import Iterator

from matplotlib.ticker import NullLocator

from hrope.evaluation.findings import (
    Answer,
    Findings,
    Table,
    TableLine,
    answer,
    estimate,
    flag_of,
    number,
    sign,
    verdict_by_sign,
)
from hrope.evaluation.plots import ReportFigure, curves_by_corpus, draw_curves, panels
from hrope.evaluation.rows import Flag

TOO_FEW_PAIRS = Flag(
    "too_few_pairs",
    "{} of the displacements 1 to {} have {} pairs from {} documents at a distance where displacement 0 has too; "
    "a fit needs 3",
)
NO_MINIMUM = Flag("no_minimum", "the parabola has no minimum inside the range, or its depth's interval reaches 0")
SMALL = Flag("small", "small enough to be an artefact of window position")
SHARED_CELLS = Flag("shared_cells", "on the shared cells of k = {}")
LIMITED_BY = Flag("limited_by", "limited by {}")
ONE_SEED = Flag("one_seed", "one seed: the spread between seeds is unknown")


def best_depth(found: dict[str, TableLine], of_u_star: str, of_u_min: str) -> tuple[TableLine, str]:
    """The row about U* where there are wells to compare, else the one about the lowest U; and what to call it."""
    row = found.get(of_u_star)
    return (row, "U*") if row is not None and row.status == "ok" else (found[of_u_min], "the lowest measured U")


def answers(findings: Findings) -> Iterator[Answer]:
    for found in findings.by_subject("u_star", "u_min", "location"):
        depth, lowest = found["u_star"], found["u_min"]
        verdict, evidence = "Too little data to say.", depth.note
        if depth.status == "ok":
            but = f", but {SMALL}" if SMALL in depth.flags else ""
            verdict, evidence = (
                f"Yes, {found['location'].value:.1f} {depth.axis}s out{but}.",
                f"U* is {estimate(depth)}",
            )
        elif depth.status == "no_well":
            lower = sign(lowest) < 0
            verdict = "No well, though attention is lower across boundaries." if lower else "No well was found."
            evidence = f"The lowest measured U is {estimate(lowest)}; {depth.note}"
        yield answer("Does attention have a well?", depth, verdict, evidence)

    for found in findings.by_subject("gap", "gap_u_min", "more_documents", "more_seeds"):
        row, name = best_depth(found, "gap", "gap_u_min")
        verdict, evidence = (
            verdict_by_sign(row, "Yes, deeper.", "No, shallower."),
            f"The gap in {name} is {estimate(row)}",
        )
        if row.quantity == "gap_u_min":
            verdict = verdict_by_sign(row, "Its curve goes lower.", "No, the control's curve goes lower.")
            evidence += "; they do not both have a well"
        advice = _advice(found["more_documents"], found["more_seeds"]) if "more_documents" in found else ""
        yield answer("Is the well deeper than the control's?", row, verdict, evidence, advice)

    for row in findings.pooled("spread_ratio", "spread_ratio_u_min").itertuples():
        verdict = "Yes, more." if row.ci_low > 1 else "No, less." if row.ci_high < 1 else "Unresolved."
        name = "U*" if row.quantity == "spread_ratio" else "the lowest measured U"
        evidence = f"The ratio of the ranges of {name} is {estimate(row, signed=False)}"
        yield answer("Does the depth vary more between corpora than the control's?", row, verdict, evidence)


def _advice(documents: TableLine, seeds: TableLine) -> str:
    """How much more data would resolve a gap that is unresolved."""
    needs = [f"{r.value:,.0f} more {what}" for r, what in ((documents, "documents"), (seeds, "seeds")) if r.value > 0]
    study = f"About {' and '.join(needs)} would" if needs else "This much data would already"
    study = "No feasible study would" if math.isnan(documents.value) else study
    return f"{str(flag_of(documents, LIMITED_BY, ONE_SEED)).capitalize()}. {study} resolve a gap of {documents.x:g}"


def tables(findings: Findings) -> Iterator[Table]:
    columns = {"u_star": "U*", "location": "location", "u_min": "lowest U"}
    yield findings.table("well", "The well", columns, signed=("u_star", "u_min"))
    curves, lines = findings.pooled("u"), []
    shown = range(1, 1 + int(min(6, max(curves["x"], default=0))))
    for (corpus, model), curve in curves.groupby(["corpus", "model"], sort=False):
        values = dict(zip(curve["x"], curve["value"], strict=True))
        lines.append([str(corpus), str(model), *(number(values[k]) if k in values else "" for k in shown)])
    yield Table("curve", "The well's curve", ["corpus", "model", *(f"U({k})" for k in shown)], lines)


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
    caption = "Log attention at displacement k, less that at displacement 0 and the same token distance."
    if estimator == "linear":
        caption = "The residual of log attention at displacement k from a straight line against token distance."
    yield ReportFigure("well", f"{caption} Bands are 95% intervals; a star marks U*.", figure)


def sensitivity_figure(findings: Findings) -> Iterator[ReportFigure]:
    varied = {"u_star_by_min_pairs": "min_pairs", "u_star_by_fit_range": "K, the last displacement in the fit"}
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
    yield ReportFigure("sensitivity", "How U* moves with the settings of its fit. A missing point has no well.", figure)
