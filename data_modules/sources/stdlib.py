"""The running interpreter's own library: real Python that needs no download."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from data_modules.segment.document import RawDocument
from data_modules.settings import CorpusSettings
from data_modules.sources import text
from data_modules.sources.decoding import Reading, read_text

# Installed packages, tests (which many builds omit) and generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def files() -> dict[str, Path]:
    root = Path(sysconfig.get_path("stdlib"))
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _LEFT_OUT and name.isidentifier()]
        found += [Path(folder, n) for n in names if n.endswith(".py") and not n.startswith("_sysconfigdata")]
    return {path.relative_to(root).as_posix(): path for path in sorted(found) if path.is_file()}


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    if settings.path is not None:
        yield from text.read(settings, reading)
        return
    for name, path in files().items():
        yield RawDocument(read_text(path, reading), "python", name)
