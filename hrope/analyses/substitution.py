"""How much worse does one trained model predict when it is fed other labels?"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from pydantic import PositiveInt

from hrope.analyses.loss import HeldOutLoss
from hrope.evaluation.analysis import AxisAnalysis
from hrope.evaluation.findings import Answer, Findings, answer, sign
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.rows import ResultRow, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table, estimate
from hrope.model.subject import Subject
from hrope.stats.intervals import Term

RULES = ("real", "periodic", "random", "constant")  # in the published order of their losses


class Substitution(AxisAnalysis):
    name = "substitution"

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

        for rule in RULES:
            yield from mean_rows(study, groups, f"loss_{rule}", partial(terms, {rule: 1}))
        for first, second in (*pairwise(RULES), ("real", "random"), ("real", "constant")):
            yield from mean_rows(study, groups, f"{second}_minus_{first}", partial(terms, {second: 1, first: -1}))

    def answers(self, findings: Findings) -> Iterator[Answer]:
        steps = [f"{second}_minus_{first}" for first, second in pairwise(RULES)]
        for found in findings.by_subject(*steps):
            signs = {sign(row) for row in found.values()}
            verdict = "No." if -1 in signs else "Yes." if signs == {1} else "Unresolved."
            evidence = ", ".join(f"{name.replace('_', ' ')} {estimate(row)}" for name, row in found.items())
            question = "Are the losses ordered real < periodic < random < constant labels, as published?"
            yield answer(question, found[steps[0]], verdict, evidence.capitalize())

    def tables(self, findings: Findings) -> Iterator[Table]:
        yield findings.table("substitution", "Loss under other labels", {f"loss_{rule}": rule for rule in RULES})
