"""How much worse does one trained model predict when it is fed other labels?"""

from collections.abc import Iterator
from functools import partial
from itertools import combinations, pairwise

from pydantic import PositiveInt

from hrope.analyses.loss import HeldOutLoss
from hrope.evaluation.analysis import NATS, AxisAnalysis
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.rows import Flag, ResultRow, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term

RULES = ("real", "periodic", "random", "constant")  # in the published order of their losses
_STEPS = "|".join(f"{second}_minus_{first}" for first, second in pairwise(RULES))
FIRST_WINDOWS = Flag("first_windows", "on the first {} window(s) of each document, so not on all the text of the loss")


class Substitution(AxisAnalysis):
    name = "substitution"
    title = "What happens when a trained model is fed other labels?"
    questions = (
        Question("Is the loss higher under random labels than under true ones?", "random_minus_real", "above"),
        Question("Is the loss higher under a constant label?", "constant_minus_real", "above", main=False),
        Question("Does the loss rise at each step of the published order of labels?", _STEPS, "above", main=False),
    )
    titles = {f"{b}_minus_{a}": f"{b} less {a.replace('real', 'true')}" for a, b in combinations(RULES, 2)}
    units, table = {"": NATS}, tuple(f"{rule}_minus_real" for rule in RULES[1:])

    windows: PositiveInt | None = 1  # of each document; None: all that max_windows allows

    def why_not_applicable(self, subject: Subject) -> str | None:
        if not subject.has_corpus:
            return super().why_not_applicable(subject)
        if not subject.sees(self.axis):
            return f"The model has no {self.axis} coordinate, so no labels change its loss."
        if self.axis not in subject.corpus.info.segment_axes:
            return f"The corpus has no real {self.axis} labels to feed."
        return None

    def _loss(self, subject: Subject, rule: str) -> HeldOutLoss:
        own = subject.description.settings.get(f"model.axes.{self.axis}.rule")
        return HeldOutLoss(rule=None if rule == own else (self.axis, rule), windows=self.windows)

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self._loss(subject, rule) for rule in RULES]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(factors: dict[str, int], subject: Subject) -> list[Term]:
            data = {rule: study.data(subject, self._loss(subject, rule)) for rule in factors}
            return [Term(data[rule]["nats"], data[rule]["tokens"], factor) for rule, factor in factors.items()]

        flags = (FIRST_WINDOWS(self.windows),) * bool(self.windows)
        for rule in RULES:
            yield from mean_rows(study, groups, f"loss_{rule}", partial(terms, {rule: 1}), flags=flags)
        for first, second in (*pairwise(RULES), ("real", "random"), ("real", "constant")):
            yield from mean_rows(study, groups, f"{second}_minus_{first}", partial(terms, {second: 1, first: -1}))
