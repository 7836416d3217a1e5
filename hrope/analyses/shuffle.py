"""Does the well change when the paragraphs of a document are put in a random order?"""

from collections.abc import Iterator, Sequence
from typing import get_args

from pydantic import PositiveInt

from data_modules.base import derive_rng
from data_modules.heldout import HeldOutDocument
from data_modules.stream import TokenStream, join_paragraphs
from hrope.analyses.groups import Group, Pair
from hrope.analyses.measurement import Arrays, Measurement
from hrope.analyses.rows import Row, pooled_and_single
from hrope.analyses.study import Study
from hrope.analyses.subject import Subject
from hrope.analyses.well import UsesWell, WellCells
from hrope.stats.curves import Cells
from hrope.stats.well import Depth, Wells


def reorder(document: TokenStream, order: Sequence[int]) -> TokenStream:
    """The first `len(order)` paragraphs in that order, then any others."""
    paragraphs = document.paragraphs()
    return join_paragraphs([paragraphs[index] for index in order] + paragraphs[len(order) :])


class ShuffledCells(WellCells):
    """Shuffles the text that the well was measured on, so that both see the same tokens."""

    permutation: int

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        text = document.load()
        whole_paragraphs = len(text.paragraph_starts) - document.is_cut  # a paragraph cut short stays last
        order = derive_rng(subject.seed, "shuffle", document.name, self.permutation).permutation(whole_paragraphs)
        return self.measure_text(subject, reorder(text, order.tolist()), document.name)


class Shuffle(UsesWell):
    name = "shuffle"

    permutations: PositiveInt = 3

    def _shuffled(self, subject: Subject) -> list[ShuffledCells]:
        cells = self.well.cells(subject).model_dump()
        return [ShuffledCells(**cells, permutation=number) for number in range(self.permutations)]

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self.well.cells(subject), *self._shuffled(subject)]

    def _wells(self, study: Study, groups: list[Group], bootstrap: bool) -> Wells:
        """Per group two conditions: shuffled, then in order."""
        conditions = []
        for group in groups:
            shuffled = [[Cells(**study.data(s, cells)) for cells in self._shuffled(s)] for s in group.subjects]
            conditions += [shuffled, self.well.condition(study, group)]
        return Wells(conditions, self.well.rules(*groups), study.sampling(groups[0], bootstrap))

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        for whole in groups:
            for group, single in pooled_and_single(whole):
                wells = self._wells(study, [group], not single)
                for depth in get_args(Depth):
                    change, status = wells.contrast([1, -1], depth)
                    yield Row(group, f"{depth}_change", change, status=status, single=single)
        for pair in pairs:
            wells = self._wells(study, [pair.model, pair.control], True)
            for depth in get_args(Depth):
                gap, status = wells.contrast([1, -1, -1, 1], depth)
                yield Row(pair, f"{depth}_change_gap", gap, status=status)
