"""How much a model's depth varies between corpora."""

from collections.abc import Callable, Iterator

from hrope.evaluation.groups import Group, Pair, across
from hrope.evaluation.rows import ResultRow
from hrope.runs.differences import partition
from hrope.stats.intervals import range_ratio, value_range
from hrope.stats.well import Depth, Wells


def spread_rows(fit: Callable[..., Wells], groups: list[Group], every_pair: list[Pair]) -> Iterator[ResultRow]:
    """The range of each model's depth over the corpora, and its ratio to the control's range."""
    for family in partition(groups, lambda group: group.label):
        if seeds := _common_seeds(family):
            wells = [fit(group.at_seeds(seeds)) for group in family]
            depth, suffix = _comparable_depth(wells, 1)
            estimate = value_range([w.resampling for w in wells], [w.replicates(0, depth) for w in wells])
            yield ResultRow(_across(family), "spread" + suffix, estimate)
    for pairs in partition(every_pair, lambda pair: (pair.model.label, pair.control.label)):
        if seeds := _common_seeds([pair.model for pair in pairs]):
            arms = [(pair.model.at_seeds(seeds), pair.control.at_seeds(seeds)) for pair in pairs]
            wells = [fit(*both, bootstrap=False) for both in arms]
            depth, suffix = _comparable_depth(wells, 2)
            tops, bottoms = ([w.replicates(condition, depth) for w in wells] for condition in range(2))
            mismatches = next((pair.mismatches for pair in pairs if pair.mismatches), ())
            about = Pair(_across([p.model for p in pairs]), _across([p.control for p in pairs]), mismatches)
            ratio = range_ratio([w.resampling for w in wells], tops, bottoms)
            yield ResultRow(about, "spread_ratio" + suffix, ratio)


def _common_seeds(family: list[Group]) -> set[int]:
    return set.intersection(*(group.seeds for group in family)) if len(family) > 1 else set()


def _across(family: list[Group]) -> Group:
    return across(family, " / ".join(group.corpus for group in family))


def _comparable_depth(wells: list[Wells], conditions: int) -> tuple[Depth, str]:
    """U* if every corpus has a well; else the lowest measured U, and the suffix that says so."""
    everywhere = all(w.status(condition) == "ok" for w in wells for condition in range(conditions))
    return ("u_star", "") if everywhere else ("u_min", "_u_min")
