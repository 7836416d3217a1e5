"""The rows of the within-query curve: by the labels that a model was fed, and by the true ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hrope.analyses.well.flags import TOO_FEW_DOCUMENTS, control_flags
from hrope.analyses.well.sums import WithinProducts
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays
from hrope.evaluation.rows import NOT_APPLICABLE, ResultRow, pooled_and_single
from hrope.evaluation.study import Study
from hrope.stats.shape import find_dip
from hrope.stats.within import DEPTH_RANGE, REACH, Products, WithinCurves

BINNINGS = ("within", "true")  # the endings of the quantities: by the model's own labels, and by the true ones
Condition = tuple[Group, Sequence[WithinProducts]]  # each seed's curve is the mean over these measurements


@dataclass(frozen=True)
class WithinFit:
    axis: str
    min_documents: int
    first_token: Literal["keep", "drop"]

    def products(self, arrays: Arrays, binning: str) -> Products:
        chosen = slice(None), int(self.first_token == "drop"), BINNINGS.index(binning)
        return Products(arrays["products"][chosen], arrays["pairs"][chosen])

    def in_order(self, group: Group) -> Condition:
        return group, [WithinProducts(axis=self.axis)]

    def curves(self, study: Study, conditions: list[Condition], binning: str, bootstrap: bool) -> WithinCurves:
        products = [
            [[self.products(study.data(subject, each), binning) for each in repeats] for subject in group.subjects]
            for group, repeats in conditions
        ]
        return WithinCurves(products, self.min_documents, study.sampling(conditions[0][0], bootstrap))

    def rows(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for binning in BINNINGS:
            for group, single in (part for whole in groups for part in pooled_and_single(whole)):
                curves = self.curves(study, [self.in_order(group)], binning, not single)
                for k, replicates in curves.curve_replicates().items():
                    yield ResultRow(group, f"u_{binning}", curves.resampling.estimate(replicates), k, single=single)
                flags = (TOO_FEW_DOCUMENTS(self.min_documents),) * (not curves.supported[:DEPTH_RANGE].all())
                yield ResultRow(group, f"depth_{binning}", curves.depth(), flags=flags, single=single)
            for pair in pairs:
                curves = self.curves(study, [self.in_order(pair.model), self.in_order(pair.control)], binning, True)
                row = ResultRow(pair, f"gap_{binning}", curves.depth([1, -1]), flags=control_flags(pair, self.axis))
                if binning == "true" and not pair.model.first.sees(self.axis):
                    why = NOT_APPLICABLE(f"the model has no {self.axis} coordinate")
                    row = replace(row, estimate=row.estimate.blank(), status="not_applicable", flags=(why,))
                yield row

    def comes_back(self, study: Study, group: Group) -> bool:
        """False if the curve has a significant dip that is not shown to end."""
        curves = self.curves(study, [self.in_order(group)], "within", False)
        dip = find_dip(curves.curve_replicates(), curves.resampling, near=REACH // 2)
        return not dip or dip.comes_back
