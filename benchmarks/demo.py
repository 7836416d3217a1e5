"""`make demo` as last committed, against the earlier one that trained one seed. Each prepares its corpus."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.commits import SECOND_RELEASE, checkout, run_in
from benchmarks.harness import Finding


def run(scratch: Path) -> Iterator[Finding]:
    installed = "--old-file", ".venv/.installed", f"BIN={Path(sys.executable).parent}"
    theirs, ours = (
        run_in(checkout(commit, scratch), "make", "demo", *installed, f"HROPE_CACHE={scratch}/demo-cache")[0]
        for commit in (SECOND_RELEASE, "HEAD")
    )
    detail = f"{ours:.0f} against {theirs:.0f} s"
    yield Finding(f"`make demo`: time over {SECOND_RELEASE}'s", [ours / theirs], high=1, detail=detail)
    (gap,) = pd.read_csv(scratch / "HEAD/demo/report/results.csv").query("quantity == 'gap_within'").itertuples()
    detail = f"the gap is {gap.value:.2f}, over {gap.n_seeds:.0f} seeds"
    yield Finding("The same: the upper end of the interval of `gap_within`", [gap.ci_high], high=0, detail=detail)
