"""A sweep against one job after another, the fixed cost of a job, and training beside a busy core."""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.harness import Finding
from hrope.training.hardware import has_native_bf16

_ROOT = Path(__file__).parents[1]
_ROUNDS = 2
IN_TURN = "hydra/launcher=basic", "trainer.precision=32-true"
_BARE = "probe_documents=0", "validation_windows=1"


def train_command(scratch: Path, *overrides: str) -> tuple[float, float, Path]:
    """Run the real command. Gives its seconds, those of its cores, and the folder of its runs."""
    runs = Path(tempfile.mkdtemp(dir=scratch))
    places = f"run_root={runs}", f"cache_dir={scratch}/cache"
    return *_timed(_ROOT / "train.py", "corpus=python_stdlib", "scale=laptop", "logger=none", *places, *overrides), runs


def _timed(*arguments: object) -> tuple[float, float]:
    started, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _tokens_per_second(scratch: Path) -> float:
    (metrics,) = train_command(scratch, "steps=30", "log_every=5", *_BARE)[2].glob("*/metrics.csv")
    return float(pd.read_csv(metrics)["tokens_per_second"][1:].median())


def run(scratch: Path) -> Iterator[Finding]:
    train_command(scratch, "steps=1", *_BARE)  # prepares the corpus
    sweep, shares = ("-m", "seed=0,1", "steps=100"), []
    for _ in range(_ROUNDS):
        shares.append(train_command(scratch, *sweep)[0] / train_command(scratch, *sweep, *IN_TURN)[0])
    what = "A sweep of two `laptop` jobs of 100 steps: time over one float32 job after another"
    yield Finding(what, shares, high=0.55 if has_native_bf16() else 0.8)

    least = "-m", "steps=1", "batch_size=1", *_BARE
    few, many = (train_command(scratch, *least, f"seed=range({jobs})")[1] for jobs in (2, 10))
    imports = _timed("-c", "import torch, pytorch_lightning")[1]
    detail = f"importing torch and Lightning takes {imports:.1f} s"
    yield Finding(
        "A job's fixed cost, in seconds of a core", [(many - few) / 8], high=max(2, imports / 3), detail=detail
    )

    kept = []
    for _ in range(_ROUNDS):
        alone = _tokens_per_second(scratch)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                kept.append(_tokens_per_second(scratch) / alone)
            finally:
                busy.kill()
    yield Finding("Training beside one busy core: speed over that alone", kept, low=0.5)
