"""The default analyses against those of earlier commits: time and memory on the CPU, and operations on a GPU.

Both sides measure the same run, which the earlier code trains.
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.commits import FIRST_RELEASE, ROOT, SECOND_RELEASE, checkout, run_in
from benchmarks.harness import Finding

_ROUNDS = 2
_COUNT_OPERATIONS = """
import sys, hrope
from hrope.cli.compose import compose
from mock_gpu import mock_gpu
with mock_gpu("cuda") as gpu:
    hrope.analyze(sys.argv[1], list(compose("evaluate", []).analysis), max_documents=4, max_windows=2, workers=1)
print(gpu.operations)
"""


def _train(code: Path, scratch: Path, *overrides: str) -> Path:
    places = f"run_root={code}-runs", f"cache_dir={scratch}/cache"
    run_in(
        code,
        sys.executable,
        "train.py",
        "corpus=python_stdlib",
        "logger=none",
        "probe_documents=0",
        *places,
        *overrides,
    )
    return next(Path(f"{code}-runs").glob("*-seed0-*"))


def _unmeasured(run: Path) -> Path:
    shutil.rmtree(run / "measurements", ignore_errors=True)
    return run


def _largest_difference(ours: Path, theirs: Path) -> tuple[float, int]:
    """Over the values that both tables have, and their number."""
    keys = ["analysis", "model", "control", "run", "quantity", "x", "layer"]
    both = pd.read_csv(theirs).merge(pd.read_csv(ours), on=keys).dropna(subset="value_x")
    return (both["value_x"] - both["value_y"]).abs().max(skipna=False), len(both)


def run(scratch: Path) -> Iterator[Finding]:
    first = checkout(FIRST_RELEASE, scratch)
    folder, times, peaks = _train(first, scratch, "scale=laptop", "steps=100"), [], []
    for _ in range(_ROUNDS):
        theirs, ours = (
            run_in(
                code,
                sys.executable,
                "evaluate.py",
                f"runs={_unmeasured(folder)}",
                f"out={scratch / name}",
                "logger=none",
            )
            for code, name in ((first, "theirs"), (ROOT, "ours"))
        )
        times.append(ours[0] / theirs[0])
        peaks.append(ours[1] / theirs[1])
    what = f"`evaluate.py` on a `laptop` run: time over {FIRST_RELEASE}'s"
    yield Finding(what, times, high=2 / 3, detail=f"{ours[0]:.0f} against {theirs[0]:.0f} s")
    yield Finding(
        "The same: peak memory", peaks, high=1.5, detail=f"{ours[1] / 1e9:.2f} against {theirs[1] / 1e9:.2f} GB"
    )
    difference, count = _largest_difference(scratch / "ours/results.csv", scratch / "theirs/results.csv")
    yield Finding("The same: largest difference of a value", [difference], high=1e-4, detail=f"{count} values")

    unbatched = checkout(SECOND_RELEASE, scratch)
    shape = "scale=paper", "corpus.tokenizer=bpe", "steps=1", "batch_size=1"
    folder = _train(unbatched, scratch, *shape)
    before, now = (
        int(run_in(code, sys.executable, "-c", _COUNT_OPERATIONS, _unmeasured(folder))[2].split()[-1])
        for code in (unbatched, ROOT)
    )
    what = f"Default analyses, `paper` shape, mock GPU: operations over {SECOND_RELEASE}'s"
    yield Finding(what, [now / before], high=1 / 3, detail=f"{now:,} against {before:,} for four documents")
