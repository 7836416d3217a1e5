"""The running interpreter's own library: real Python that needs no download."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

from data_modules.segment.document import RawDocument
from data_modules.settings import CorpusSettings
from data_modules.sources import text
from data_modules.sources.reading import File, Reading
from hrope.core.walk import walk

# Installed packages, tests (which many builds omit) and generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def files() -> dict[str, Path]:
    root, found = Path(sysconfig.get_path("stdlib")), []
    for folder, subfolders, names in walk(root):
        subfolders[:] = [name for name in subfolders if name not in _LEFT_OUT and name.isidentifier()]
        found += [folder / name for name in names if name.endswith(".py") and not name.startswith("_sysconfigdata")]
    return {path.relative_to(root).as_posix(): path for path in sorted(found) if path.is_file()}


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    if settings.path is not None:
        yield from text.read(settings, reading)
        return
    for name, path in files().items():
        for source in text.texts_of(File(name, path, reading.size_limit), reading):
            yield RawDocument(source.text, "python", name)
