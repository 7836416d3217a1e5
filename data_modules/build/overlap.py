"""Which of one store's held-out documents repeat the training text of another."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from data_modules.build.cache import cache_root
from data_modules.settings import SPLITS
from data_modules.store import Store, is_whole
from data_modules.store.checksums import is_intact, with_checksum
from data_modules.store.shingles import SKETCH_FILE, HashedText, HeldOutIndex, Sketch
from hrope.core.errors import HropeError, log
from hrope.core.files import write_json
from hrope.core.seeds import digest

# Raise this when a change to `shingles.py` makes other documents count as repeats.
_REVISION = 1
_DECODED_AT_ONCE = 2**20  # tokens


@dataclass(frozen=True)
class Overlap:
    repeats: list[str]  # the documents' names, such as "test/17"
    unchecked: int = 0  # how many documents could not be compared


def find_overlap(store: Store, training: Store, places: Iterable[Path], cache_dir: str | None) -> Overlap:
    """Compare `store` with the training text of a run, whose copy of its corpus is `training`.

    That copy has only a sketch of the text, so the whole store is used if it lies at one of the `places`.
    """
    fingerprint = training.info.fingerprint
    is_same = store.info.fingerprint == fingerprint
    if is_same and (store.has_sketch or training.has_sketch):
        return Overlap([])  # the repeats were left out when the store was built

    def cache_file(method: str) -> Path:
        key = digest([_REVISION, method, store.info.fingerprint, fingerprint])
        return cache_root(cache_dir) / "overlaps" / f"{key[:16]}.json"

    path = cache_file("store")
    if overlap := _read(path):
        return overlap
    if whole := next((place for place in places if is_whole(place, fingerprint=fingerprint)), None):
        log.info("Comparing the held-out documents of %s with the training text in %s", store.info.settings.name, whole)
        documents = _held_out(store)
        index = HeldOutIndex(documents.values())
        for text in _texts(Store(whole), "train"):
            index.add_training_text(text)
        sketch = index.sketch()
    elif training.has_sketch:
        path = cache_file("sketch")
        if overlap := _read(path):
            return overlap
        sketch = Sketch.read(training.checked(SPLITS[1:]).folder / SKETCH_FILE)
        documents = _held_out(store)
    else:
        return Overlap([], 0 if is_same else sum(store.info.splits[name].documents for name in SPLITS[1:]))
    repeats = [name for name, text in documents.items() if sketch.is_repeated_by(text)]
    overlap = Overlap(repeats, sum(not sketch.can_judge(text) for text in documents.values()))
    with suppress(HropeError):  # the cache may be read-only
        write_json(path, with_checksum(vars(overlap)))
    return overlap


def _read(path: Path) -> Overlap | None:
    """The cached result of a comparison, unless it is missing or damaged."""
    with suppress(OSError, ValueError):
        data = json.loads(path.read_bytes())
        if is_intact(data):
            return Overlap(data["repeats"], data["unchecked"])
    return None


def _held_out(store: Store) -> dict[str, HashedText]:
    splits = filter(store.has, SPLITS[1:])
    return {f"{name}/{index}": text for name in splits for index, text in enumerate(_texts(store, name))}


def _texts(store: Store, name: str) -> Iterator[HashedText]:
    """Decode and hash the documents of a split."""
    split = store.split(name)
    extents = map(split.extent, range(len(split)))
    for _, group in groupby(extents, key=lambda extent: extent[0] // _DECODED_AT_ONCE):
        batch = [split.stream.tokens[start:stop].tolist() for start, stop in group]
        yield from map(HashedText.of, store.encoder.tokenizer.decode_batch(batch, skip_special_tokens=False))
