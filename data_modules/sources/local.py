"""The files that `corpus.path` names: which are read, what archives hold, and the splits that their names give."""

import re
import tarfile
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from data_modules.segment.document import Notes
from data_modules.segment.markup import warn_of_extension
from data_modules.settings import SPLIT_NAMES, CorpusSettings
from data_modules.sources.reading import MOST_EXPANSION, File, Reading
from hrope.core.errors import HropeError
from hrope.core.walk import find_files

TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
CARD = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([._-].*)?\.(md|txt)|dataset_(infos?|dict)\.json"
)


def readable_files(settings: CorpusSettings, formats: Collection[str], reading: Reading) -> list[File]:
    """The files of `corpus.path` in one of `formats`. A file named on its own is always tried."""
    assert settings.path is not None
    found = find_files(settings.path, "corpus.path").items()
    files = [File(name, path, max(reading.size_limit, MOST_EXPANSION * path.stat().st_size)) for name, path in found]
    if Path(settings.path).expanduser().is_file():
        return files
    if not (readable := of_formats(files, formats, reading.notes)):
        raise HropeError(
            f"corpus.path={settings.path} holds no file that corpus={settings.name} reads ({', '.join(sorted(formats))}"
            f"; also compressed). It has {len(files)} other files. {' '.join(reading.notes.warnings)}".strip()
        )
    return readable


def of_formats(files: list[File], formats: Collection[str], notes: Notes) -> list[File]:
    """Those in one of `formats`, less the cards and licences that lie beside a data set's files."""
    readable = [file for file in files if (".tar" if is_archive(file) else file.format) in formats]
    for file in {*files} - {*readable}:
        notes.count(f"skipped files of an unknown type ({file.format or 'no extension'})")
        warn_of_extension(file.format, f"The {file.format} files were skipped", notes)
    data = [file for file in readable if not CARD.fullmatch(PurePath(file.name.lower()).name)]
    if not data or not all(_holds_documents(file) or split_of(file.name) for file in data):
        return readable
    notes.count("skipped cards and licences", len(readable) - len(data))
    return data


def _holds_documents(file: File) -> bool:
    return file.format in TABLES or is_archive(file)


def is_archive(file: File) -> bool:
    """OpenWebText's shards are tar files without that extension."""
    if file.format[1:].isalnum():
        return file.format == ".tar"
    with file.open() as stream:
        return stream.read(262)[257:] == b"ustar"


@contextmanager
def unpacked(archive: File) -> Iterator[list[File]]:
    """A tar file's members, as temporary files under numbers. They share the room that the archive has."""
    archive.head(1)
    with tempfile.TemporaryDirectory() as scratch:
        members, total = {}, 1
        with archive.open() as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            for number, member in enumerate(tar):
                name = PurePath(member.name.lstrip("/"))
                if member.isfile() and not any(part.startswith(".") for part in name.parts):
                    archive.check_expansion(total := total + member.size)
                    tar.makefile(member, path := Path(scratch, str(number)))
                    members[f"{archive.name}/{name}"] = path, member.size
        yield [File(name, path, archive.room * size // total) for name, (path, size) in sorted(members.items())]


def split_of(name: str) -> str | None:
    """The one split that a file's name gives, or else its nearest folder's name."""
    for part in reversed(PurePath(name.lower()).parts):
        splits = {SPLIT_NAMES[word] for word in re.split(r"[^a-z]+", part) if word in SPLIT_NAMES}
        if len(splits) == 1:
            return splits.pop()
    return None


def with_splits(files: list[File], notes: Notes) -> dict[File, str | None]:
    """The files to read, and their splits. A lone `test.txt`, or a `test/` among code, is no split."""
    splits = {file: split for file in files if (split := split_of(file.name))}
    found, others = set(splits.values()), [file for file in files if file not in splits]
    if "train" not in found or len(found) == 1 or any(file.format == ".py" for file in splits):
        return dict.fromkeys(files)
    if others and (not all(map(_holds_documents, splits)) or {f.format for f in others} & {f.format for f in splits}):
        notes.warn(
            f"Some files are named after splits but {others[0].name} is not, so all were pooled and split by "
            "hash. To keep your splits, name only their files, with a glob."
        )
        return dict.fromkeys(files)
    if others:
        notes.warn(f"{len(others)} file(s) that are named after no split were skipped, such as {others[0].name}.")
    notes.count("files whose names gave their split", len(splits))
    return {**splits}
