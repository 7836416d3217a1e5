"""`compare=`: each variant's results less its baseline's, paired by seed and by document."""

from collections.abc import Iterator
from dataclasses import replace

from hrope.evaluation.analysis import Analysis
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.rows import ResultRow, caveat
from hrope.evaluation.study import Study
from hrope.evaluation.variants import Comparison

OTHER_TEXT = caveat("other_text", "the variants are measured on different texts or tokens")


def contrast_rows(study: Study, analysis: Analysis, rows: list[ResultRow]) -> Iterator[ResultRow]:
    """A `<quantity>_contrast` for each of an analysis's pooled `rows` that a baseline has too."""
    by_group: dict[tuple[str, str], dict[tuple[object, ...], ResultRow]] = {}
    for row in rows:
        stands_alone = row.x is None or analysis.x_title
        if not row.single and stands_alone and row.status != "not_applicable" and analysis.compares(row.quantity):
            model, *control = row.groups
            names = (other.first.description.role for other in control)
            by_group.setdefault(model.key, {})[row.quantity, row.x, *names] = row
    for comparison in study.comparisons:
        variant, baseline = by_group.get(comparison.variant, {}), by_group.get(comparison.baseline, {})
        for key in variant:
            if key in baseline and (seeds := variant[key].groups[0].seeds & baseline[key].groups[0].seeds):
                yield _contrast(study, analysis, comparison, variant[key], baseline[key], seeds)


def _contrast(
    study: Study, analysis: Analysis, comparison: Comparison, variant: ResultRow, baseline: ResultRow, seeds: set[int]
) -> ResultRow:
    arms: list[Group] = [group.at_seeds(seeds) for group in (*variant.groups, *baseline.groups)]
    mismatches = [key for row in (variant, baseline) if isinstance(row.about, Pair) for key in row.about.mismatches]
    about = Pair(arms[0], arms[1], tuple(dict.fromkeys((*comparison.mismatches, *mismatches))))
    row = analysis.contrast(study, variant, baseline, arms)
    inherited = (flag for flag in (*variant.flags, *baseline.flags) if flag.is_caveat and len(arms) > 2)
    flags = (*row.flags, *dict.fromkeys(inherited), *(OTHER_TEXT,) * (arms[0].corpus != arms[-1].corpus))
    if len(arms) > 2:
        comparison = replace(comparison, control=study.labels(arms[1].first.description.model))
    contrast = comparison, baseline.estimate.value
    quantity = f"{variant.quantity}_contrast"
    return replace(row, about=about, quantity=quantity, flags=flags, contrast=contrast, arms=tuple(arms))
