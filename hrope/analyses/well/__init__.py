"""Does attention dip some paragraphs away, at equal token distance? And deeper than in the control?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from hrope.analyses.well import flags, presentation
from hrope.analyses.well.power import with_advice
from hrope.analyses.well.spread import spread_rows
from hrope.analyses.well.sums import WellCells, WithinProducts
from hrope.analyses.well.within import BINNINGS, WithinFit
from hrope.core.errors import HropeError
from hrope.evaluation.analysis import LOG_ATTENTION, Analysis, AxisAnalysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.plots import ReportFigure
from hrope.evaluation.rows import ResultRow, pooled_and_single
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table
from hrope.model.subject import Subject
from hrope.stats.curves import Cells
from hrope.stats.intervals import Estimate
from hrope.stats.well import MIN_DOCUMENTS, Depth, WellRules, Wells, default_range

Reach = Annotated[int, Field(ge=3, le=1000)]
_SHOWN, _MEASURED = 12, 16  # displacements, at least


class Well(AxisAnalysis):
    name = "well"
    title = "How does attention fall across boundaries?"
    questions, titles, terms = presentation.QUESTIONS, presentation.TITLES, presentation.TERMS
    units = {"location": "boundaries", "draws|more|spread_ratio": "", "": LOG_ATTENTION}
    main, compared = ("depth_within", "gap_within", "gap_true"), "depth_true|u_star|u_min|gap|gap_u_min"
    effects = ("depth_within", "gap_within", "gap_true", "u_star", "gap", "gap_u_min")

    min_pairs: PositiveInt | None = None  # of tokens, that a cell needs; None: as the runs' scale says
    min_documents: PositiveInt = MIN_DOCUMENTS  # that a cell needs
    fit_range: Reach | None = None  # K, the last displacement fitted; None: by the top frequency
    estimator: Literal["exact", "linear"] = "exact"  # compare at equal token distance, or with one straight line
    displacements: Reach | None = None  # how many are measured; None: 16, or K if larger
    resolve: PositiveFloat = 0.05  # for a gap that is not significant, the size that the advice on more data aims at
    first_token: Literal["keep", "drop"] = "drop"  # of a window, in the within-query fit: often an attention sink

    @property
    def within(self) -> WithinFit:
        return WithinFit(self.axis, self.min_documents, self.first_token)

    def cells(self, subject: Subject) -> WellCells:
        measured = self.displacements or max(_MEASURED, default_range(subject.top_frequency(self.axis)))
        if self._range(subject) > measured:
            raise HropeError(
                f"A fit over {self._range(subject)} displacements needs more than the {measured} that are "
                f"measured. Set analysis.well.displacements={self._range(subject)}, or lower fit_range."
            )
        return WellCells(axis=self.axis, displacements=measured)

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self.cells(subject), WithinProducts(axis=self.axis)]

    def _range(self, subject: Subject) -> int:
        return self.fit_range or default_range(subject.top_frequency(self.axis))

    def rules(self, *groups: Group) -> WellRules:
        """The thresholds for fitting these groups. A contrast takes the shortest range of those with the axis."""
        subjects = [group.first for group in groups]
        seeing = [subject for subject in subjects if subject.sees(self.axis)] or subjects
        fit_range = min(*map(self._range, seeing), *(self.cells(s).displacements for s in subjects))
        min_pairs = self.min_pairs or max(s.defaults.min_pairs for group in groups for s in group.subjects)
        return WellRules(min_pairs, self.min_documents, fit_range, self.estimator)

    def condition(self, study: Study, group: Group) -> list[list[Cells]]:
        return [[Cells(**study.data(subject, self.cells(subject)))] for subject in group.subjects]

    def wells(self, study: Study, *groups: Group, bootstrap: bool = True, reach: int = 0, **other: Any) -> Wells:
        """Fits on the cells that the groups share, with any `other` values for the rules."""
        conditions, rules = [self.condition(study, group) for group in groups], replace(self.rules(*groups), **other)
        return Wells(conditions, rules, study.sampling(groups[0], bootstrap), reach)

    def have_wells(self, study: Study, *groups: Group) -> bool:
        """Each group's own fit at all its seeds decides, so that no comparison can say otherwise."""
        whole = (own for own in study.groups if own.key in {group.key for group in groups})
        return all(self.wells(study, group, bootstrap=False).status() == "ok" for group in whole)

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        return flags.without_graft_gaps(self._rows(study, groups, pairs), self.axis)

    def _rows(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for whole in groups:
            for group, single in pooled_and_single(whole):
                yield from (replace(row, single=single) for row in self._own_rows(study, group, not single))
            yield from self._sensitivity_rows(study, whole)
        for pair in pairs:
            yield from self._gap_rows(study, pair)
        yield from spread_rows(partial(self.wells, study), groups, pairs)
        for row in self.within.rows(study, groups, pairs):
            yield from (
                with_advice(row, self.resolve, row.quantity.removeprefix("gap")) if len(row.groups) > 1 else [row]
            )

    def contrast(self, study: Study, variant: ResultRow, baseline: ResultRow, arms: list[Group]) -> ResultRow:
        """U is compared on the cells and the range that all arms share. Separate ones would make a gap of their own."""
        if variant.quantity.endswith(BINNINGS):
            return super().contrast(study, variant, baseline, arms)
        if len({(arm.corpus, arm.first.context) for arm in arms}) > 1:
            return replace(variant, estimate=Estimate(), status="not_applicable", flags=(flags.NO_SHARED_CELLS,))
        depth: Depth = "u_min" if variant.quantity.endswith("u_min") else "u_star"
        has_wells = self.have_wells(study, *arms)
        estimate, status = self.wells(study, *arms).contrast([1, -1, -1, 1][: len(arms)], depth, has_wells)
        return replace(variant, estimate=estimate, status=status, flags=(flags.SHARED_CELLS,))

    def _own_rows(self, study: Study, group: Group, bootstrap: bool) -> Iterator[ResultRow]:
        rules, wells = self.rules(group), self.wells(study, group, bootstrap=bootstrap)
        reach = min(max(_SHOWN, rules.fit_range + 2), self.cells(group.first).displacements)
        whole = self.wells(study, group, bootstrap=bootstrap, reach=reach)
        yield from (ResultRow(group, "u", estimate, x=k) for k, estimate in whole.curve().items())
        depth, status = wells.contrast([1], "u_star")
        remarks = flags.of_depth(wells, whole, rules, self.within.comes_back(study, group))
        yield ResultRow(group, "u_star", depth, status=status, flags=remarks)
        lowest, measured = wells.contrast([1], "u_min")
        yield ResultRow(group, "u_min", lowest, status=measured, flags=flags.if_small(lowest))
        yield ResultRow(group, "location", wells.location(), status=status)
        if bootstrap and status != "unsupported":
            yield ResultRow(group, "draws_without_well", depth.blank(value=wells.draws_without_well()))

    def _sensitivity_rows(self, study: Study, group: Group) -> Iterator[ResultRow]:
        rules, other = self.rules(group), "linear" if self.estimator == "exact" else "exact"
        thresholds = sorted({max(1, round(rules.min_pairs * factor)) for factor in (0.25, 0.5, 1, 2, 4)})
        ranges = range(max(3, rules.fit_range - 2), min(rules.fit_range + 3, self.cells(group.first).displacements) + 1)
        variants: list[tuple[str, int | None, dict[str, Any]]] = [
            (f"u_star_{other}", None, {"estimator": other}),
            *(("u_star_by_min_pairs", n, {"min_pairs": n}) for n in thresholds),
            *(("u_star_by_fit_range", k, {"fit_range": k}) for k in ranges),
        ]
        for quantity, x, varied in variants:
            wells = self.wells(study, group, bootstrap=False, **varied)
            depth, status = wells.contrast([1], "u_star")
            yield ResultRow(group, quantity, depth, x, status)
            if x is None:
                yield from (ResultRow(group, f"u_{other}", estimate, k) for k, estimate in wells.curve().items())

    def _gap_rows(self, study: Study, pair: Pair) -> Iterator[ResultRow]:
        wells, remarks = self.wells(study, pair.model, pair.control), flags.control_flags(pair, self.axis)
        gap, status = wells.contrast([1, -1], "u_star", self.have_wells(study, pair.model, pair.control))
        row = ResultRow(pair, "gap", gap, status=status, flags=(flags.SHARED_CELLS,) * (status == "ok") + remarks)
        yield from with_advice(row, self.resolve)
        lowest, measured = wells.contrast([1, -1], "u_min")
        row = ResultRow(pair, "gap_u_min", lowest, status=measured, flags=(flags.SHARED_CELLS, *remarks))
        yield from [row] if status == "ok" else with_advice(row, self.resolve)

    def tables(self, findings: Findings) -> Iterable[Table]:
        return presentation.tables(findings)

    def figures(self, findings: Findings) -> Iterable[ReportFigure]:
        yield from presentation.within_figure(findings)
        yield from presentation.curve_figure(findings, self.estimator)
        yield from presentation.sensitivity_figure(findings)


class AnalysisOfWells(Analysis):
    """An analysis that fits wells, by the settings under `analysis.well` if that one is chosen too."""

    well: Well = Well()  # how its wells are measured and fitted

    def with_shared_settings(self, others: Iterable[Analysis]) -> Self:
        return self.model_copy(update={"well": next((a for a in others if isinstance(a, Well)), self.well)})

    @property
    def axis(self) -> str:
        return self.well.axis

    def why_not_applicable(self, subject: Subject) -> str | None:
        return self.well.why_not_applicable(subject)
