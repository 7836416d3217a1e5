"""How well does each model predict held-out text?"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from hrope.analyses.well.flags import control_flags
from hrope.evaluation.analysis import NATS, Analysis
from hrope.evaluation.attention import WindowMeasurement, WindowOutputs
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.rows import ResultRow, caveat, gap_rows, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.verdicts import gap_question
from hrope.model.subject import Subject
from hrope.stats.intervals import Term

LOOK_AHEAD = caveat("look_ahead", "this corpus was cut by an earlier sentence splitter, which looked a word ahead")


class HeldOutLoss(WindowMeasurement):
    rule: tuple[str, str] | None = None  # an axis, and the label rule to feed it in place of the model's own
    windows: int | None = None
    short_windows: bool = True  # part of the key, so that losses stored without them are not reused

    def reads_short_windows(self) -> bool:
        return self.short_windows

    def label_rule(self) -> tuple[str, str] | None:
        return self.rule

    def reads(self, number: int) -> bool:
        return self.windows is None or number < self.windows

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
    main, compared, table = ("loss", "loss_gap"), "bits_per_byte", ("loss", "perplexity", "bits_per_byte")
    terms = {"Loss": "The cross-entropy on held-out text, in nats a token. Lower is better."}

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [HeldOutLoss()]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def nats_per_token(subject: Subject) -> list[Term]:
            data = study.data(subject, HeldOutLoss())
            return [Term(data["nats"], data["tokens"])]

        def bits_per_byte(subject: Subject) -> list[Term]:
            data = study.data(subject, HeldOutLoss())
            return [Term(data["nats"], data["bytes"], 1 / math.log(2))]

        for row in mean_rows(study, groups, "loss", nats_per_token):
            yield row
            ends = {
                key: np.exp(getattr(row.estimate, key)) for key in ("value", "low", "high", "boot_low", "boot_high")
            }
            yield replace(row, quantity="perplexity", estimate=replace(row.estimate, **ends))
        yield from mean_rows(study, groups, "bits_per_byte", bits_per_byte)
        for pair in pairs:
            flags = control_flags(pair, "paragraph") + (LOOK_AHEAD,) * pair.model.first.corpus.encoder.looks_ahead
            yield from gap_rows(study, [pair], "loss_gap", nats_per_token, *flags)
