"""Keep torch's threads efficient when other programs use some of the cores.

Between two operations, OpenMP's threads wait by spinning. That is fastest on an idle machine. On a busy one, a thread
spins on the core that its partner needs, and a step takes four times as long. GNU OpenMP, which torch uses on Linux,
reads its wait policy only at its start, but it also stops spinning while it manages more threads than there are cores.
So we park spare threads for as long as the machine is busy. They get no work, and no result changes by a bit.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

_SAMPLE_SECONDS = 0.25
_PARALLEL_SIZE = 2**17  # torch fills a tensor of this size with all its threads


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While this is entered, torch's threads sleep instead of spinning whenever the cores are too few for them."""
    threads = torch.get_num_threads()
    if sys.platform != "linux" or threads == 1 or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        yield
        return
    done = threading.Event()
    with _running(threading.Thread(target=_watch, args=(threads, done), daemon=True), done):
        yield


def _watch(threads: int, done: threading.Event) -> None:
    cores = os.sched_getaffinity(0)
    then, used, is_parked = time.monotonic(), _seconds_of_others(cores), False
    with ExitStack() as parked:
        while not done.wait(_SAMPLE_SECONDS):
            now, used_now = time.monotonic(), _seconds_of_others(cores)
            lacking = threads + (used_now - used) / (now - then) - len(cores)
            then, used = now, used_now
            if lacking > 0.4 and not is_parked:
                leave, is_parked = threading.Event(), True
                for _ in range(len(cores) // (threads - 1)):
                    parked.enter_context(_running(threading.Thread(target=_park, args=(leave,), daemon=True), leave))
            elif lacking < 0.2 and is_parked:
                parked.close()
                is_parked = False


def _park(leave: threading.Event) -> None:
    """OpenMP gives each thread that runs a parallel operation a pool of its own, until that thread ends."""
    torch.ones(_PARALLEL_SIZE)
    leave.wait()


@contextmanager
def _running(thread: threading.Thread, end: threading.Event) -> Iterator[None]:
    thread.start()
    try:
        yield
    finally:
        end.set()
        thread.join()


def _seconds_of_others(cores: set[int]) -> float:
    """The time that other processes have had on these cores, from an arbitrary start."""
    rows, names = map(str.split, Path("/proc/stat").read_text().splitlines()), {f"cpu{core}" for core in cores}
    ticks = sum(int(count) for name, *counts in rows if name in names for count in counts[:3])  # user, nice, system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
