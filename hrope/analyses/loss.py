"""The loss on held-out text: with a model's own labels (`loss`), and with other labels fed (`substitution`)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from hrope.analyses.common import FirstWindows, control_flags, rule_of
from hrope.evaluation.analysis import NATS, Analysis, AxisAnalysis
from hrope.evaluation.attention import WindowOutputs
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.rows import Flag, ResultRow, caveat, gap_row, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import Question, gap_question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term

LOOK_AHEAD = caveat("look_ahead", "this corpus was cut by an earlier sentence splitter, which looked a word ahead")
FIRST_WINDOWS = Flag("first_windows", "on the first {} window(s) of each document, so not on all the text of the loss")
RULES = ("real", "periodic", "random", "constant")  # the label rules, in the published order of their losses
_STEPS = "|".join(f"{second}_minus_{first}" for first, second in pairwise(RULES))


class HeldOutLoss(FirstWindows):
    """Each document's summed loss, and the tokens and bytes that were predicted."""

    reads_short_windows = True

    rule: tuple[str, str] | None = None  # an axis, and the label rule to feed it in place of the model's own
    short_windows: bool = True  # part of the key, so that losses stored without short windows are not reused

    def label_rule(self) -> tuple[str, str] | None:
        return self.rule

    def needs(self, subject: Subject) -> Literal["losses"]:
        return "losses"

    def zeros(self, subject: Subject) -> Arrays:
        return dict.fromkeys(("nats", "tokens", "bytes"), np.zeros(()))

    def read(self, subject: Subject, outputs: WindowOutputs) -> Arrays:
        return {
            "nats": outputs.losses.sum().numpy(),
            "tokens": np.array(len(outputs.losses)),
            "bytes": outputs.sizes[1:].sum(),
        }


class Loss(Analysis):
    name = "loss"
    title = "How well does each model predict held-out text?"
    questions = (gap_question("Does the model predict better than its control?", "loss", "below"),)
    titles = {"loss": "loss", "bits_per_byte": "loss by bytes"}
    units = {"loss": NATS, "bits": "bits a byte"}
    main = ("loss", "loss_gap")
    compared = "bits_per_byte"
    table = ("loss", "perplexity", "bits_per_byte")
    terms = {"Loss": "The cross-entropy on held-out text, in nats a token. Lower is better."}

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [HeldOutLoss()]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        def terms(subject: Subject, per: str = "tokens", factor: float = 1) -> list[Term]:
            data = study.data(subject, HeldOutLoss())
            return [Term(data["nats"], data[per], factor)]

        in_nats = ("value", "low", "high", "boot_low", "boot_high")
        for row in mean_rows(study, "loss", terms):
            yield row
            perplexity = replace(row.estimate, **{key: np.exp(getattr(row.estimate, key)) for key in in_nats})
            yield replace(row, quantity="perplexity", estimate=perplexity)
        yield from mean_rows(study, "bits_per_byte", partial(terms, per="bytes", factor=1 / math.log(2)))
        for pair in study.pairs:
            flags = control_flags(pair)
            if pair.model.first.corpus.encoder.looks_ahead:
                flags += (LOOK_AHEAD,)
            yield gap_row(study, pair, "loss", terms, *flags)


class Substitution(AxisAnalysis):
    name = "substitution"
    title = "What happens when a trained model is fed other labels?"
    questions = (
        Question("Is the loss higher under random labels than under true ones?", "random_minus_real", "above"),
        Question("Is the loss higher under a constant label?", "constant_minus_real", "above", main=False),
        Question("Does the loss rise at each step of the published order of labels?", _STEPS, "above", main=False),
    )
    titles = {
        f"{second}_minus_{first}": f"{second} less {first.replace('real', 'true')}"
        for first, second in combinations(RULES, 2)
    }
    units = {"": NATS}
    table = ("periodic_minus_real", "random_minus_real", "constant_minus_real")

    windows: PositiveInt | None = 1  # of each document; None: all that max_windows allows

    def why_not_applicable(self, subject: Subject) -> str | None:
        if not subject.sees(self.axis):
            return f"The model has no {self.axis} coordinate, so no labels change its loss."
        if self.axis not in subject.corpus.info.segment_axes:
            return f"The corpus has no real {self.axis} labels to feed."
        return None

    def _loss(self, subject: Subject, rule: str) -> HeldOutLoss:
        is_own = rule == rule_of(subject, self.axis)
        return HeldOutLoss(rule=None if is_own else (self.axis, rule), windows=self.windows)

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [self._loss(subject, rule) for rule in RULES]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        def loss(rule: str, subject: Subject) -> list[Term]:
            data = study.data(subject, self._loss(subject, rule))
            return [Term(data["nats"], data["tokens"])]

        def rise(first: str, second: str, subject: Subject) -> list[Term]:
            return [*loss(second, subject), -loss(first, subject)[0]]

        flags = (FIRST_WINDOWS(self.windows),) if self.windows else ()
        for rule in RULES:
            yield from mean_rows(study, f"loss_{rule}", partial(loss, rule), flags=flags)
        for first, second in (*pairwise(RULES), ("real", "random"), ("real", "constant")):
            yield from mean_rows(study, f"{second}_minus_{first}", partial(rise, first, second))
