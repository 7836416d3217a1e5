"""Does attention dip some paragraphs away, at equal token distance? And deeper than in the control?"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from data_modules.base import HropeError
from data_modules.heldout import HeldOutDocument
from data_modules.stream import TokenStream
from hrope.analyses.attention import CellSums, labels_of, log_mean_attention
from hrope.analyses.groups import Group, Pair, partition
from hrope.analyses.measurement import Arrays, Measurement, PerDocument, windows_of
from hrope.analyses.rows import Row, pooled_and_single
from hrope.analyses.study import Analysis, AxisAnalysis, Study
from hrope.analyses.subject import Subject
from hrope.stats.curves import Cells
from hrope.stats.intervals import Estimate, shortfall
from hrope.stats.spread import range_ratio, value_range
from hrope.stats.well import SMALL_DEPTH, Depth, Status, WellRules, Wells, default_range

_SHOWN = 12
_MEASURED = 16


class WellCells(PerDocument):
    axis: str
    displacements: int

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        return self.measure_text(subject, document.load(), document.name)

    def measure_text(self, subject: Subject, text: TokenStream, name: str) -> Arrays:
        cells = CellSums(subject.context, self.displacements, subject.device)
        for window in windows_of(subject, text, name):
            cells.open_window(labels_of(subject, window, self.axis))
            cells.add(log_mean_attention(subject.attention_by_layer(window.tokens, window.coords[None])))
        sums, counts = cells.arrays()
        return {"sums": sums[0].astype(np.float32), "counts": counts}


class Well(AxisAnalysis):
    name = "well"

    min_pairs: PositiveInt | None = None
    min_documents: PositiveInt = 10
    fit_range: Annotated[int, Field(ge=3)] | None = None
    estimator: Literal["exact", "linear"] = "exact"
    displacements: Annotated[int, Field(ge=3)] | None = None
    resolve: PositiveFloat = 0.05

    def cells(self, subject: Subject) -> WellCells:
        measured = self.displacements or max(_MEASURED, default_range(subject.top_frequency(self.axis)))
        if self._range(subject) > measured:
            raise HropeError(
                f"A fit over {self._range(subject)} displacements needs more than the {measured} that are "
                f"measured. Set analysis.well.displacements={self._range(subject)}, or lower fit_range."
            )
        return WellCells(axis=self.axis, displacements=measured)

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self.cells(subject)]

    def _range(self, subject: Subject) -> int:
        return self.fit_range or default_range(subject.top_frequency(self.axis))

    def rules(self, *groups: Group) -> WellRules:
        """A contrast takes the shortest range among the models that have the coordinate."""
        subjects = [group.first for group in groups]
        seeing = [subject for subject in subjects if subject.sees(self.axis)] or subjects
        fit_range = min(*map(self._range, seeing), *(self.cells(s).displacements for s in subjects))
        min_pairs = self.min_pairs or max(s.defaults.min_pairs for group in groups for s in group.subjects)
        return WellRules(min_pairs, self.min_documents, fit_range, self.estimator)

    def condition(self, study: Study, group: Group) -> list[list[Cells]]:
        return [[Cells(**study.data(subject, self.cells(subject)))] for subject in group.subjects]

    def wells(self, study: Study, *groups: Group, bootstrap: bool = True) -> Wells:
        conditions = [self.condition(study, group) for group in groups]
        return Wells(conditions, self.rules(*groups), study.sampling(groups[0], bootstrap))

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        for whole in groups:
            for group, single in pooled_and_single(whole):
                yield from (replace(row, single=single) for row in self._own_rows(study, group, not single))
            yield from self._sensitivity_rows(study, whole)
        compared = [(pair, self.wells(study, pair.model, pair.control)) for pair in pairs]
        for pair, wells in compared:
            yield from self._gap_rows(pair, wells)
        yield from self._spread_rows(study, groups, compared)

    def _own_rows(self, study: Study, group: Group, bootstrap: bool) -> Iterator[Row]:
        condition, rules, sampling = (
            self.condition(study, group),
            self.rules(group),
            study.sampling(group, bootstrap),
        )
        reach = min(max(_SHOWN, rules.fit_range + 2), self.cells(group.first).displacements)
        for k, estimate in Wells([condition], rules, sampling, reach).curve().items():
            yield Row(group, "u", estimate, x=k)
        wells = Wells([condition], rules, sampling)
        depth, status = wells.contrast([1], "u_star")
        yield Row(group, "u_star", depth, status=status, note=_explain(wells, rules, depth, status))
        lowest, measured = wells.contrast([1], "u_min")
        yield Row(group, "u_min", lowest, status=measured, note=_small(lowest))
        yield Row(group, "location", wells.location(), status=status)
        if bootstrap and status != "unsupported":
            yield Row(group, "draws_without_well", replace(depth.blank(), value=wells.draws_without_well()))

    def _sensitivity_rows(self, study: Study, group: Group) -> Iterator[Row]:
        condition, rules, sampling = (
            self.condition(study, group),
            self.rules(group),
            study.sampling(group, False),
        )
        other: Literal["exact", "linear"] = "linear" if self.estimator == "exact" else "exact"
        thresholds = sorted({max(1, round(rules.min_pairs * factor)) for factor in (0.25, 0.5, 1, 2, 4)})
        ranges = range(max(3, rules.fit_range - 2), min(rules.fit_range + 3, self.cells(group.first).displacements) + 1)
        variants = [
            (f"u_star_{other}", None, replace(rules, estimator=other)),
            *(("u_star_by_min_pairs", n, replace(rules, min_pairs=n)) for n in thresholds),
            *(("u_star_by_fit_range", k, replace(rules, fit_range=k)) for k in ranges),
        ]
        for quantity, x, varied in variants:
            wells = Wells([condition], varied, sampling)
            depth, status = wells.contrast([1], "u_star")
            yield Row(group, quantity, depth, x, status)
            if x is None:
                yield from (Row(group, f"u_{other}", estimate, k) for k, estimate in wells.curve().items())

    def _gap_rows(self, pair: Pair, wells: Wells) -> Iterator[Row]:
        gap, status = wells.contrast([1, -1], "u_star")
        lowest, measured = wells.contrast([1, -1], "u_min")
        shared = f"on the shared cells of k = {', '.join(str(k + 1) for k in wells.fitted) or 'none'}"
        yield Row(pair, "gap", gap, status=status, note=shared)
        yield Row(pair, "gap_u_min", lowest, status=measured, note=shared)
        best = gap if status == "ok" else lowest
        if measured == "ok" and not best.resolved and best.high > best.low:
            need = shortfall(best, self.resolve)
            note = (
                f"limited by {need.limited_by}" if best.n_seeds > 1 else "one seed: the spread between seeds is unknown"
            )
            for quantity, more in (("more_documents", need.more_documents), ("more_seeds", need.more_seeds)):
                unknown = quantity == "more_seeds" and best.n_seeds == 1
                yield Row(
                    pair,
                    quantity,
                    replace(best.blank(), value=np.nan if unknown else more),
                    self.resolve,
                    note=note,
                )

    def _spread_rows(self, study: Study, groups: list[Group], compared: list[tuple[Pair, Wells]]) -> Iterator[Row]:
        for family in partition(groups, lambda group: group.label):
            if seeds := _common_seeds(family):
                wells = [self.wells(study, group.at_seeds(seeds)) for group in family]
                depth, suffix = _comparable_depth(wells, 1)
                estimate = value_range([w.resampling for w in wells], [w.replicates(0, depth) for w in wells])
                yield Row(_across(family), "spread" + suffix, estimate)
        for entries in partition(compared, lambda entry: (entry[0].model.label, entry[0].control.label)):
            pairs = [pair for pair, _ in entries]
            if seeds := _common_seeds([pair.model for pair in pairs]):
                wells = [
                    self.wells(study, p.model.at_seeds(seeds), p.control.at_seeds(seeds), bootstrap=False)
                    for p in pairs
                ]
                depth, suffix = _comparable_depth(wells, 2)
                tops, bottoms = ([w.replicates(condition, depth) for w in wells] for condition in range(2))
                caveat = next((pair.caveat for pair in pairs if pair.caveat), "")
                about = Pair(_across([p.model for p in pairs]), _across([p.control for p in pairs]), caveat)
                yield Row(about, "spread_ratio" + suffix, range_ratio([w.resampling for w in wells], tops, bottoms))


class UsesWell(Analysis):
    """An analysis that fits wells, by the settings under `analysis.well` if that one is chosen too."""

    well: Well = Well()

    def beside(self, others: Iterable[Analysis]) -> Self:
        return self.model_copy(update={"well": next((a for a in others if isinstance(a, Well)), self.well)})

    @property
    def axis(self) -> str:
        return self.well.axis

    def obstacle(self, subject: Subject) -> str | None:
        return self.well.obstacle(subject)


def _common_seeds(family: list[Group]) -> set[int]:
    return set.intersection(*(group.seeds for group in family)) if len(family) > 1 else set()


def _across(family: list[Group]) -> Group:
    return replace(family[0], corpus=" / ".join(group.corpus for group in family))


def _comparable_depth(wells: list[Wells], conditions: int) -> tuple[Depth, str]:
    """U* if every corpus has a well; else the lowest measured U, and the suffix that says so."""
    everywhere = all(w.status(condition) == "ok" for w in wells for condition in range(conditions))
    return ("u_star", "") if everywhere else ("u_min", "_u_min")


def _small(depth: Estimate) -> str:
    return "small enough to be an artefact of window position" if abs(depth.value) < SMALL_DEPTH else ""


def _explain(wells: Wells, rules: WellRules, depth: Estimate, status: Status) -> str:
    if status == "unsupported":
        return (
            f"{len(wells.fitted)} of the displacements 1 to {rules.fit_range} have {rules.min_pairs} pairs from "
            f"{rules.min_documents} documents at a distance where displacement 0 has too; a fit needs 3"
        )
    if status == "no_well":
        return "the parabola has no minimum inside the range, or its depth's interval reaches 0"
    return _small(depth)
