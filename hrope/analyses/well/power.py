"""How much more data a gap that is not significant would need."""

from dataclasses import replace

import numpy as np

from hrope.analyses.well import flags
from hrope.evaluation.rows import ResultRow
from hrope.stats.intervals import shortfall


def with_advice(row: ResultRow, size: float, suffix: str = "") -> list[ResultRow]:
    """A gap; and if its interval holds zero, how many more documents and seeds would show one of that `size`."""
    if (gap := row.estimate).significant or not gap.high > gap.low:
        return [row]
    need = shortfall(gap, size)
    more = {"documents": need.more_documents, "seeds": need.more_seeds if gap.n_seeds > 1 else np.nan}
    needs = " and ".join(f"{count:,.0f} more {what}" for what, count in more.items() if count > 0)
    what = f"about {needs}" if needs else "this much data" if need.more_documents == 0 else "no feasible study"
    advice = (flags.ADVICE(need.limited_by, what, size),) * (gap.n_seeds > 1)
    base = ResultRow(row.about, "", gap.blank(), size, flags=advice)
    counts = (replace(base, quantity=f"more_{k}{suffix}", estimate=gap.blank(value=n)) for k, n in more.items())
    return [replace(row, flags=row.flags + advice), *counts]
