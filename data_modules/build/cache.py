"""Find the store for some settings in the cache, or build it there once."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock, Timeout

from data_modules import sources
from data_modules.build.builder import build_store
from data_modules.build.tokenizer import end_of_text, load_named, local_file
from data_modules.settings import OPERATIONAL, CorpusSettings
from data_modules.store import FORMAT_VERSION, INFO_FILE, Store, is_whole
from hrope.core.errors import HropeError, log
from hrope.core.files import PARTIAL_SUFFIX, atomic_write, expand, file_digest, safe_name, writing
from hrope.core.plugins import Plugin
from hrope.core.seeds import digest

# Raise this when a change to the readers or segmenters makes the same input give another store.
_READER_REVISION = 5


def cache_root(cache_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hrope"
    return Path(cache_dir or os.environ.get("HROPE_CACHE") or default).expanduser()


def store_key(settings: CorpusSettings) -> str:
    """A hash of the settings and of the input's content, wherever the input lies."""
    chosen = settings.model_dump(exclude=OPERATIONAL - {"max_document_mb"}, exclude_defaults=True)
    if isinstance(settings.source, Plugin):
        chosen["code"] = settings.source.source_digest()
    try:
        if file := local_file(settings.tokenizer):
            # The config files beside it take part in choosing the end-of-text token.
            chosen["tokenizer"] = file_digest(file), end_of_text(load_named(str(file)))
        content = {name: file_digest(path) for name, path in sources.input_files(settings).items()}
    except OSError as error:
        raise HropeError(f"Could not read {error.filename}: {error.strerror}.") from error
    # Python's own tokenizer and Unicode tables take part in segmenting, and they differ between its versions.
    return digest([FORMAT_VERSION, _READER_REVISION, sys.version_info[:2], chosen, content])[:16]


def open_store(settings: CorpusSettings, cache_dir: str | None = None, dump: Path | None = None) -> Store:
    """The store that `corpus.store` names, or else the cached store, which is built if it is missing or damaged."""
    if settings.store is not None:
        if dump is not None:
            raise HropeError("dump= needs the corpus's files. Give corpus.path= instead of corpus.store=.")
        return Store(Path(settings.store).expanduser()).checked()
    folder = cache_root(cache_dir) / "stores" / f"{safe_name(settings.name)}-{store_key(settings)}"
    if dump is not None:
        _check_dump(dump, settings)
    with writing(folder):
        if dump is not None or not is_whole(folder):
            _build_once(settings, folder, dump)
    return Store(folder)


def cached_stores(fingerprint: str, cache_dir: str | None) -> Iterator[Path]:
    """The folders in the cache that claim to hold a store with that content."""
    for info in sorted(cache_root(cache_dir).glob(f"stores/*/{INFO_FILE}")):
        with suppress(OSError):  # another job may be replacing it
            if f'"{fingerprint}"'.encode() in info.read_bytes():
                yield info.parent


def _check_dump(dump: Path, settings: CorpusSettings) -> None:
    """Refuse a dump that would replace an input, or be read as an input the next time."""
    inputs = [*sources.input_files(settings).values(), local_file(settings.tokenizer)]
    if os.path.exists(dump) and any(file and file.samefile(dump) for file in inputs):  # noqa: PTH110
        raise HropeError(f"dump={dump} is one of the corpus's own files, and would be overwritten. Name another.")
    if settings.path is not None:
        target = dump.resolve()
        pattern = str(Path(settings.path).expanduser().resolve())
        matched = fnmatch(str(target), pattern.replace("**/", "")) if "**" in pattern else target.match(pattern)
        if matched or any(folder.resolve() in target.parents for folder in expand(settings.path)):
            raise HropeError(
                f"dump={dump} lies within corpus.path={settings.path}, so it would be read as a part of the corpus. "
                "Name a file outside."
            )


def _build_once(settings: CorpusSettings, folder: Path, dump: Path | None) -> None:
    """Build the store in a scratch folder and move it into place, unless another process has done so meanwhile."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process that is preparing %s", settings.name)
        held = lock.acquire()
    with held:
        if not is_whole(folder) and folder.is_dir():
            log.warning("The cached store %s is damaged, and is built again.", folder)
            shutil.rmtree(folder)
        if dump is None and folder.is_dir():
            return
        log.info("Preparing the corpus %s", settings.name)
        for stale in folder.parent.glob(f".{folder.name}.*{PARTIAL_SUFFIX}"):
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, f".{folder.name}.", folder.parent) as scratch:
            built = Path(scratch, "store")
            built.mkdir()
            with atomic_write(dump) if dump else nullcontext() as file:
                build_store(settings, built, file)
            if not folder.is_dir():
                built.rename(folder)
        if dump is None:
            log.info("%s", "; ".join(f"{count:,} {what}" for what, count in Store(folder).info.notes.items()))
