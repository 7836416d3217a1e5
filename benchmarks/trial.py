"""The README's trial and a second one: their time against another checkout's trial, their cost, and their verdicts.

Usage: python -m benchmarks.trial <checkout with a .venv> <folder>. This takes an hour. A trial that has left its
time in the folder is not repeated.
"""

import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.harness import Finding
from hrope.benchmark.summary import AGAINST_BASELINE

ROOT = Path(__file__).parents[1]
_EXAMPLE = "encoding=my_encodings.ParagraphBias"
_OTHER_BASE = "encoding=hrope.encodings.Rope", "+model.encoding.base=300"  # a base that RoPE's search does not try


def _seconds(checkout: Path, folder: Path, name: str, *settings: str) -> float:
    """Run a trial in `folder`, and keep its output and its time there under its `name`."""
    file = folder / f"{name}.seconds"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(checkout / "examples/extension/my_encodings.py", folder)
        command = [str(checkout / ".venv/bin/hrope-benchmark"), *settings, f"out={name}", "cache_dir=cache"]
        started = time.perf_counter()
        with (folder / f"{name}.log").open("w") as log:
            subprocess.run(command, cwd=folder, stdout=log, stderr=log, check=True)
        file.write_text(str(time.perf_counter() - started))
    return float(file.read_text())


def _verdicts(report: Path) -> pd.Series:
    table = pd.read_csv(report / "results.csv")
    return table[table["question"] == AGAINST_BASELINE.text]["verdict"]


def against(other: Path, folder: Path) -> Iterator[Finding]:
    ours = folder / "ours"
    theirs = _seconds(other, folder / "theirs", "first", _EXAMPLE)
    for name, settings, target in (("first", [_EXAMPLE], 0.7), ("second", _OTHER_BASE, 0.45)):
        seconds = _seconds(ROOT, ours, name, *settings)
        detail = f"{seconds / 60:.1f} against {theirs / 60:.1f} minutes"
        yield Finding(f"The {name} trial: time over {other.name}'s", [seconds / theirs], high=target, detail=detail)
        printed = sum(map(int, re.findall(r"about\s+(\d+)\s+minute", (ours / f"{name}.log").read_text())))
        yield Finding("The same: its printed cost over its time", [60 * printed / seconds], low=2 / 3, high=4 / 3)
        decided = _verdicts(ours / name).isin(["yes", "no", "equivalent"])
        yield Finding("The same: the share of its comparisons that it decides", [decided.mean()], low=0.75)
    wins = (_verdicts(ours / "second") == "yes").sum()
    yield Finding("The scores on which RoPE with another base is better than RoPE", [wins], high=0)


if __name__ == "__main__":
    for finding in against(Path(sys.argv[1]), Path(sys.argv[2])):
        print(finding, flush=True)
