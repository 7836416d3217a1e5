"""Time contenders in turns, each in a process of its own, so that its peak memory is its own too."""

import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from hrope.cli.compose import compose, train_settings
from hrope.config import TrainSettings

# Makes the work to be timed. Work that returns a number has timed itself.
Contender = Callable[[], Callable[[], float | None]]


@dataclass(frozen=True)
class Finding:
    what: str
    values: Sequence[float]  # one per round
    low: float = -math.inf
    high: float = math.inf
    detail: str = ""

    def __str__(self) -> str:
        median = statistics.median(self.values)
        spread = f" ({min(self.values):.3g} to {max(self.values):.3g})" if len(self.values) > 1 else ""
        bounds = [f"{words} {x:g}" for words, x in (("at least", self.low), ("at most", self.high)) if math.isfinite(x)]
        met = "" if not bounds else "yes" if self.low <= median <= self.high else "**no**"
        return (
            f"| {self.what} | {median:.3g}{spread}{self.detail and '; ' + self.detail} | {', '.join(bounds)} | {met} |"
        )


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0  # beyond what the imports took

    def speed_over(self, baseline: "Timing") -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.seconds, baseline.seconds, strict=True)]

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def peak_bytes() -> int:
    """Of this process. On Linux `ru_maxrss` would start at the parent's."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_prepared: list[tuple[Callable[[], float | None], int]] = []


def _prepare(contender: Contender) -> None:
    before = peak_bytes()
    _prepared.append((contender(), before))


def _turn() -> tuple[float, int]:
    work, before = _prepared[0]
    started = time.perf_counter()
    return work() or time.perf_counter() - started, peak_bytes() - before


def in_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, Timing]:
    """One untimed round to warm up, then `rounds` timed ones."""
    timings = {name: Timing() for name in contenders}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        for ready in [workers[name].submit(_prepare, contender) for name, contender in contenders.items()]:
            ready.result()
        for number in range(1 + rounds):
            for name, worker in workers.items():
                seconds, timings[name].peak_bytes = worker.submit(_turn).result()
                timings[name].seconds += [seconds] * (number > 0)
    return timings


def settings_for(scratch: Path, *overrides: str) -> TrainSettings:
    """On the standard library, which needs no download."""
    common = ["corpus=python_stdlib", f"run_root={scratch}/runs", f"cache_dir={scratch}/cache", "probe_documents=0"]
    return train_settings(compose("train", [*common, *overrides]), ())
