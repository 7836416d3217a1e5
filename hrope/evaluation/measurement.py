"""Measurements of a model: arrays that are computed in parts, side by side, and kept on disk beside the run.

The key of the stored arrays is made of everything that the arrays depend on, so nothing is measured twice.
"""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from joblib import cpu_count

from data_modules.heldout import HeldOutDocument, held_out_documents
from hrope.core.devices import choose_device, cuda_devices, sharing_cores
from hrope.core.errors import log
from hrope.core.files import atomic_write
from hrope.core.processes import Pool, asked_threads
from hrope.core.seeds import digest
from hrope.core.settings import Settings
from hrope.model.subject import Subject
from hrope.runs.differences import partition

Arrays = dict[str, np.ndarray]

_REVISION = 2  # raise this when a change to the model or to any measurement changes the numbers
_DOCUMENTS_PER_PART = 16
_THREADS_PER_WORKER = 4
_PARTS_PER_WORKER = 6  # less work than this does not repay the start of a process


@dataclass(frozen=True)
class Sample:
    """Which held-out windows are measured."""

    split: str
    max_windows: int | None
    max_documents: int | None

    def documents(self, subject: Subject) -> list[HeldOutDocument]:
        return held_out_documents(subject.corpus, self.split, subject.context, self.max_windows, self.max_documents)


class Measurement(Settings):
    """Arrays that are computed by running a model.

    The class name and the fields are the key of the stored arrays. So never rename a measurement, and give it no
    field that only the statistics need.
    """

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        """Pieces of work, each stored in a file of its own. Their arrays are joined along the first axis."""
        return [partial(self.measure_whole, subject, sample)]

    def measure_whole(self, subject: Subject, sample: Sample) -> Arrays:
        """The arrays of a measurement that has only one part."""
        raise NotImplementedError

    def shared_pass(self) -> Hashable:
        """`PerDocument` measurements for which this value is equal share one forward pass."""
        return self


class PerDocument(Measurement):
    """A measurement whose arrays have a row for each document. An array named `total_...` is summed instead."""

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        """One document's arrays. Their shapes are the same for every document."""
        raise NotImplementedError

    def measure_with(
        self, others: Sequence[Any], subject: Subject, documents: Sequence[HeldOutDocument]
    ) -> Iterator[list[Arrays]]:
        """For each document, the arrays of this measurement and then of the others that share its pass."""
        for document in documents:
            yield [self.measure(subject, document)]

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        def part(number: int) -> Arrays:
            return _measure_documents([self], subject, sample, number)[0]

        count = math.ceil(len(sample.documents(subject)) / _DOCUMENTS_PER_PART)
        return [partial(part, number) for number in range(count)]


def _measure_documents(sharing: Sequence[Any], subject: Subject, sample: Sample, number: int) -> list[Arrays]:
    """One part of each of the `PerDocument` measurements that are `sharing` a pass."""
    documents = sample.documents(subject)[number * _DOCUMENTS_PER_PART :][:_DOCUMENTS_PER_PART]
    by_document = sharing[0].measure_with(sharing[1:], subject, documents)
    return [_join(arrays, np.stack) for arrays in zip(*by_document, strict=True)]


def _join(pieces: Sequence[Arrays], combine: Callable[..., np.ndarray]) -> Arrays:
    """Add up the pieces' totals, and `combine` their other arrays."""
    joined = {}
    for name in pieces[0]:
        arrays = [piece[name] for piece in pieces]
        joined[name] = reduce(np.add, arrays) if name.startswith("total_") else combine(arrays)
    return joined


# Keeping the arrays on disk


