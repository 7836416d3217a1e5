"""The rows of the results table, and the common ways in which an analysis makes them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import pandas as pd

from hrope.evaluation.groups import Comparison, Group, Pair, in_words
from hrope.evaluation.study import Study
from hrope.model.subject import Subject
from hrope.stats.intervals import Estimate, Term, across_seeds, estimate_terms

COLUMNS = (
    "analysis", "corpus", "model", "run", "step", "quantity", "x", "value", "ci_low", "ci_high",
    "n_documents", "n_seeds", "status", "control", "axis", "layer", "interval", "boot_low", "boot_high",
    "split", "note", "variant", "baseline", "unit", "question", "verdict", "p_value", "p_holm",
)  # fmt: skip
_INTEGERS = "step", "n_documents", "n_seeds", "layer"
_FLOATS = "x", "value", "ci_low", "ci_high", "boot_low", "boot_high", "p_value", "p_holm"


def as_frame(records: Iterable[dict[str, object]]) -> pd.DataFrame:
    """A table with the `COLUMNS` of results.csv, blank where a record lacks one, and then the records' other keys."""
    types = dict.fromkeys(_INTEGERS, "Int64") | dict.fromkeys(_FLOATS, "float64")
    blank = {column: math.nan if column in types else "" for column in COLUMNS}
    filled = [blank | record for record in records]
    return pd.DataFrame(filled, columns=None if filled else COLUMNS).astype(types)


@dataclass(frozen=True)
class Flag:
    """A remark on a result. Code tells flags apart by `kind` alone, so a sentence can be reworded freely."""

    kind: str
    sentence: str = field(compare=False)  # with a {} for each value, until the flag is called
    is_caveat: bool = field(default=False, compare=False)  # whether the remark is repeated beside a verdict

    def __call__(self, *values: object) -> "Flag":
        """This flag, with values filled into its sentence."""
        return replace(self, sentence=self.sentence.format(*values))

    def __str__(self) -> str:
        return self.sentence


caveat = partial(Flag, is_caveat=True)

NOT_MATCHED = caveat("not_matched", "not matched: they differ in {}")
NOT_APPLICABLE = Flag("not_applicable", "{}")
FEWER_SEEDS = caveat("fewer_seeds", "only at the seeds that both sides have")
OTHER_TEXT = caveat("other_text", "the variants are measured on different texts or tokens")
OF_THE_RUN = caveat("of_the_run", "{}")
OF_THE_SEARCH = caveat("of_the_search", "{}")


@dataclass(frozen=True)
class ResultRow:
    """An estimate about a group or about a pair. A group without a label stands for its corpus, and not for a model."""

    about: Group | Pair
    quantity: str
    estimate: Estimate
    x: float | None = None  # the point of a curve
    status: str | None = None  # by default "ok", or "unsupported" if there is no value
    flags: tuple[Flag, ...] = ()
    single: bool = False  # whether the row is about the group's one run, and not a mean over seeds
    layer: int | None = None
    axis: str | None = None  # by default the analysis's own
    # A contrast under `compare=` also has these three, and a slope has the second.
    comparison: Comparison | None = None
    baseline_value: float = math.nan  # the baseline's own estimate, or the mean of the gaps in a slope
    arms: tuple[Group, ...] = ()  # the variant's groups and then the baseline's: four in the contrast of a gap

    @property
    def groups(self) -> list[Group]:
        """The model's group, and then its control's if the row is about a pair."""
        return [self.about.model, self.about.control] if isinstance(self.about, Pair) else [self.about]

    def withheld(self, why: Flag) -> "ResultRow":
        """This row without its value, and with the reason."""
        return replace(self, estimate=self.estimate.blank(), status="not_applicable", flags=(why,))

    def _all_flags(self, study: Study) -> tuple[Flag, ...]:
        """The row's own flags, among those of its pair, its runs and their searches."""
        flags = list(self.flags)
        if isinstance(self.about, Pair):
            if self.about.mismatches:
                flags.insert(0, NOT_MATCHED(in_words(self.about.mismatches)))
            if any(own.key == whole.key and own.seeds < whole.seeds for own in self.groups for whole in study.groups):
                flags.append(FEWER_SEEDS)
        of_runs = [text for group in self.groups if group.label for run in group.subjects for text in run.caveats()]
        of_searches = study.search_caveats([*self.groups, *self.arms])
        return *flags, *map(OF_THE_RUN, dict.fromkeys(of_runs)), *map(OF_THE_SEARCH, of_searches)

    def _interval(self, study: Study) -> str:
        """What the interval covers."""
        if math.isnan(self.estimate.low):
            return ""
        covered = "documents and seeds" if self.estimate.n_seeds > 1 else "documents only"
        if not self.estimate.n_documents:
            covered = "seeds only"
        return f"{covered} (optimistic: few sources)" if self.groups[0].corpus in study.optimistic else covered

    def record(self, study: Study) -> dict[str, object]:
        """The row's columns of results.csv, and further columns by which the verdict and the report decide."""
        group = self.groups[0]
        control = self.groups[1] if len(self.groups) > 1 else None
        model = group.first
        estimate = self.estimate
        comparison = self.comparison
        flags = self._all_flags(study)
        status = self.status or ("unsupported" if math.isnan(estimate.value) else "ok")
        interval = self._interval(study)
        steps = {run.step for run in group.subjects}
        seeds = (estimate.n_seeds or len(group.seeds)) if group.label else None
        keys = [arm.key for arm in self.arms or self.groups]
        return {
            "corpus": group.corpus,
            "model": group.label,
            "run": model.name if self.single else "",
            "step": model.step if len(steps) == 1 and group.label else None,
            "quantity": self.quantity,
            "x": self.x,
            "value": estimate.value,
            "ci_low": estimate.low,
            "ci_high": estimate.high,
            "boot_low": estimate.boot_low,
            "boot_high": estimate.boot_high,
            "n_documents": estimate.n_documents or None,
            "n_seeds": seeds,
            "status": "not_comparable" if status == "ok" and NOT_MATCHED in flags else status,
            "control": (control.label or control.corpus) if control else "",
            "layer": self.layer,
            "interval": interval,
            "note": "; ".join(map(str, flags)),
            "variant": comparison.value if comparison else "",
            "baseline": comparison.baseline_value if comparison else "",
            # For the verdict.
            "p": estimate.p,
            "flags": flags,
            "is_task": bool(model.task),
            # A verdict on a pretrained model is about that very model, so it needs no other seed.
            "needs_seeds": seeds == 1 and bool(model.description.trained_on),
            # The groups that a difference sets against each other. A control that two gaps share cancels.
            "sides": frozenset(key for key in keys if control and keys.count(key) == 1),
            # For the report.
            "interval_caveat": interval not in ("", "documents and seeds"),
            "comparison": comparison,
            "baseline_value": self.baseline_value,
            "is_gap": bool(comparison and keys[1] != comparison.baseline),
        }


