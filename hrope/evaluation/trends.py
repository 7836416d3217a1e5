"""`trend=`: how a gap changes with the size of the models, or with the length of their training."""

from collections.abc import Iterable, Iterator

import numpy as np

from hrope.evaluation.analysis import WordedQuestion
from hrope.evaluation.groups import Series
from hrope.evaluation.rows import OTHER_TEXT, ResultRow, caveat
from hrope.evaluation.tables import TableLine
from hrope.runs.differences import partition
from hrope.stats.intervals import slope

CHANGES_SIGN = caveat("changes_sign", "the gap changes its sign, so read the figure beside this verdict")


def slope_rows(series: Series, rows: list[ResultRow]) -> Iterator[ResultRow]:
    """For each kind of gap that all the pairs of a series have, its slope per doubling, as `<quantity>_slope`."""
    gaps = [row for pair in series.sizes for row in rows if row.about == pair and row.x is None]  # in the sizes' order
    for points in partition(gaps, lambda row: row.quantity):
        if len(points) != len(series.sizes) or any(row.status == "not_applicable" for row in points):
            continue
        values = [row.estimate.value for row in points]
        shared = [[run.seed in series.about.model.seeds for run in row.groups[0].subjects] for row in points]
        flags = [flag for row in points for flag in row.flags if flag.is_caveat]
        if series.spans_texts:
            flags.append(OTHER_TEXT)
        if min(values) < 0 < max(values):
            flags.append(CHANGES_SIGN)
        yield ResultRow(
            series.about,
            f"{points[0].quantity}_slope",
            slope(np.log2([*series.sizes.values()]), [row.estimate for row in points], shared),
            flags=tuple(dict.fromkeys(flags)),
            baseline_value=float(np.mean(values)),
        )


class TrendQuestion(WordedQuestion):
    """Whether a gap grows. It grows if its slope leads away from zero, on the side where its mean lies."""

    words = {"yes": "grows", "no": "shrinks"}

    def answers(self, rows: Iterable[TableLine]) -> list[TableLine]:
        return [row._replace(value=row.value * np.sign(row.baseline_value)) for row in super().answers(rows)]
