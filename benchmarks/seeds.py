"""Eight seeds of a task: their time, and their accuracy, against those of another checkout.

Usage: python -m benchmarks.seeds <checkout with a .venv> [task]. The two run side by side on a core each, so that a
drift in the machine's speed reaches both. Where ours trains in bf16, it is also timed in float32.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hrope
from benchmarks.harness import Finding
from hrope.stats.intervals import across_seeds
from hrope.training.hardware import has_native_bf16


def _train(checkout: Path, task: str, root: Path, precision: str) -> float:
    settings = f"task={task}", "model=rope", "seed=range(8)", "logger=none", f"run_root={root}", "hydra/launcher=basic"
    command = ["env", "OMP_NUM_THREADS=1", checkout / ".venv/bin/hrope-train", "-m", *settings]
    command.append(f"trainer.precision={precision}")
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)  # type: ignore[arg-type]
    return time.perf_counter() - started


def _accuracies(root: Path) -> list[float]:
    """The mean accuracy of each run, by seed."""
    table = hrope.analyze(root, "task", bootstrap_draws=0).query("quantity == 'mean_accuracy' and run != ''")
    return table.sort_values("run")["value"].tolist()


def against(other: Path, task: str, scratch: Path, precision: str) -> Iterator[Finding]:
    roots = scratch / precision / "ours", scratch / precision / "theirs"
    with ThreadPoolExecutor(2) as pool:
        ours, theirs = pool.map(_train, (Path(__file__).parents[1], other), (task, task), roots, (precision, "auto"))
    detail = f"{ours:.0f} against {theirs:.0f} s"
    yield Finding(
        f"Eight seeds of `{task}` in {precision}: time over {other.name}'s",
        [ours / theirs],
        high=0.7 if precision == "32-true" else 0.5,
        detail=detail,
    )
    gap = across_seeds([a - b for a, b in zip(*map(_accuracies, roots), strict=True)])
    detail = f"[{gap.low:+.3f}, {gap.high:+.3f}]"
    yield Finding("The same: the difference in mean accuracy", [gap.value], low=-0.05, high=0.05, detail=detail)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("bf16-mixed", "32-true") if has_native_bf16() else ("32-true",):
            print(*against(Path(sys.argv[1]), (*sys.argv[2:], "address")[0], Path(folder), precision), sep="\n")
