"""How does attention fall across boundaries? The rows, tables and figures of the fits in `fits.py`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from hrope.analyses.common import across_corpora, by_model_and_control, common_seeds, control_flags
from hrope.analyses.well.fits import BINNINGS, TOO_FEW_DOCUMENTS, WellFits
from hrope.evaluation.analysis import LOG_ATTENTION, Findings
from hrope.evaluation.groups import Group, Pair, across
from hrope.evaluation.plots import ReportFigure, curves_by_corpus, quantity_figure, set_logarithmic
from hrope.evaluation.rows import NOT_APPLICABLE, Flag, ResultRow, caveat, pooled_and_single
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, tabulate
from hrope.evaluation.verdicts import MORE_TEXT, Question
from hrope.runs.differences import partition
from hrope.stats.intervals import Estimate, range_ratio, shortfall, value_range
from hrope.stats.well import SMALL_DEPTH, Depth, Wells, find_dip
from hrope.stats.within import DEPTH_RANGE, REACH

TOO_FEW_PAIRS = caveat("few_pairs", "{} of {} displacements have cells of {} pairs from {} documents; a fit needs 3")
SHARED_CELLS = caveat("shared_cells", "fitted on the cells that both sides have, so not exactly their difference")
SMALL = caveat("small", "small enough to be an artefact of window position")
NO_RETURN = caveat("no_return", "the curve {} is not shown to come back by a fifth of its depth")
BEYOND_RANGE = caveat("beyond_range", "U is lowest at k = {}, beyond the fit range; analysis.well.fit_range={} fits it")
NO_MINIMUM = Flag("no_minimum", "the parabola has no minimum inside the range, or its depth's interval reaches 0")
NO_SHARED_CELLS = Flag("no_shared_cells", "U* is compared only on the same windows; see the within-query depth")
ADVICE = Flag("advice", "{} add the most variance; {} would detect a gap of {:g}")

_FEWEST_SHOWN = 12  # displacements of the curve U
# The labels of the axes in the figure of how U* depends on its fit.
_VARIED = {
    "u_star_by_min_pairs": ("pairs that a cell needs", "U*"),
    "u_star_by_fit_range": ("K, the last displacement in the fit", "U*"),
}
_of_u = partial(Question, yes="below", more=f"{MORE_TEXT}, or lower analysis.well.min_pairs")


class Well(WellFits):
    name = "well"
    title = "How does attention fall across boundaries?"
    questions = (
        Question("Is attention lower across boundaries than within them?", "depth_within", "below"),
        Question("Does the model's attention dip further than its control's?", "gap_within", "below"),
        Question("Across the true boundaries too, does it dip further than its control's?", "gap_true", "below"),
        _of_u("Does the paper's fit find a well in its curve U?", "u_star", fallback="u_min", asks_for_well=True),
        _of_u("Does the model's curve U go deeper than its control's?", "gap", fallback="gap_u_min"),
        _of_u(
            "Does U vary more between corpora than the control's?", "spread_ratio.*", yes="above", null=1, main=False
        ),
    )
    titles = {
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
    terms = {
        "Displacement, k": "How many boundaries lie between a token and an earlier one that it attends to, by the "
        "labels that the model was fed, or the true ones if it reads none. Within one paragraph it is 0.",
        "Depth": "The mean of W(1) to W(3). The within-query curve W(k) compares the log attention at displacement k "
        "with that at 0, for the same query and at the same distance in tokens. A depth of -0.3 is 26% less attention.",
        "The shared part, and the coordinate's": "A control also attends less across true boundaries, because of the "
        "text and of any true sentence index that it reads. Its depth by true labels is the shared part. What the "
        "model has beyond it is the coordinate's part.",
        "Well, U*": "The published measure. U(k) is like W(k), but compares different queries, so the softmax bends "
        "it. U* is the bottom of a parabola through it. There is a well if that lies inside the fitted range, and its "
        "interval is below zero.",
        "Lowest U": "The lowest point of U(k) in the fitted range. It stands in for U* where a curve has no well.",
        "Cell": "All pairs of tokens at one displacement and one distance in tokens. U(k) uses only the cells that "
        "have enough pairs, from enough documents.",
    }
    units = {"location": "boundaries", "draws|more|spread_ratio": "", "": LOG_ATTENTION}
    main = ("depth_within", "gap_within", "gap_true")
    compared = "depth_true|u_star|u_min|gap|gap_u_min"
    effects = (*main, "u_star", "gap", "gap_u_min")

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        rows: list[ResultRow] = []
        for whole in study.groups:
            for group, single in pooled_and_single([whole]):
                rows += self._u_rows(study, group, single)
            rows += self._sensitivity_rows(study, whole)
        for pair in study.pairs:
            rows += self._u_gap_rows(study, pair)
        rows += self._spread_rows(study)
        for binning in BINNINGS:
            rows += self._w_rows(study, binning)
        return self.without_graft_gaps(rows)

    def _u_rows(self, study: Study, group: Group, single: bool) -> Iterator[ResultRow]:
        """Give the curve U of a group, or of its `single` run, and the well that is fitted to it."""
        row = partial(ResultRow, group, single=single)
        rules = self.rules(group.subjects)
        reach = min(max(_FEWEST_SHOWN, rules.fit_range + 2), self.cells(group.first).displacements)
        shown = self.wells(study, group, bootstrap=not single, reach=reach)
        for k, estimate in shown.curve().items():
            yield row("u", estimate, k)

        wells = self.wells(study, group, bootstrap=not single)
        depth, status = wells.contrast("u_star")
        flags = _if_small(depth) if status == "ok" else (NO_MINIMUM,)
        if status == "unsupported":
            flags = (TOO_FEW_PAIRS(len(wells.fitted), rules.fit_range, rules.min_pairs, self.min_documents),)
        else:
            flags += tuple(self._shape_flags(study, group, shown, status == "ok"))
        yield row("u_star", depth, status=status, flags=flags)
        lowest, lowest_status = wells.contrast("u_min")
        yield row("u_min", lowest, status=lowest_status, flags=_if_small(lowest))
        yield row("location", wells.location(), status=status)
        if not single and status != "unsupported":
            yield row("draws_without_well", depth.blank(wells.draws_without_well()))

    def _shape_flags(self, study: Study, group: Group, shown: Wells, has_well: bool) -> Iterator[Flag]:
        """Say where the points disagree with the parabola: the dip lies further out, or it is not shown to end."""
        last = self.last_fitted(group.first)
        dip = find_dip(shown.curve_replicates(), shown.resampling, last)
        # A dip at the range's last displacement counts as beyond it only if the parabola has found no well.
        if dip and dip.comes_back and dip.bottom >= last + has_well:
            yield BEYOND_RANGE(dip.bottom, dip.bottom + 3)
        if not has_well:
            return
        curves = self.curves(study, "within", group, bootstrap=False)
        dip_of_w = find_dip(curves.curve_replicates(), curves.resampling, REACH // 2)
        if dip and not dip.comes_back:
            yield NO_RETURN("U")
        elif dip_of_w and not dip_of_w.comes_back:
            yield NO_RETURN("W, which the softmax cannot bend,")

    def _sensitivity_rows(self, study: Study, group: Group) -> Iterator[ResultRow]:
        """Give U and U* by the other estimator, and U* at other thresholds and ranges."""
        fit = partial(self.wells, study, group, bootstrap=False)

        def depth_row(ending: str, wells: Wells, x: int | None = None) -> ResultRow:
            depth, status = wells.contrast("u_star")
            return ResultRow(group, f"u_star_{ending}", depth, x, status)

        other = "linear" if self.estimator == "exact" else "exact"
        wells = fit(estimator=other)
        yield depth_row(other, wells)
        for k, estimate in wells.curve().items():
            yield ResultRow(group, f"u_{other}", estimate, k)
        rules = self.rules(group.subjects)
        for pairs in sorted({max(1, round(rules.min_pairs * factor)) for factor in (0.25, 0.5, 1, 2, 4)}):
            yield depth_row("by_min_pairs", fit(min_pairs=pairs), pairs)
        for k in range(3, self.cells(group.first).displacements + 1):
            if -2 <= k - rules.fit_range <= 3:
                yield depth_row("by_fit_range", fit(fit_range=k), k)

    def _u_gap_rows(self, study: Study, pair: Pair) -> Iterator[ResultRow]:
        """Give the gaps in U* and in the lowest U. The one that answers the question gets the advice."""
        wells = self.wells(study, pair.model, pair.control)
        flags = control_flags(pair, self.axis)
        row = partial(ResultRow, pair, flags=(SHARED_CELLS, *flags))
        gap, status = wells.contrast("u_star", self.have_wells(study, pair.model, pair.control))
        lowest, lowest_status = wells.contrast("u_min")
        gap_u_min = row("gap_u_min", lowest, status=lowest_status)
        if status == "ok":
            yield from self._with_advice(row("gap", gap, status=status))
            yield gap_u_min
        else:
            yield row("gap", gap, status=status, flags=flags)
            yield from self._with_advice(gap_u_min)

    def _spread_rows(self, study: Study) -> Iterator[ResultRow]:
        """Give the range of each model's depth over the corpora, and its ratio to the range of the control's."""
        for family in partition(study.groups, lambda group: group.label):
            if seeds := common_seeds(family):
                fits = [self.wells(study, group.at_seeds(seeds)) for group in family]
                ending, depths = _comparable_depths(fits, 1)
                spread = value_range([fit.resampling for fit in fits], *depths)
                yield ResultRow(across(family, _corpora(family)), f"spread{ending}", spread)
        for pairs in by_model_and_control(study.pairs):
            family = [pair.model for pair in pairs]
            if seeds := common_seeds(family):
                fits = [
                    self.wells(study, pair.model.at_seeds(seeds), pair.control.at_seeds(seeds), bootstrap=False)
                    for pair in pairs
                ]
                ending, depths = _comparable_depths(fits, 2)
                ratio = range_ratio([fit.resampling for fit in fits], *depths)
                yield ResultRow(across_corpora(pairs, _corpora(family)), f"spread_ratio{ending}", ratio)

    def _w_rows(self, study: Study, binning: str) -> Iterator[ResultRow]:
        """Give the curve W, its depth, and the gaps in that depth."""
        for group, single in pooled_and_single(study.groups):
            curves = self.curves(study, binning, group, bootstrap=not single)
            for k, replicates in curves.curve_replicates().items():
                yield ResultRow(group, f"u_{binning}", curves.resampling.estimate(replicates), k, single=single)
            flags = () if curves.supported[:DEPTH_RANGE].all() else (TOO_FEW_DOCUMENTS(self.min_documents),)
            yield ResultRow(group, f"depth_{binning}", curves.depth(), flags=flags, single=single)
        for pair in study.pairs:
            gap = self.curves(study, binning, pair.model, pair.control).depth()
            row = ResultRow(pair, f"gap_{binning}", gap, flags=control_flags(pair, self.axis))
            if binning == "true" and not pair.model.first.sees(self.axis):
                row = row.withheld(NOT_APPLICABLE(f"the model has no {self.axis} coordinate"))
            yield from self._with_advice(row, f"_{binning}")

    def _with_advice(self, row: ResultRow, ending: str = "") -> Iterator[ResultRow]:
        """Give a gap. If its interval holds zero, add the further documents and seeds that would show `resolve`."""
        gap = row.estimate
        if gap.significant or not gap.high > gap.low:
            yield row
            return
        need = shortfall(gap, self.resolve)
        more = {"documents": need.more_documents, "seeds": np.nan}
        advice: tuple[Flag, ...] = ()
        if gap.n_seeds > 1:
            more["seeds"] = need.more_seeds
            enough = "this much data" if need.more_documents == 0 else "no feasible study"
            if wanted := [f"{count:,.0f} more {what}" for what, count in more.items() if count > 0]:
                enough = "about " + " and ".join(wanted)
            advice = (ADVICE(need.limited_by, enough, self.resolve),)
        yield replace(row, flags=row.flags + advice)
        for what, count in more.items():
            yield ResultRow(row.about, f"more_{what}{ending}", gap.blank(count), self.resolve, flags=advice)

    def contrast(self, study: Study, variant: ResultRow, baseline: ResultRow, arms: list[Group]) -> ResultRow:
        """U is compared on the cells and the range that all arms share. Separate ones would make a gap of their own."""
        if variant.quantity.endswith(BINNINGS):
            return super().contrast(study, variant, baseline, arms)
        if len({(arm.corpus, arm.first.context) for arm in arms}) > 1:
            return replace(variant, estimate=Estimate()).withheld(NO_SHARED_CELLS)
        depth: Depth = "u_min" if variant.quantity.endswith("u_min") else "u_star"
        estimate, status = self.wells(study, *arms).contrast(depth, self.have_wells(study, *arms))
        return replace(variant, estimate=estimate, status=status, flags=(SHARED_CELLS,))

    def tables(self, findings: Findings) -> Iterator[Table]:
        yield findings.table("depth", "Depth of the within-query curve", ("depth_within", "depth_true"))
        yield findings.table("well", "The well", ("u_star", "location", "u_min"))
        for name, quantity, letter in (("curve_within", "u_within", "W"), ("curve", "u", "U")):
            points = findings.pooled(quantity).assign(ci_low=np.nan)  # intervals would make the table too wide
            shown = [k for k in range(1, 7) if k <= points["x"].max()]
            lines: list[list[Cell] | str] = []
            for (corpus, model), curve in points.groupby(["corpus", "model"], sort=False):
                by_k = {row.x: row for row in curve.itertuples()}
                lines.append([corpus, model, *map(by_k.get, shown)])
            yield tabulate(
                name, f"The curve {letter}(k)", ["corpus", "model", *(f"{letter}({k})" for k in shown)], lines
            )

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        """Draw the curve W, the curve U with its wells, and how U* depends on the settings of its fit."""
        yield from quantity_figure(
            "within",
            "The within-query curve W: log attention to a token k boundaries back, less that to an equally distant "
            "one with no boundary between. A value of -0.3 is 26% less attention. On the left, boundaries are those "
            "that each model is told of. On the right they are the true ones, so a control shows the shared part of "
            "the dip. Bands are 95% intervals.",
            findings.pooled(),
            findings.palette,
            "displacement k, in boundaries",
            {"u_within": "W(k), by its own labels", "u_true": "W(k), by true labels"},
        )

        rows = findings.pooled("u")
        if len(rows):
            labels = {"u": (f"{self.axis} displacement k", "U(k), change of log attention")}
            figure, axes = curves_by_corpus(rows, findings.palette, labels)
            for found in findings.by_subject("u_star", "location"):
                depth = found["u_star"]
                if depth.status == "ok":
                    colour = findings.palette[depth.model]["color"]
                    axes[depth.corpus, "u"].plot(
                        found["location"].value, depth.value, "*", color=colour, markersize=11, markeredgecolor="white"
                    )
            caption = (
                "The published curve: log attention at displacement k, less that at displacement 0 and the same token "
                "distance."
            )
            if self.estimator == "linear":
                caption = "The residual of log attention at displacement k from a straight line against token distance."
            yield ReportFigure("well", f"{caption} Bands are 95% intervals; a star marks U*.", figure)

        rows = findings.pooled(*_VARIED)
        rows = rows[rows.groupby(["corpus", "model"])["value"].transform("count") > 0]  # models with any well
        if len(rows):
            figure, _ = curves_by_corpus(rows, findings.palette, _VARIED)
            for ax in figure.axes[::2]:
                set_logarithmic(ax, "x")
            yield ReportFigure(
                "sensitivity", "How U* moves with the settings of its fit. A missing point has no well.", figure
            )


def _if_small(depth: Estimate) -> tuple[Flag, ...]:
    return (SMALL,) if abs(depth.value) < SMALL_DEPTH else ()


def _corpora(family: list[Group]) -> str:
    return " / ".join(group.corpus for group in family)


def _comparable_depths(fits: list[Wells], arms: int) -> tuple[str, list[list[np.ndarray]]]:
    """Return a quantity's ending, and replicates by arm and corpus: of U* if all have a well, else of the lowest U."""
    everywhere = all(fit.status(arm) == "ok" for fit in fits for arm in range(arms))
    depths = [[fit.replicates(arm, "u_star" if everywhere else "u_min") for fit in fits] for arm in range(arms)]
    return "" if everywhere else "_u_min", depths
