"""Does the well change when the paragraphs of a document are put in a random order?"""

from collections.abc import Iterator, Sequence
from typing import get_args

from data_modules.heldout import HeldOutDocument
from data_modules.store.stream import TokenStream, join_paragraphs
from hrope.analyses.well import AnalysisOfWells, WellCells
from hrope.analyses.well.presentation import best_depth
from hrope.core.seeds import derive_rng
from hrope.core.settings import Count
from hrope.evaluation.findings import Answer, Findings, Table, answer, estimate, verdict_by_sign
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.rows import ResultRow, pooled_and_single
from hrope.evaluation.study import Study
from hrope.model.subject import Subject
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


class Shuffle(AnalysisOfWells):
    name = "shuffle"
    gaps = {"u_star_change_gap": "shuffle, U*", "u_min_change_gap": "shuffle, lowest U"}
    effects = {"u_min_change": "Shuffle: change of the lowest U"}

    permutations: Count = 3  # random orders of each document, whose depths are averaged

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

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for whole in groups:
            for group, single in pooled_and_single(whole):
                wells = self._wells(study, [group], not single)
                for depth in get_args(Depth):
                    change, status = wells.contrast([1, -1], depth)
                    yield ResultRow(group, f"{depth}_change", change, status=status, single=single)
        for pair in pairs:
            wells = self._wells(study, [pair.model, pair.control], True)
            for depth in get_args(Depth):
                gap, status = wells.contrast([1, -1, -1, 1], depth)
                yield ResultRow(pair, f"{depth}_change_gap", gap, status=status)

    def answers(self, findings: Findings) -> Iterator[Answer]:
        wordings = {
            "change": ("Yes, it falls.", "Yes, it rises.", "The change of {} is {}"),
            "change_gap": (
                "The change is below the control's.",
                "The change is above the control's.",
                "The changes of {} differ by {}",
            ),
        }
        for ending, (below, above, evidence) in wordings.items():
            for found in findings.by_subject(f"u_star_{ending}", f"u_min_{ending}"):
                row, name = best_depth(found, f"u_star_{ending}", f"u_min_{ending}")
                question = "Does shuffling the paragraphs move the depth?"
                yield answer(question, row, verdict_by_sign(row, below, above), evidence.format(name, estimate(row)))

    def tables(self, findings: Findings) -> Iterator[Table]:
        columns = {"u_star_change": "of U*", "u_min_change": "of the lowest U"}
        yield findings.table("shuffle", "Change under a paragraph shuffle", columns, signed=columns)
