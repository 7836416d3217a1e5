"""The well's sentences, verdicts, tables and figures."""

import math
from collections.abc import Iterator

from matplotlib.ticker import NullLocator

from hrope.analyses.well.flags import BEYOND_RANGE, LEVELS_OFF, LIMITED_BY, NO_MINIMUM, ONE_SEED
from hrope.evaluation.findings import Answer, Findings, answer, flag_of, sign, standing, verdict_by_sign
from hrope.evaluation.plots import ReportFigure, curves_by_corpus, draw_curves, panels, quantity_figure
from hrope.evaluation.tables import Cell, Table, TableLine, estimate, number, tabulate

TERMS = {
    "Displacement, k": "How many paragraph boundaries lie between a token and an earlier one that it attends to, by "
    "the labels that the model was fed. In one paragraph it is 0.",
    "Depth": "The mean of W(1) to W(3). W(k) compares the log attention at displacement k with that at 0, for the same "
    "attending token and at the same distance in tokens. A depth of -0.3 is 26% less attention.",
    "The text's part, and the coordinate's": "Related words gather in paragraphs, so any model attends less across "
    "true boundaries. The control's depth by true paragraphs is that part. What the model has beyond it is the "
    "coordinate's part.",
    "Well, U*": "The published measure. U(k) is like W(k), but compares different attending tokens, so the softmax "
    "bends it. A well is a curve that falls and comes back, and U* is the bottom of a parabola through it.",
    "Clock": "Under nested indexing, the paragraph label is the only sign of long distances, so a model leans even on "
    "a random one. model.axes.token.rule=reading_order gives it a real clock.",
}
_CONTROLS = {"random_axial": "with random labels", "periodic_axial": "with periodic labels"}


def summary(findings: Findings) -> Iterator[str]:
    """W(2) as a percentage, for the first few models and their controls."""
    at_two = findings.plotted("u_within", "u_true").query("x == 2")
    rows = {(row.corpus, row.model, row.quantity): row for row in at_two.itertuples()}
    for first in findings.first_few("gap_true") or findings.first_few("depth_within"):
        gap, model, control = first if first.control else None, first.model, first.control
        own, labelled, true = (
            rows.get((first.corpus, name, quantity))
            for name, quantity in ((model, "u_within"), (control, "u_within"), (control, "u_true"))
        )
        if own is None:
            continue
        sentence = (
            f"On {own.corpus}, at equal distance, tokens two {own.axis}s back get {_percent(own)} attention in {model}"
        )
        if gap and labelled and true:
            yield f"{sentence}; {_CONTROLS.get(gap.control_name, f'in {control}')}, {_percent(labelled)}."
            yield (
                f"Counted by true {own.axis}s, that control gives {_percent(true)}: the text's part. The coordinate's "
                f"part of the depth is {number(gap.value)} ({standing(gap)})."
            )
        else:
            yield f"{sentence} ({standing(own)})."


def _percent(row: TableLine) -> str:
    return f"{abs(math.expm1(row.value)):.0%} {'less' if row.value < 0 else 'more'}"


def best_depth(found: dict[str, TableLine], of_u_star: str, of_u_min: str) -> tuple[TableLine, str]:
    """The row about U* where there are wells to compare, else the one about the lowest U; and what to call it."""
    row = found.get(of_u_star)
    return (row, "U*") if row is not None and row.status == "ok" else (found[of_u_min], "the lowest measured U")


_WITHIN_QUESTIONS = {
    "depth_within": ("Is attention lower across boundaries?", "Yes.", "No, it is higher.", "The depth"),
    "gap_within": ("Does it dip further than in the control?", "Yes, further.", "No, less far.", "The gap in depth"),
    "gap_true": (
        "Do the labels add to the dip that the text alone gives?",
        "Yes.",
        "No, they lessen it.",
        "Their part",
    ),
}


def _well_verdict(found: dict[str, TableLine]) -> tuple[str, str]:
    depth, lowest = found["u_star"], found["u_min"]
    if depth.status == "unsupported":
        return "Too little data to say.", depth.note
    evidence = f"U* is {estimate(depth)}" if depth.status == "ok" else f"The lowest measured U is {estimate(lowest)}"
    if beyond := flag_of(depth, BEYOND_RANGE):
        return f"Yes, about {beyond.values[0]} {depth.axis}s out, beyond the fit range.", evidence
    if LEVELS_OFF in depth.flags:
        return "No: attention falls and levels off.", evidence
    if depth.status == "ok":
        bent = "depth_within" in found and LEVELS_OFF in found["depth_within"].flags
        place = f"{found['location'].value:.1f} {depth.axis}s out"
        return f"In U, {place}; but the within-query curve levels off." if bent else f"Yes, {place}.", evidence
    verdict = "No well, though attention is lower across boundaries." if sign(lowest) < 0 else "No well was found."
    return verdict, f"{evidence}; {NO_MINIMUM}"


def answers(findings: Findings) -> Iterator[Answer]:
    for quantity, (question, below, above, name) in _WITHIN_QUESTIONS.items():
        more = [quantity.replace("gap", f"more_{what}") for what in ("documents", "seeds") if "gap" in quantity]
        for found in findings.by_subject(quantity, *more):
            row, *needs = found.values()
            advice = _advice(*needs) if needs else ""
            yield answer(question, row, verdict_by_sign(row, below, above), f"{name} is {estimate(row)}", advice)

    for found in findings.by_subject("u_star", "u_min", "location", "depth_within"):
        if "u_star" in found:
            yield answer("Does attention have a well?", found["u_star"], *_well_verdict(found))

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
    if documents.status == "not_applicable":
        return ""
    return f"{str(flag_of(documents, LIMITED_BY, ONE_SEED)).capitalize()}. {study} resolve a gap of {documents.x:g}"


def tables(findings: Findings) -> Iterator[Table]:
    columns = {"depth_within": "by its own labels", "depth_true": "by true labels"}
    yield findings.table("depth", "Depth of the within-query curve", columns, signed=columns)
    columns = {"u_star": "U*", "location": "location", "u_min": "lowest U"}
    yield findings.table("well", "The well", columns, signed=("u_star", "u_min"))
    for name, quantity, letter in (("curve_within", "u_within", "W"), ("curve", "u", "U")):
        curves, lines = findings.pooled(quantity), list[list[Cell]]()
        shown = range(1, 1 + int(min(6, max(curves["x"], default=0))))
        for (corpus, model), curve in curves.assign(ci_low=math.nan).groupby(["corpus", "model"], sort=False):
            points = {row.x: row for row in curve.itertuples()}
            lines.append([str(corpus), str(model), *((points.get(k), True) for k in shown)])
        yield tabulate(name, f"The curve {letter}(k)", ["corpus", "model", *(f"{letter}({k})" for k in shown)], lines)


def within_figure(findings: Findings) -> Iterator[ReportFigure]:
    caption = (
        "The within-query curve, with 95% intervals. On the left each model goes by the labels that it was fed. On the "
        "right all go by the true ones, so a control shows the text's part."
    )
    labels = {"u_within": "W(k), by its own labels", "u_true": "W(k), by true labels"}
    return quantity_figure("within", caption, findings.pooled(), findings.palette, "displacement k", labels, baseline=0)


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
    caption = "How U* moves with the settings of its fit. A missing point has no well."
    yield ReportFigure("sensitivity", caption, figure, in_appendix=True)
