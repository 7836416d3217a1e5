"""The default analyses against those of earlier commits: time and memory on the CPU, and operations on a GPU.

It needs the git history. Both sides measure the same run, which the earlier code trains.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

from benchmarks.harness import Finding

ROOT = Path(__file__).parents[1]
FIRST_RELEASE, ONE_WINDOW_AT_A_TIME = "a2451b1", "8d00390"
_ROUNDS = 2
_COUNT_OPERATIONS = """
import sys, hrope
from hrope.cli.compose import compose
from stand_in import stand_in
with stand_in("cuda") as gpu:
    hrope.analyze(sys.argv[1], list(compose("evaluate", []).analysis), max_documents=4, max_windows=2, workers=1)
print(gpu.operations)
"""


def _checkout(commit: str, scratch: Path) -> Path:
    subprocess.run(["git", "archive", "--output", scratch / f"{commit}.tar", commit], cwd=ROOT, check=True)
    shutil.unpack_archive(scratch / f"{commit}.tar", scratch / commit)
    return scratch / commit


def _python(code: Path, *arguments: object) -> tuple[float, int, str]:
    """Run Python on that copy of hrope: the seconds, the peak memory of all its processes, and what it printed."""
    environment, peak = os.environ | {"PYTHONPATH": f"{code}{os.pathsep}{ROOT / 'tests'}"}, 0
    command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, cwd=code, env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is looked at
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise RuntimeError(printed)
    return time.perf_counter() - started, peak, printed


def _train(code: Path, scratch: Path, *overrides: str) -> Path:
    places = f"run_root={code}-runs", f"cache_dir={scratch}/cache"
    _python(code, "train.py", "corpus=python_stdlib", "logger=none", "probe_documents=0", *places, *overrides)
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
    first = _checkout(FIRST_RELEASE, scratch)
    folder, times, peaks = _train(first, scratch, "scale=laptop", "steps=100"), [], []
    for _ in range(_ROUNDS):
        theirs, ours = (
            _python(code, "evaluate.py", f"runs={_unmeasured(folder)}", f"out={scratch / name}", "logger=none")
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

    unbatched = _checkout(ONE_WINDOW_AT_A_TIME, scratch)
    shape = "scale=paper", "corpus.tokenizer=bpe", "steps=1", "batch_size=1"
    folder = _train(unbatched, scratch, *shape)
    before, now = (
        int(_python(code, "-c", _COUNT_OPERATIONS, _unmeasured(folder))[2].split()[-1]) for code in (unbatched, ROOT)
    )
    what = f"Default analyses, `paper` shape, stand-in GPU: operations over {ONE_WINDOW_AT_A_TIME}'s"
    yield Finding(what, [now / before], high=1 / 3, detail=f"{now:,} against {before:,} for four documents")
