"""Find the documents of a store that a run has been trained on."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from data_modules.build.cache import cached_stores
from data_modules.build.overlap import Overlap, find_overlap
from data_modules.store import Store
from hrope.core.errors import HropeError
from hrope.core.files import file_digest
from hrope.runs.identity import folder_of_weights, initial_weights_file
from hrope.runs.manifest import CORPUS_FOLDER, Manifest, read_manifest


def overlaps(store: Store, manifest: Manifest, own: Store, cache_dir: str | None) -> Iterator[Overlap]:
    """Compare a store with a run's training text, and with that of the runs that it was initialised from.

    `own` is the run's copy of its corpus.
    """
    given, caches = manifest.config.corpus.store, dict.fromkeys((cache_dir, manifest.config.cache_dir))
    places = [store.folder, *([Path(given).expanduser()] if given else [])]
    places += [folder for cache in caches for folder in cached_stores(own.info.fingerprint, cache)]
    own.check_against(places)
    yield find_overlap(store, own, places, cache_dir)
    if parent := _parent(manifest):
        yield from overlaps(store, *parent, cache_dir)


def _parent(manifest: Manifest) -> tuple[Manifest, Store] | None:
    """The manifest and corpus of the run whose weights this one began with, if it is still there."""
    if manifest.config.init_from is not None:
        with suppress(HropeError, OSError):
            weights = initial_weights_file(manifest.config.init_from)
            parent = read_manifest(folder := folder_of_weights(weights))
            if parent.identity != manifest.identity and file_digest(weights)[:16] == manifest.initial_weights:
                return parent, Store(folder / CORPUS_FOLDER)
    return None
