"""Which device a setting means, and how torch's threads share the CPU with other programs."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil
import torch

from hrope.core.errors import HropeError

_SAMPLE_SECONDS = 0.25
_PARALLEL_SIZE = 2**17  # torch fills a tensor of this size with all its threads


def cuda_devices() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def choose_device(asked: str, key: str) -> str:
    """The device that the setting `key=asked` means. "auto" is CUDA, else Apple's GPU, else the CPU."""
    gpus = [name for name, backend in (("cuda", torch.cuda), ("mps", torch.backends.mps)) if backend.is_available()]
    choices = [*gpus, "cpu", *cuda_devices()]
    if asked == "auto" or (asked == "gpu" and gpus):
        return choices[0]
    if asked not in choices:
        raise HropeError(f"{key}={asked} is not available here. Choices: auto, {', '.join(choices)}.")
    return asked


def widest_float(device: torch.device | str) -> torch.dtype:
    """float64, except on Apple's GPU, which has only float32."""
    return torch.float32 if torch.device(device).type == "mps" else torch.float64


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Within this block, torch's threads sleep instead of spinning whenever other programs leave too few cores.

    Between two operations, OpenMP's threads wait by spinning. That is fastest on an idle machine. On a busy one, a
    thread spins on the core that its partner needs, and a step takes four times as long. GNU OpenMP, which torch uses
    on Linux, reads its wait policy only at its start, but it also stops spinning while it manages more threads than
    there are cores. So we park spare threads while the machine is busy. They get no work, so no result changes.
    """
    threads = torch.get_num_threads()
    if sys.platform != "linux" or threads == 1 or {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        yield
        return
    with _in_thread(partial(_watch_load, threads)):
        yield


def _watch_load(threads: int, end: threading.Event) -> None:
    """Park spare threads whenever torch's `threads` lack cores, and release them once the cores are free."""
    cores = os.sched_getaffinity(0)
    is_parked = False
    with ExitStack() as parked:
        while True:
            start = time.monotonic()
            used_before = _seconds_of_others(cores)
            if end.wait(_SAMPLE_SECONDS):
                return
            busy_cores = (_seconds_of_others(cores) - used_before) / (time.monotonic() - start)
            lacking = threads + busy_cores - len(cores)
            if lacking > 0.4 and not is_parked:
                for _ in range(len(cores) // (threads - 1)):
                    parked.enter_context(_in_thread(_park))
                is_parked = True
            elif lacking < 0.2:
                parked.close()
                is_parked = False


def _park(end: threading.Event) -> None:
    """OpenMP gives each thread that runs a parallel operation a pool of its own, until that thread ends."""
    torch.ones(_PARALLEL_SIZE)
    end.wait()


@contextmanager
def _in_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `work` in a thread during the block. Its argument is set when the block ends."""
    end = threading.Event()
    thread = threading.Thread(target=work, args=(end,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        end.set()
        thread.join()


def _seconds_of_others(cores: set[int]) -> float:
    """The time that other processes have had on these cores, from an arbitrary start."""
    times = enumerate(psutil.cpu_times(percpu=True))
    return sum(spent.user + spent.nice + spent.system for core, spent in times if core in cores) - time.process_time()
