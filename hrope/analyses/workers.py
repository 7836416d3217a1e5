"""Run the measurements of several subjects side by side: one process per GPU, or the cores shared out."""

import logging
import os
from concurrent.futures import as_completed

import torch
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from data_modules.base import HropeError
from data_modules.waiting import serve
from hrope.analyses.groups import partition
from hrope.analyses.measurement import Task

log = logging.getLogger("hrope")

_THREADS_PER_WORKER = 4


def choose_devices(device: str, workers: int | None) -> list[str]:
    """A device for each worker."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = {"cuda": gpus, "mps": ["mps"] * torch.backends.mps.is_available(), "cpu": ["cpu"]}
    present = {name: devices for name, devices in present.items() if devices} | {gpu: [gpu] for gpu in gpus}
    devices = present.get(next(iter(present)) if device == "auto" else device)
    if devices is None:
        raise HropeError(f"device={device} is not available here. Choices: auto, {', '.join(present)}.")
    cpu_workers = max(min(2, cpu_count()), cpu_count() // _THREADS_PER_WORKER)
    count = workers or (cpu_workers if devices == ["cpu"] else len(devices))
    return [devices[index % len(devices)] for index in range(count)]


def measure_all(tasks: list[Task], devices: list[str]) -> None:
    jobs = partition((task for task in tasks if not task.is_done()), lambda task: id(task.subject))
    devices = devices[: len(jobs)]
    if jobs:
        log.info("Measuring %d model(s) on %s", len(jobs), ", ".join(devices))
    if len(devices) <= 1:
        for number, job in enumerate(jobs, start=1):
            log.info("Measured %s (%d/%d)", _measure(job, devices[0]), number, len(jobs))
        return
    setup = os.getpid(), max(1, cpu_count() // len(devices))
    workers = [ProcessPoolExecutor(1, initializer=_serve, initargs=setup) for _ in devices]
    try:
        lanes = [index % len(devices) for index in range(len(jobs))]
        futures = [workers[lane].submit(_measure, job, devices[lane]) for job, lane in zip(jobs, lanes, strict=True)]
        for number, future in enumerate(as_completed(futures), start=1):
            log.info("Measured %s (%d/%d)", future.result(), number, len(jobs))
    finally:
        for worker in workers:
            worker.shutdown(kill_workers=True)


def _serve(parent: int, threads: int) -> None:
    serve(parent)
    torch.set_num_threads(threads)


def _measure(tasks: list[Task], device: str) -> str:
    subject = tasks[0].subject
    subject.device = device
    for task in tasks:
        task.complete()
    subject.release()
    return subject.name
