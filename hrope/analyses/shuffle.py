"""Does the well change when the paragraphs of a document are put in a random order?"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from data_modules.heldout import HeldOutDocument
from data_modules.store.stream import TokenStream, join_paragraphs
from hrope.analyses.common import control_flags
from hrope.analyses.well.fits import BINNINGS, AnalysisOfWells, WellCells, WithinProducts
from hrope.core.seeds import derive_rng
from hrope.core.settings import Count
from hrope.evaluation.attention import WindowMeasurement
from hrope.evaluation.groups import Group
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.rows import ResultRow, caveat, pooled_and_single
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.stats.well import Depth

GONE = caveat("gone", "there is no well once the paragraphs are shuffled")
_detail = partial(Question, yes="either side", main=False)


def reorder(document: TokenStream, order: Sequence[int]) -> TokenStream:
    """Put the first `len(order)` paragraphs in that order. Any others follow unchanged."""
    paragraphs = document.paragraphs()
    return join_paragraphs([paragraphs[index] for index in order] + paragraphs[len(order) :])


class _Shuffled(WindowMeasurement):
    """Shuffles the text that the well was measured on, so that both conditions have the same tokens."""

    permutation: int

    def shared_pass(self) -> Hashable:
        return _Shuffled, self.permutation

    def text(self, subject: Subject, document: HeldOutDocument) -> TokenStream:
        text = document.load()
        whole_paragraphs = len(text.paragraph_starts) - document.is_cut  # a paragraph cut short stays last
        order = derive_rng(subject.seed, "shuffle", document.name, self.permutation).permutation(whole_paragraphs)
        return reorder(text, order.tolist())


class ShuffledCells(_Shuffled, WellCells):
    """The sums of U on shuffled text."""


class ShuffledProducts(_Shuffled, WithinProducts):
    """The sums of W on shuffled text."""


class Shuffle(AnalysisOfWells):
    name = "shuffle"
    title = "What does shuffling the paragraphs do?"
    questions = (
        Question("Does shuffling the paragraphs move the depth?", "depth_within_change", "either side"),
        _detail("Does a shuffle move the depth unlike the control's?", "depth_within_change_gap"),
        _detail("Does a shuffle move U*?", "u_star_change", fallback="u_min_change"),
        _detail("Does a shuffle move U* unlike the control's?", "u_star_change_gap", fallback="u_min_change_gap"),
    )
    titles = {
        "depth_within_change": "effect of shuffling on depth",
        "u_star_change": "effect of shuffling on U*",
        "u_min_change": "effect of shuffling on the lowest U",
    }
    table = tuple(titles)
    main = ("depth_within_change",)
    effects = (*main, "u_min_change")
    compared = "depth_.*"  # the changes of U would need cells that the variants share
    terms = {"Shuffling": "Each document's paragraphs are put in a random order. The effect is how a value changes."}

    permutations: Count = 3  # random orders of each document, whose depths are averaged

    def _conditions(self, in_order: Measurement) -> list[list[Measurement]]:
        """Return the two conditions of each fit: the shuffled texts, and the text in order."""
        kind = ShuffledCells if isinstance(in_order, WellCells) else ShuffledProducts
        return [[kind(**in_order.model_dump(), permutation=number) for number in range(self.permutations)], [in_order]]

    def measurements(self, subject: Subject) -> list[Measurement]:
        in_order = self.well.measurements(subject)
        return in_order + [shuffled for measurement in in_order for shuffled in self._conditions(measurement)[0]]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        rows = []
        for group, single in pooled_and_single(study.groups):
            rows += [replace(row, single=single) for row in self._changes(study, group, bootstrap=not single)]
        for pair in study.pairs:
            for row in self._changes(study, pair.model, pair.control, bootstrap=True):
                flags = control_flags(pair, self.axis) + row.flags
                rows.append(replace(row, about=pair, quantity=f"{row.quantity}_gap", flags=flags))
        return self.well.without_graft_gaps(rows)

    def _changes(self, study: Study, *arms: Group, bootstrap: bool) -> Iterator[ResultRow]:
        """Give each shuffled depth less the depth in order; with two arms, the first's change less the second's."""
        fit = partial(self.well.wells, study, conditions=self._conditions)
        wells = fit(*arms, bootstrap=bootstrap)
        had_wells = self.well.have_wells(study, *arms)
        gone = had_wells and any(fit(arm, bootstrap=False).status() == "no_well" for arm in arms)
        for depth in get_args(Depth):
            change, status = wells.contrast(depth, had_wells and not gone)
            yield ResultRow(arms[0], f"{depth}_change", change, status=status, flags=(GONE,) if gone else ())
        for binning in BINNINGS:
            curves = self.well.curves(study, binning, *arms, bootstrap=bootstrap, conditions=self._conditions)
            yield ResultRow(arms[0], f"depth_{binning}_change", curves.depth())
