"""Run the measurements of several subjects side by side: one process per GPU, or the cores shared out."""

import logging
import os

import torch
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from hrope.core.devices import choose_device, cuda_devices
from hrope.core.processes import asked_threads, serve
from hrope.core.threads import sharing_cores
from hrope.core.user_code import Sources, pinned_sources
from hrope.evaluation.measurement import MissingPart, Task, measure_missing, missing_parts
from hrope.runs.differences import partition

log = logging.getLogger("hrope")

_THREADS_PER_WORKER = 4
_PARTS_PER_WORKER = 6  # less work than this does not repay a process's start


def choose_devices(device: str, workers: int | None) -> list[str]:
    """A device for each worker."""
    chosen = choose_device(device, "device")
    devices = cuda_devices() if chosen == "cuda" else [chosen]
    cpu_workers = max(min(2, cpu_count()), cpu_count() // _THREADS_PER_WORKER)
    count = workers or (cpu_workers if devices == ["cpu"] else len(devices))
    return [devices[index % len(devices)] for index in range(count)]


def measure_all(tasks: list[Task], devices: list[str]) -> None:
    """Measure what is missing. Each worker takes a share of every subject, so even one run uses them all."""
    jobs = [pieces for own in partition(tasks, lambda task: id(task.subject)) if (pieces := missing_parts(own))]
    if not jobs:
        return
    devices = devices[: max(1, sum(map(len, jobs)) // _PARTS_PER_WORKER)]
    log.info("Measuring %d model(s) on %s", len(jobs), ", ".join(devices))
    setup = os.getpid(), pinned_sources(), asked_threads() or max(1, cpu_count() // len(devices))
    workers = [ProcessPoolExecutor(1, initializer=_serve, initargs=setup) for _ in devices] if len(devices) > 1 else []
    try:
        shares = [
            [w.submit(_measure, pieces[i :: len(workers)], devices[i]) for i, w in enumerate(workers[: len(pieces)])]
            for pieces in jobs
        ]
        for number, (pieces, futures) in enumerate(zip(jobs, shares, strict=True), start=1):
            if not workers:
                _measure(pieces, devices[0])
            for future in futures:
                future.result()
            log.info("Measured %s (%d/%d)", pieces[0][1][0].subject.name, number, len(jobs))
    finally:
        for worker in workers:
            worker.shutdown(kill_workers=True)


def _serve(parent: int, sources: Sources, threads: int) -> None:
    serve(parent, sources)
    torch.set_num_threads(threads)


def _measure(pieces: list[MissingPart], device: str) -> None:
    subject = pieces[0][1][0].subject
    subject.device = device
    with sharing_cores():
        for piece in pieces:
            measure_missing(*piece)
    subject.release()
