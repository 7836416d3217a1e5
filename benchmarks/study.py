"""The default analyses of the `laptop` study's nine runs. The runs train for one step: the cost is the same.

`python -m benchmarks.study <run> ...` times runs of your own instead, which must not have been measured yet.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchmarks.harness import Finding, settings_for
from hrope.analyses import choose_analyses
from hrope.cli.compose import compose, plain
from hrope.config import EvaluateSettings
from hrope.evaluation.engine import evaluate
from hrope.report.outputs import write_report
from hrope.training.job import train


def run(scratch: Path) -> Iterator[Finding]:
    for model, seed in product(("hierarchical", "random_axial", "rope"), range(3)):
        overrides = (
            "scale=laptop",
            "steps=1",
            "logger=none",
            f"model={model}",
            f"seed={seed}",
            f"run_root={scratch}/study",
        )
        train(settings_for(scratch, *overrides))
    yield from evaluate_timed(sorted(scratch.glob("study/*-seed*")), scratch)


def evaluate_timed(runs: list[Path], scratch: Path) -> Iterator[Finding]:
    defaults = plain(compose("evaluate", ["logger=none"]))
    settings = EvaluateSettings.model_validate(defaults | {"runs": list(map(str, runs))})

    def timed() -> float:
        started = time.perf_counter()
        write_report(evaluate(settings, choose_analyses(settings.analysis)), scratch / "report")
        return time.perf_counter() - started

    everything = timed()
    again = timed()  # with the measurements on disk
    shares, detail = [again / (everything - again)], f"{again:.0f} s beside {everything - again:.0f} s"
    yield Finding("Statistics and report of a `laptop` study over its measuring", shares, high=0.2, detail=detail)
    yield Finding("Seconds for the default analyses, per run of that study", [everything / len(runs)], high=90)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(*evaluate_timed(list(map(Path, sys.argv[1:])), Path(folder)), sep="\n")
