"""Measurements of a model are stored on disk in parts, under a key made of everything that they depend on."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.heldout import HeldOutDocument, held_out_documents
from hrope.core.files import atomic_write
from hrope.core.seeds import digest
from hrope.core.settings import Settings
from hrope.model.subject import Subject

Arrays = dict[str, np.ndarray]
TOTAL = "total_"  # arrays with this prefix are summed over the documents; the others get a row for each

# Raise this when a change to the model or to any measurement changes the numbers.
_REVISION = 2
_DOCUMENTS_PER_PART = 16
_PART_FILE = "{:04}.npz"


@dataclass(frozen=True)
class Sample:
    """Which held-out windows are measured."""

    split: str
    max_windows: int | None
    max_documents: int | None

    def documents(self, subject: Subject) -> list[HeldOutDocument]:
        return held_out_documents(subject.corpus, self.split, subject.context, self.max_windows, self.max_documents)


class Measurement(Settings):
    """Arrays that are computed by running a model. Its class name and fields are the key of the stored arrays.

    So never rename one, and give it no field that only the statistics need.
    """

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        """Pieces of work whose arrays are joined along their first axis."""
        raise NotImplementedError

    def shared_pass(self) -> Hashable:
        """`PerDocument` measurements for which this value is equal share one forward pass."""
        return self


class PerDocument(Measurement):
    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        """Arrays of the same shapes for every document."""
        raise NotImplementedError

    def measure_with(
        self, others: Sequence[Any], subject: Subject, documents: Sequence[HeldOutDocument]
    ) -> Iterator[list[Arrays]]:
        """For each document, the arrays of this measurement and of the others that share its pass."""
        for document in documents:
            yield [measurement.measure(subject, document) for measurement in (self, *others)]

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        def part(index: int) -> Arrays:
            return _measure_part([self], subject, sample, index)[0]

        return [
            partial(part, index) for index in range(math.ceil(len(sample.documents(subject)) / _DOCUMENTS_PER_PART))
        ]


def _measure_part(sharing: Sequence[Any], subject: Subject, sample: Sample, index: int) -> list[Arrays]:
    documents = sample.documents(subject)[index * _DOCUMENTS_PER_PART :][:_DOCUMENTS_PER_PART]
    joined: list[Arrays] = [{} for _ in sharing]
    for measured in sharing[0].measure_with(sharing[1:], subject, documents):
        rows = [{k: v if k.startswith(TOTAL) else np.asarray(v)[None] for k, v in m.items()} for m in measured]
        joined = [_join(iter(both)) for both in zip(joined, rows, strict=True)]
    return joined


def _join(parts: Iterator[Arrays]) -> Arrays:
    totals: Arrays = {}
    rows: dict[str, list[np.ndarray]] = {}
    for part in parts:
        for key, values in part.items():
            if key.startswith(TOTAL):
                totals[key] = totals.get(key, 0) + values
            else:
                rows.setdefault(key, []).append(values)
    return totals | {key: np.concatenate(values) for key, values in rows.items()}


@dataclass(frozen=True)
class Task:
    """One measurement of one subject, kept below `root`."""

    subject: Subject
    measurement: Measurement
    sample: Sample
    root: Path

    @property
    def folder(self) -> Path:
        name, settings = type(self.measurement).__name__, self.measurement.model_dump(mode="json")
        left_out = sorted(self.subject.corpus.left_out) if self.subject.has_corpus else []
        key = digest([_REVISION, name, settings, self.subject.fingerprint, vars(self.sample), *left_out])
        return self.root / f"{name}-{key[:16]}"

    def _parts(self) -> dict[Path, Callable[[], Arrays]]:
        folder, parts = self.folder, self.measurement.parts(self.subject, self.sample)
        return {folder / _PART_FILE.format(index): part for index, part in enumerate(parts)}

    def missing(self) -> list[int]:
        """The parts that have not been measured."""
        return [index for index, path in enumerate(self._parts()) if not path.exists()]

    def result(self) -> Arrays:
        return _join(_read_or_measure(path, part) for path, part in self._parts().items())


MissingPart = tuple[int, list[Task]]  # a part, and the tasks of one subject that lack it and share a pass


def missing_parts(tasks: list[Task]) -> list[MissingPart]:
    pieces: dict[tuple[Hashable, int], list[Task]] = {}
    for task in {task.folder: task for task in tasks}.values():  # analyses share measurements
        for index in task.missing():
            pieces.setdefault((task.measurement.shared_pass(), index), []).append(task)
    return [(index, sharing) for (_, index), sharing in pieces.items()]


def measure_missing(index: int, tasks: list[Task]) -> None:
    subject, sample, sharing = tasks[0].subject, tasks[0].sample, [task.measurement for task in tasks]
    alone = len(sharing) == 1
    parts = [sharing[0].parts(subject, sample)[index]()] if alone else _measure_part(sharing, subject, sample, index)
    for task, arrays in zip(tasks, parts, strict=True):
        _write(task.folder / _PART_FILE.format(index), arrays)


def _write(path: Path, arrays: Arrays) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    with atomic_write(path) as file:
        file.write(buffer.getvalue())


def _read(path: Path) -> Arrays:
    """Read a stored part. A zip file has a checksum of each member, and says at its end how many members it has."""
    data = path.read_bytes()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if archive.testzip() or len(archive.namelist()) != int.from_bytes(data[-12:-10], "little"):
            raise zipfile.BadZipFile(path)
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return dict(arrays)


def _read_or_measure(path: Path, part: Callable[[], Arrays]) -> Arrays:
    try:
        return _read(path)
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        arrays = part()
        _write(path, arrays)
        return arrays