@dataclass(frozen=True)
class Request:
    """One measurement of one subject, which is kept below the folder `root`."""

    subject: Subject
    measurement: Measurement
    sample: Sample
    root: Path

    @cached_property
    def folder(self) -> Path:
        name = type(self.measurement).__name__
        settings = self.measurement.model_dump(mode="json")
        left_out = sorted(self.subject.corpus.left_out) if self.subject.has_corpus else []
        key = digest([_REVISION, name, settings, self.subject.fingerprint, vars(self.sample), *left_out])
        return self.root / f"{name}-{key[:16]}"

    def file(self, number: int) -> Path:
        """The file that keeps the part of that number."""
        return self.folder / f"{number:04}.npz"

    def parts(self) -> list[Callable[[], Arrays]]:
        return self.measurement.parts(self.subject, self.sample)

    def result(self) -> Arrays:
        """The arrays of all the parts, from the disk where they are there."""
        parts = [_read_or_measure(self.file(number), part) for number, part in enumerate(self.parts())]
        return _join(parts, np.concatenate)


def _write(path: Path, arrays: Arrays) -> None:
    buffer = io.BytesIO()  # a zip file whose disk is full would raise again when it is collected
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    with atomic_write(path) as file:
        file.write(buffer.getvalue())


def _read_or_measure(path: Path, measure: Callable[[], Arrays]) -> Arrays:
    """Read a stored part. Measure and store the part if its file is missing or damaged."""
    try:
        data = path.read_bytes()
        archive = zipfile.ZipFile(io.BytesIO(data))
        # Reading a whole member checks its checksum. The end of the file says how many members there should be.
        arrays = {name.removesuffix(".npy"): np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
        if len(arrays) == int.from_bytes(data[-12:-10], "little"):
            return arrays
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        pass
    arrays = measure()
    _write(path, arrays)
    return arrays


# Measuring side by side


class _MissingPart(NamedTuple):
    """The number of a part, and the requests that lack the part and share a pass over one subject."""

    subject: Subject
    number: int
    requests: list[Request]


def choose_devices(device: str, workers: int | None) -> list[str]:
    """A device for each worker. By default there is one worker for each GPU, or for every four cores."""
    chosen = choose_device(device, "device")
    devices = cuda_devices() if chosen == "cuda" else [chosen]
    cpu_workers = max(min(2, cpu_count()), cpu_count() // _THREADS_PER_WORKER)
    count = workers or (cpu_workers if chosen == "cpu" else len(devices))
    return [devices[index % len(devices)] for index in range(count)]


def measure_all(requests: Iterable[Request], devices: list[str]) -> None:
    """Measure and store what is missing. Each worker takes a share of every subject, so even one run uses them all."""
    missing: dict[Hashable, _MissingPart] = {}
    for request in dict.fromkeys(requests):  # analyses share measurements
        for number in range(len(request.parts())):
            if not request.file(number).exists():
                key = id(request.subject), request.measurement.shared_pass(), number
                missing.setdefault(key, _MissingPart(request.subject, number, [])).requests.append(request)
    if not missing:
        return
    by_subject = partition(missing.values(), lambda part: id(part.subject))
    count = min(len(devices), max(1, len(missing) // _PARTS_PER_WORKER))
    log.info("Measuring %d model(s) on %s", len(by_subject), ", ".join(devices[:count]))
    with ExitStack() as stack:
        # Each device has a pool of its own, so that no process holds memory on two GPUs. A lone worker is this process.
        pools = [stack.enter_context(Pool(1 if count > 1 else 0)) for _ in range(count)]
        shares = [
            [pool.submit(_measure, parts[i::count], devices[i], count) for i, pool in enumerate(pools[: len(parts)])]
            for parts in by_subject
        ]
        for done, results in enumerate(shares):
            for wait in results:
                wait()
            log.info("Measured %s (%d/%d)", by_subject[done][0].subject.name, done + 1, len(shares))


def _measure(parts: list[_MissingPart], device: str, workers: int) -> None:
    """Do one worker's share of one subject."""
    if workers > 1:
        torch.set_num_threads(asked_threads() or max(1, cpu_count() // workers))
    subject = parts[0].subject
    subject.device = device
    with sharing_cores():
        for _, number, requests in parts:
            if len(requests) > 1:
                sharing = [request.measurement for request in requests]
                measured = _measure_documents(sharing, subject, requests[0].sample, number)
            else:
                measured = [requests[0].parts()[number]()]
            for request, arrays in zip(requests, measured, strict=True):
                _write(request.file(number), arrays)
    subject.release()
