"""Does the well change when the paragraphs of a document are put in a random order?"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from data_modules.heldout import HeldOutDocument
from data_modules.store.stream import TokenStream, join_paragraphs
from hrope.analyses.well import AnalysisOfWells
from hrope.analyses.well.flags import control_flags, without_graft_gaps
from hrope.analyses.well.presentation import TITLES
from hrope.analyses.well.sums import WellCells, WithinProducts
from hrope.analyses.well.within import BINNINGS
from hrope.core.seeds import derive_rng
from hrope.core.settings import Count
from hrope.evaluation.analysis import LOG_ATTENTION
from hrope.evaluation.attention import WindowMeasurement
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.rows import ResultRow, caveat, pooled_and_single
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.stats.curves import Cells
from hrope.stats.well import Depth, Wells

GONE = caveat("gone", "there is no well once the paragraphs are shuffled")
_detail = partial(Question, yes="either side", main=False)


def reorder(document: TokenStream, order: Sequence[int]) -> TokenStream:
    """The first `len(order)` paragraphs in that order, then any others."""
    paragraphs = document.paragraphs()
    return join_paragraphs([paragraphs[index] for index in order] + paragraphs[len(order) :])


class _Shuffled(WindowMeasurement):
    """Shuffles the text that the well was measured on, so that both see the same tokens."""

    permutation: int

    def shared_pass(self) -> Hashable:
        return _Shuffled, self.permutation

    def text(self, subject: Subject, document: HeldOutDocument) -> TokenStream:
        text = document.load()
        whole_paragraphs = len(text.paragraph_starts) - document.is_cut  # a paragraph cut short stays last
        order = derive_rng(subject.seed, "shuffle", document.name, self.permutation).permutation(whole_paragraphs)
        return reorder(text, order.tolist())


class ShuffledCells(_Shuffled, WellCells):
    pass


class ShuffledProducts(_Shuffled, WithinProducts):
    pass


class Shuffle(AnalysisOfWells):
    name = "shuffle"
    title = "What does shuffling the paragraphs do?"
    questions = (
        Question("Does shuffling the paragraphs move the depth?", "depth_within_change", "either side"),
        _detail("Does a shuffle move the depth unlike the control's?", "depth_within_change_gap"),
        _detail("Does a shuffle move U*?", "u_star_change", fallback="u_min_change"),
        _detail("Does a shuffle move U* unlike the control's?", "u_star_change_gap", fallback="u_min_change_gap"),
    )
    titles = {f"{name}_change": f"shift of {TITLES[name]}" for name in ("depth_within", "u_star", "u_min")}
    units, table = {"": LOG_ATTENTION}, tuple(titles)
    main, effects = ("depth_within_change",), ("depth_within_change", "u_min_change")
    compared = "depth_.*"  # the changes of U would need cells that the variants share
    terms = {"Shift": "How much a value changes when each document's paragraphs are put in a random order."}

    permutations: Count = 3  # random orders of each document, whose depths are averaged

    def _shuffled(self, subject: Subject) -> list[ShuffledCells]:
        cells = self.well.cells(subject).model_dump()
        return [ShuffledCells(**cells, permutation=number) for number in range(self.permutations)]

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [*self.well.measurements(subject), *self._shuffled(subject), *self._products()]

    def _products(self) -> list[ShuffledProducts]:
        return [ShuffledProducts(axis=self.axis, permutation=number) for number in range(self.permutations)]

    def _wells(self, study: Study, groups: list[Group], bootstrap: bool) -> Wells:
        """Per group two conditions: shuffled, then in order."""
        conditions = []
        for group in groups:
            shuffled = [[Cells(**study.data(s, cells)) for cells in self._shuffled(s)] for s in group.subjects]
            conditions += [shuffled, self.well.condition(study, group)]
        return Wells(conditions, self.well.rules(*groups), study.sampling(groups[0], bootstrap))

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for group, single in (part for whole in groups for part in pooled_and_single(whole)):
            yield from (replace(row, single=single) for row in self._changes(study, group, not single))
        for pair in pairs:
            yield from without_graft_gaps(self._changes(study, pair, True), self.axis)

    def _changes(self, study: Study, about: Group | Pair, bootstrap: bool) -> Iterator[ResultRow]:
        """Shuffled less in order; for a pair, the model's change less the control's."""
        arms = [about.model, about.control] if isinstance(about, Pair) else [about]
        factors, ending = ([1, -1, -1, 1], "change_gap") if isinstance(about, Pair) else ([1, -1], "change")
        wells = self._wells(study, arms, bootstrap)
        flags = control_flags(about, self.axis) if isinstance(about, Pair) else ()
        in_order = self.well.have_wells(study, *arms)
        gone = in_order and any(self._wells(study, [arm], False).status() == "no_well" for arm in arms)
        for depth in get_args(Depth):
            change, status = wells.contrast(factors, depth, has_wells=in_order and not gone)
            yield ResultRow(about, f"{depth}_{ending}", change, status=status, flags=flags + (GONE,) * gone)
        conditions = [each for arm in arms for each in ((arm, self._products()), self.well.within.in_order(arm))]
        for binning in BINNINGS:
            curves = self.well.within.curves(study, conditions, binning, bootstrap)
            yield ResultRow(about, f"depth_{binning}_{ending}", curves.depth(factors), flags=flags)
