"""`train.py --help` against `import torch`."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Finding


def _seconds(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def run(scratch: Path) -> Iterator[Finding]:
    script = str(Path(__file__).parents[1] / "train.py")
    ratios = [_seconds("-c", "import torch") / _seconds(script, "--help") for _ in range(4)]
    yield Finding("`train.py --help`: speed over `import torch`", ratios[1:], low=1)
