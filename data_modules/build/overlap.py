"""Which of one store's held-out documents repeat the training text of another."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from data_modules.build.cache import cache_root
from data_modules.settings import SPLITS
from data_modules.store import Store, is_whole
from data_modules.store.checksums import is_intact, with_checksum
from data_modules.store.shingles import SKETCH_FILE, HashedText, HeldOutIndex, Sketch
from hrope.core.errors import HropeError
from hrope.core.files import write_json
from hrope.core.seeds import digest

log = logging.getLogger("hrope")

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
    same = store.info.fingerprint == training.info.fingerprint
    if same and (store.has_sketch or training.has_sketch):
        return Overlap([])  # its repeats were left out when it was built

    def cached(method: str, compare: Callable[[], Overlap | None]) -> Overlap | None:
        key = digest([_REVISION, method, store.info.fingerprint, training.info.fingerprint])
        return _read_or_compare(cache_root(cache_dir) / "overlaps" / f"{key[:16]}.json", compare)

    overlap = cached("store", partial(_against_store, store, training, places))
    if overlap is None and training.has_sketch:
        overlap = cached("sketch", partial(_against_sketch, store, training))
    return overlap or Overlap([], 0 if same else sum(store.info.splits[name].documents for name in SPLITS[1:]))


def _read_or_compare(path: Path, compare: Callable[[], Overlap | None]) -> Overlap | None:
    with suppress(OSError, ValueError):
        if is_intact(data := json.loads(path.read_bytes())):
            return Overlap(data["repeats"], data["unchecked"])
    if overlap := compare():
        with suppress(HropeError):  # the cache may be read-only
            write_json(path, with_checksum(vars(overlap)))
    return overlap


def _against_store(store: Store, training: Store, places: Iterable[Path]) -> Overlap | None:
    folder = next((place for place in places if is_whole(place, fingerprint=training.info.fingerprint)), None)
    if folder is None:
        return None
    log.info("Comparing the held-out documents of %s with the training text in %s", store.info.settings.name, folder)
    documents = _held_out(store)
    index = HeldOutIndex(list(documents.values()))
    for text in _texts(Store(folder), "train"):
        index.add_training_text(text)
    return Overlap([name for name, repeats in zip(documents, index.repeats(), strict=True) if repeats])


def _against_sketch(store: Store, training: Store) -> Overlap:
    sketch, documents = Sketch(training.checked(SPLITS[1:]).folder / SKETCH_FILE), _held_out(store)
    repeats = [name for name, text in documents.items() if sketch.is_repeated_by(text)]
    return Overlap(repeats, sum(not sketch.can_judge(text) for text in documents.values()))


def _held_out(store: Store) -> dict[str, HashedText]:
    splits = filter(store.has, SPLITS[1:])
    return {f"{name}/{index}": text for name in splits for index, text in enumerate(_texts(store, name))}


def _texts(store: Store, name: str) -> Iterator[HashedText]:
    split, batch, first = store.split(name), [], 0
    for start, stop in map(split.extent, range(len(split))):
        batch.append(split.stream.tokens[start:stop].tolist())
        if stop - first >= _DECODED_AT_ONCE or stop + 1 == len(split.stream):
            yield from map(HashedText.of, store.encoder.tokenizer.decode_batch(batch, skip_special_tokens=False))
            batch, first = [], stop