def pooled_and_single(groups: list[Group]) -> Iterator[tuple[Group, bool]]:
    """Each group, and after it each of its runs alone, with the value for `ResultRow.single`."""
    for group in groups:
        yield group, False
        for subject in group.subjects:
            yield group.at_seeds([subject.seed]), True


Terms = Callable[[Subject], list[Term]]  # gives a model's value, as a sum of means over documents


def mean_rows(
    study: Study, quantity: str, terms: Terms, x: float | None = None, flags: tuple[Flag, ...] = ()
) -> Iterator[ResultRow]:
    """The value of `terms`, for each group and for each of its runs."""
    for group, single in pooled_and_single(study.groups):
        estimate = estimate_terms(list(map(terms, group.subjects)), study.sampling(group, not single))
        yield ResultRow(group, quantity, estimate, x, flags=flags, single=single)


def gap_row(study: Study, pair: Pair, quantity: str, terms: Terms, *flags: Flag) -> ResultRow:
    """The model's value less its control's, paired by seed and by document, as `<quantity>_gap`."""
    seeds = zip(pair.model.subjects, pair.control.subjects, strict=True)
    per_seed = [terms(model) + [-term for term in terms(control)] for model, control in seeds]
    return ResultRow(pair, f"{quantity}_gap", estimate_terms(per_seed, study.sampling(pair.model)), flags=flags)


def mean_and_gap_rows(study: Study, quantity: str, terms: Terms) -> Iterator[ResultRow]:
    """The value of `terms` for each group and run, and then the gap of each pair."""
    yield from mean_rows(study, quantity, terms)
    for pair in study.pairs:
        yield gap_row(study, pair, quantity, terms)


def mark_without_axis(rows: Iterable[ResultRow], axis: str) -> Iterator[ResultRow]:
    """Mark the effects of editing a coordinate that a model lacks. They are 0 by construction, and no finding."""
    for row in rows:
        if not all(group.first.sees(axis) for group in row.groups):
            who = "control" if row.groups[0].first.sees(axis) else "model"
            why = NOT_APPLICABLE(f"the {who} has no {axis} coordinate to edit")
            row = replace(row, status="not_applicable", flags=(why,))
        yield row


class Key(NamedTuple):
    """The fields of a `ResultRow` that say which number it holds."""

    quantity: str
    x: float | None = None
    layer: int | None = None
    axis: str | None = None


def seed_rows(study: Study, values_of: Callable[[Subject], dict[Key, float]]) -> Iterator[ResultRow]:
    """Rows for numbers that depend on no sample of documents: each group's mean over its seeds, then each run's own."""
    by_run = {run: values_of(run) for group in study.groups for run in group.subjects}
    for group, single in pooled_and_single(study.groups):
        tables = [by_run[run] for run in group.subjects]
        for key in dict.fromkeys(key for table in tables for key in table):
            estimate = across_seeds([table[key] for table in tables if key in table])
            yield ResultRow(group, estimate=estimate, single=single, **key._asdict())
