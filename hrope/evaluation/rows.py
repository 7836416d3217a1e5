"""The rows of the results table, and the common ways to make them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from hrope.evaluation.groups import Group, Pair, in_words
from hrope.evaluation.study import Study
from hrope.evaluation.variants import Comparison
from hrope.model.subject import Subject
from hrope.stats.intervals import Estimate, Term, across_seeds, estimate_terms

COLUMNS = (
    *("analysis", "corpus", "model", "run", "step", "quantity", "x", "value", "ci_low", "ci_high"),
    *("n_documents", "n_seeds", "status", "control", "axis", "layer", "interval", "boot_low", "boot_high"),
    *("split", "note", "variant", "baseline", "unit", "question", "verdict", "p_value", "p_holm"),
)
_NUMBERS = "step x value ci_low ci_high n_documents n_seeds layer boot_low boot_high p_value p_holm"
BLANK: dict[str, object] = {column: math.nan if column in _NUMBERS.split() else "" for column in COLUMNS}


@dataclass(frozen=True)
class Flag:
    """A remark on a result. Code tells flags apart by `kind` alone, so a sentence can be reworded freely."""

    kind: str
    sentence: str = field(compare=False)  # with a {} for each value
    values: tuple[object, ...] = field(default=(), compare=False)
    is_caveat: bool = field(default=False, compare=False)  # whether it is repeated beside a verdict

    def __call__(self, *values: object) -> "Flag":
        return replace(self, values=values)

    def __str__(self) -> str:
        return self.sentence.format(*self.values)


caveat = partial(Flag, is_caveat=True)

NOT_MATCHED = caveat("not_matched", "not matched: they differ in {}")
NOT_APPLICABLE = Flag("not_applicable", "{}")
FEWER_SEEDS = caveat("fewer_seeds", "only at the seeds that both sides have")
OF_THE_RUN = caveat("of_the_run", "{}")
OF_THE_SEARCH = caveat("of_the_search", "{}")


@dataclass(frozen=True)
class ResultRow:
    """An estimate about a group, about a pair, or with `single` about the group's one run."""

    about: Group | Pair
    quantity: str
    estimate: Estimate
    x: float | None = None
    status: str | None = None  # by default ok, or unsupported if there is no value
    flags: tuple[Flag, ...] = ()
    single: bool = False
    layer: int | None = None
    axis: str | None = None  # by default the analysis's own
    contrast: tuple[Comparison, float] | None = None  # under `compare=`, with the baseline's own value
    arms: tuple[Group, ...] = ()  # all the groups of such a contrast, which for a gap are four

    @property
    def groups(self) -> list[Group]:
        """The model's group, and its control's if the row is about a pair."""
        return [self.about.model, self.about.control] if isinstance(self.about, Pair) else [self.about]

    @property
    def sides(self) -> frozenset[tuple[str, str]]:
        """The groups that a difference sets against each other. A control that two gaps share cancels."""
        keys = [group.key for group in self.arms or self.groups]
        return frozenset(key for key in keys if len(keys) > 1 and keys.count(key) == 1)

    def withheld(self, why: Flag) -> "ResultRow":
        """This row without its value, and with the reason."""
        return replace(self, estimate=self.estimate.blank(), status="not_applicable", flags=(why,))

    def record(self, study: Study) -> dict[str, object]:
        """The `COLUMNS` of results.csv, and beside them the flags and bare names that the report decides by."""
        pair = self.about if isinstance(self.about, Pair) else None
        group, e = self.groups[0], self.estimate
        steps, (comparison, baseline_value) = {s.step for s in group.subjects}, self.contrast or (None, math.nan)
        flags = (NOT_MATCHED(in_words(pair.mismatches)), *self.flags) if pair and pair.mismatches else self.flags
        everyone = {g.key: g.seeds for g in study.groups}
        flags += (FEWER_SEEDS,) * bool(pair and any(g.seeds < everyone.get(g.key, set()) for g in self.groups))
        caveats = (caveat for g in self.groups if g.label for s in g.subjects for caveat in s.caveats())
        flags += tuple(map(OF_THE_RUN, dict.fromkeys(caveats)))
        flags += tuple(map(OF_THE_SEARCH, study.search_caveats((*self.groups, *self.arms))))
        partial = "seeds only" if not e.n_documents else "" if e.n_seeds > 1 else "documents only"
        optimistic, has_interval = (
            " (optimistic: few sources)" * study.is_optimistic(group.corpus),
            not math.isnan(e.low),
        )
        status = self.status or ("unsupported" if math.isnan(e.value) else "ok")
        seeds = (e.n_seeds or len(group.subjects)) if group.label else None
        return {
            "corpus": group.corpus,
            "model": group.label,
            "run": group.first.name if self.single else "",
            "step": steps.pop() if len(steps) == 1 and group.label else None,
            "quantity": self.quantity,
            "x": self.x,
            **{"value": e.value, "ci_low": e.low, "ci_high": e.high, "boot_low": e.boot_low, "boot_high": e.boot_high},
            "n_documents": e.n_documents or None,
            "n_seeds": seeds,
            "status": "not_comparable" if status == "ok" and NOT_MATCHED in flags else status,
            "control": (pair.control.label or pair.control.corpus) if pair else "",
            "layer": self.layer,
            "interval": (partial or "documents and seeds") + optimistic if has_interval else "",
            "note": "; ".join(map(str, flags)),
            "variant": comparison.value if comparison else "",
            "baseline": comparison.baseline_value if comparison else "",
            **{"comparison": comparison, "baseline_value": baseline_value},
            "is_gap": bool(comparison and self.groups[1].key != comparison.baseline),
            **{"question": "", "verdict": "", "p_value": math.nan, "p_holm": math.nan, "p": e.p},
            "sides": self.sides,
            "is_matched": NOT_MATCHED not in flags,
            # A verdict on a pretrained model is about that very model, so it needs no other seed.
            "needs_seeds": seeds == 1 and bool(group.first.description.trained_on),
            **{"flags": flags, "is_task": bool(group.first.task)},
            "interval_caveat": (partial + optimistic).strip() if has_interval else "",
            "corpus_name": group.first.corpus.info.settings.name if group.first.has_corpus else "",
            "model_name": group.first.description.model,
            "control_name": pair.control.first.description.model if pair else "",
        }


