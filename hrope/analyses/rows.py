"""The rows of the results table."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from hrope.analyses.groups import Group, Pair
from hrope.analyses.subject import Subject
from hrope.stats.intervals import Estimate, across_seeds
from hrope.stats.means import Term, estimate_terms

if TYPE_CHECKING:
    from hrope.analyses.study import Study

COLUMNS = (
    *("analysis", "corpus", "model", "run", "step", "quantity", "x", "value", "ci_low", "ci_high"),
    *("n_documents", "n_seeds", "status", "control", "axis", "layer", "interval", "boot_low", "boot_high"),
    *("split", "note"),
)


@dataclass(frozen=True)
class Row:
    """An estimate about a group, a pair, or with `single` about the group's one run."""

    about: Group | Pair
    quantity: str
    estimate: Estimate
    x: float | None = None
    status: str | None = None  # by default ok, or unsupported if there is no value
    note: str = ""
    single: bool = False
    layer: int | None = None
    axis: str | None = None

    def record(self) -> dict[str, object]:
        pair = self.about if isinstance(self.about, Pair) else None
        group = self.about.model if isinstance(self.about, Pair) else self.about
        e, steps = self.estimate, {subject.step for subject in group.subjects}
        has_interval = not math.isnan(e.low)
        return {
            "corpus": group.corpus,
            "model": group.label,
            "run": group.first.name if self.single else "",
            "step": steps.pop() if len(steps) == 1 and group.label else None,
            "quantity": self.quantity,
            "x": self.x,
            "value": e.value,
            "ci_low": e.low,
            "ci_high": e.high,
            "n_documents": e.n_documents or None,
            "n_seeds": (e.n_seeds or len(group.subjects)) if group.label else None,
            "status": self.status or ("unsupported" if math.isnan(e.value) else "ok"),
            "control": (pair.control.label or pair.control.corpus) if pair else "",
            "axis": self.axis,
            "layer": self.layer,
            "interval": _interval_kind(e) if has_interval else "",
            "boot_low": e.boot_low,
            "boot_high": e.boot_high,
            "note": "; ".join(filter(None, (pair.caveat if pair else "", self.note))),
        }


def _interval_kind(estimate: Estimate) -> str:
    if not estimate.n_documents:
        return "seeds only"
    return "documents and seeds" if estimate.n_seeds > 1 else "documents only"


def pooled_and_single(group: Group) -> Iterator[tuple[Group, bool]]:
    """The group, then each of its runs alone, with the value for `Row.single`."""
    yield group, False
    for subject in group.subjects:
        yield group.at_seeds([subject.seed]), True


Terms = Callable[[Subject], list[Term]]


def mean_rows(
    study: "Study", groups: list[Group], quantity: str, terms: Terms, x: float | None = None
) -> Iterator[Row]:
    for whole in groups:
        for group, single in pooled_and_single(whole):
            estimate = estimate_terms([terms(s) for s in group.subjects], study.sampling(group, not single))
            yield Row(group, quantity, estimate, x, single=single)


def gap_rows(study: "Study", pairs: list[Pair], quantity: str, terms: Terms, note: str = "") -> Iterator[Row]:
    """The model's value less its control's, per seed."""
    for pair in pairs:
        seeds = zip(pair.model.subjects, pair.control.subjects, strict=True)
        per_seed = [[*terms(model), *(-term for term in terms(control))] for model, control in seeds]
        yield Row(pair, quantity, estimate_terms(per_seed, study.sampling(pair.model)), note=note)


class Key(NamedTuple):
    quantity: str
    x: float | None = None
    layer: int | None = None
    axis: str | None = None


def seed_rows(group: Group, per_seed: list[dict[Key, float]]) -> Iterator[Row]:
    """For numbers that no sample of documents enters: their mean over seeds, then each run's own."""
    for (part, single), tables in zip(pooled_and_single(group), (per_seed, *([t] for t in per_seed)), strict=True):
        for key in dict.fromkeys(key for table in tables for key in table):
            estimate = across_seeds([table[key] for table in tables if key in table])
            yield Row(part, key.quantity, estimate, key.x, single=single, layer=key.layer, axis=key.axis)
