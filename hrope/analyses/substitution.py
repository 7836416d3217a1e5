"""How much worse does one trained model predict when it is fed other labels?"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from pydantic import PositiveInt

from hrope.analyses.groups import Group, Pair
from hrope.analyses.loss import HeldOutLoss
from hrope.analyses.measurement import Measurement
from hrope.analyses.rows import Row, mean_rows
from hrope.analyses.study import AxisAnalysis, Study
from hrope.analyses.subject import Subject
from hrope.stats.means import Term

RULES = ("real", "periodic", "random", "constant")  # in the published order of their losses


class Substitution(AxisAnalysis):
    name = "substitution"

    windows: PositiveInt | None = 1

    def obstacle(self, subject: Subject) -> str | None:
        if not subject.sees(self.axis):
            return f"The model has no {self.axis} coordinate, so no labels change its loss."
        if self.axis not in ("paragraph", "sentence", *subject.corpus.info.axes):
            return f"The corpus has no real {self.axis} labels to feed."
        return None

    def _loss(self, subject: Subject, rule: str) -> HeldOutLoss:
        own = subject.description.settings.get(f"model.axes.{self.axis}.rule")
        return HeldOutLoss(rule=None if rule == own else (self.axis, rule), windows=self.windows)

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self._loss(subject, rule) for rule in RULES]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        def terms(factors: dict[str, int], subject: Subject) -> list[Term]:
            data = {rule: study.data(subject, self._loss(subject, rule)) for rule in factors}
            return [Term(data[rule]["nats"], data[rule]["tokens"], factor) for rule, factor in factors.items()]

        for rule in RULES:
            yield from mean_rows(study, groups, f"loss_{rule}", partial(terms, {rule: 1}))
        for first, second in (*pairwise(RULES), ("real", "random"), ("real", "constant")):
            yield from mean_rows(study, groups, f"{second}_minus_{first}", partial(terms, {second: 1, first: -1}))