def pooled_and_single(group: Group) -> Iterator[tuple[Group, bool]]:
    """The group, then each of its runs alone, with the value for `ResultRow.single`."""
    yield group, False
    for subject in group.subjects:
        yield group.at_seeds([subject.seed]), True


Terms = Callable[[Subject], list[Term]]  # a model's value, as a sum of means over documents


def mean_rows(
    study: Study, groups: list[Group], quantity: str, terms: Terms, x: float | None = None, flags: tuple[Flag, ...] = ()
) -> Iterator[ResultRow]:
    """The mean of `terms` over documents, for each group and for each of its runs."""
    for whole in groups:
        for group, single in pooled_and_single(whole):
            estimate = estimate_terms([terms(s) for s in group.subjects], study.sampling(group, not single))
            yield ResultRow(group, quantity, estimate, x, flags=flags, single=single)


def gap_rows(study: Study, pairs: list[Pair], quantity: str, terms: Terms, *flags: Flag) -> Iterator[ResultRow]:
    """The model's value less its control's, per seed."""
    for pair in pairs:
        seeds = zip(pair.model.subjects, pair.control.subjects, strict=True)
        per_seed = [[*terms(model), *(-term for term in terms(control))] for model, control in seeds]
        yield ResultRow(pair, quantity, estimate_terms(per_seed, study.sampling(pair.model)), flags=flags)


def mark_without_axis(rows: Iterable[ResultRow], axis: str) -> Iterator[ResultRow]:
    """An edit of a coordinate that a model lacks cannot reach it. Its effect is 0 by construction, and no finding."""
    for row in rows:
        if not all(group.first.sees(axis) for group in row.groups):
            why = f"the {'control' if row.groups[0].first.sees(axis) else 'model'} has no {axis} coordinate to edit"
            row = replace(row, status="not_applicable", flags=(NOT_APPLICABLE(why),))
        yield row


class Key(NamedTuple):
    quantity: str
    x: float | None = None
    layer: int | None = None
    axis: str | None = None


def seed_rows(group: Group, per_seed: list[dict[Key, float]]) -> Iterator[ResultRow]:
    """Rows for numbers that depend on no sample of documents: their mean over seeds, then each run's own."""
    for (part, single), tables in zip(pooled_and_single(group), (per_seed, *([t] for t in per_seed)), strict=True):
        for key in dict.fromkeys(key for table in tables for key in table):
            estimate = across_seeds([table[key] for table in tables if key in table])
            yield ResultRow(part, key.quantity, estimate, key.x, single=single, layer=key.layer, axis=key.axis)
