"""The files that `corpus.path` names: which are read, what archives hold, and the splits that their names give."""

import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePath

from data_modules.segment.document import Notes
from data_modules.segment.markup import warn_of_extension
from data_modules.settings import SPLIT_NAMES, CorpusSettings
from data_modules.sources.code import is_code_file
from data_modules.sources.reading import MOST_EXPANSION, File, Reading
from hrope.core.errors import HropeError
from hrope.core.walk import find_files

TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
ARCHIVES = (".tar", ".zip")
CODE = "source code"  # stands for the formats of all languages but Python
SAVED_STATE = "state.json"  # marks a folder that `datasets` has saved
_MANIFEST = re.compile(r"(package(-lock)?|composer|deno|[jt]sconfig(\..+)?)\.json")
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
    if not (readable := of_formats(files, formats, reading)):
        if reading.layout == "code":  # in a language whose extension we do not know
            return [file for file in files if not _is_card(file)]
        raise HropeError(
            f"corpus.path={settings.path} holds no file that corpus={settings.name} reads ({', '.join(sorted(formats))}"
            f"; also compressed). It has {len(files)} other files. {' '.join(reading.notes.warnings)}".strip()
        )
    return readable


def of_formats(files: list[File], formats: Collection[str], reading: Reading) -> list[File]:
    """Those in one of `formats`, less the cards, licences and scripts that lie beside a data set's files."""
    notes, kinds = reading.notes, {file: _kind(file) for file in _without_leftovers(files)}
    readable = [file for file, kind in kinds.items() if kind in formats]
    for file in kinds.keys() - {*readable}:
        notes.count(f"skipped files of an unknown type ({file.format or 'no extension'})")
        warn_of_extension(file.format, f"The {file.format} files were skipped", notes)
    if zips := [file for file in readable if file.format == ".zip" and len(readable) > 1]:
        loose = {(PurePath(file.name).name, file.path.stat().st_size) for file in files}
        idle = {file for file in zips if not _adds_to(loose, file, formats)}
        notes.count("skipped zip files that hold no text, or lie beside their unpacked files", len(idle))
        readable = [file for file in readable if file not in idle]
    if sources := [file for file in readable if kinds[file] == CODE]:
        project = [file for file in readable if not _MANIFEST.fullmatch(PurePath(file.name).name)]
        if reading.layout == "code" or not _are_incidental(sources, [f for f in project if kinds[f] != CODE]):
            notes.count("skipped manifests of packages", len(readable) - len(project))
            readable = project
        else:
            notes.warn(
                f"{len(sources)} source file(s) beside the corpus were skipped, such as {sources[0].name}. "
                "To read the source files as the corpus, give corpus.layout=code."
            )
            readable = [file for file in readable if kinds[file] != CODE]
    data = [file for file in readable if not _is_card(file)]
    if not data or not all(_holds_documents(file) or split_of(file.name) for file in data):
        return readable
    notes.count("skipped cards and licences", len(readable) - len(data))
    return data


def _kind(file: File) -> str:
    if is_archive(file):
        return ".zip" if file.format == ".zip" else ".tar"
    return CODE if is_code(file) and file.format != ".py" else file.format


def is_code(file: File) -> bool:
    return is_code_file(file.format) or is_code_file(file.name)


def _is_card(file: File) -> bool:
    return bool(CARD.fullmatch(PurePath(file.name.lower()).name))


def _are_incidental(sources: list[File], others: list[File]) -> bool:
    """Whether source files are a small part of a corpus, as a download script is. Any larger table makes them so."""
    others = [file for file in others if not _is_card(file)]
    python = sum(file.format == ".py" for file in others)
    limit = sum(file.path.stat().st_size * (1 if _holds_documents(file) else 0.1) for file in others)
    return len(sources) + python < len(others) - python or sum(file.path.stat().st_size for file in sources) < limit


def _without_leftovers(files: list[File]) -> list[File]:
    """A folder from `save_to_disk` lists its Arrow files in state.json. Any others are caches or older shards."""
    folders = {PurePath(file.name).parent for file in files if file.format == ".arrow"}
    listed: dict[PurePath, str] = {}
    for file in files if folders else ():
        if (name := PurePath(file.name)).name == SAVED_STATE and name.parent in folders:
            listed[name.parent] = file.head(file.room).decode(errors="replace")

    def is_leftover(name: PurePath) -> bool:
        is_unlisted = name.suffix == ".arrow" and f'"{name.name}"' not in listed.get(name.parent, "")
        return name.parent in listed and (is_unlisted or name.name == SAVED_STATE)

    return [file for file in files if not is_leftover(PurePath(file.name))] if listed else files


def _adds_to(loose: set[tuple[str, int]], archive: File, formats: Collection[str]) -> bool:
    """Whether a zip file holds anything to read that is not among the `loose` names and sizes."""
    with _opened_zip(archive) as (_, members):
        new = [File(n.name, archive.path, 0) for n, m in members.items() if (n.name, m.file_size) not in loose]
    return any(file.format in formats or (CODE in formats and is_code(file)) for file in new if not _is_card(file))


def _holds_documents(file: File) -> bool:
    return file.format in TABLES or is_archive(file)


def is_archive(file: File) -> bool:
    """OpenWebText's shards are tar files without that extension."""
    if file.format[1:].isalnum():
        return file.format in ARCHIVES
    with file.open() as stream:
        return stream.read(262)[257:] == b"ustar"


@contextmanager
def unpacked(archive: File) -> Iterator[list[File]]:
    """An archive's members, as temporary files under numbers. They share the room that the archive has."""
    archive.head(1)
    with tempfile.TemporaryDirectory() as scratch:
        unpack = _unzip if archive.format == ".zip" else _untar
        members = dict(unpack(archive, (Path(scratch, str(number)) for number in count())))
        sizes = {name: path.stat().st_size for name, path in members.items()}
        total = 1 + sum(sizes.values())
        files = (File(f"{archive.name}/{n}", path, archive.room * sizes[n] // total) for n, path in members.items())
        yield sorted(files, key=lambda file: file.name)


def _is_hidden(name: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.parts)


def _untar(archive: File, paths: Iterator[Path]) -> Iterator[tuple[PurePath, Path]]:
    total = 1
    with archive.open() as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            if member.isfile() and not _is_hidden(name := PurePath(member.name.lstrip("/"))):
                archive.check_expansion(total := total + member.size)
                tar.makefile(member, path := next(paths))
                yield name, path


@contextmanager
def _opened_zip(archive: File) -> Iterator[tuple[zipfile.ZipFile, dict[PurePath, zipfile.ZipInfo]]]:
    """The zip file, and its files by name."""
    try:
        with archive.open() as stream, zipfile.ZipFile(stream) as opened:
            named = ((member.filename.replace("\\", "/").lstrip("/"), member) for member in opened.infolist())
            yield opened, {PurePath(n): m for n, m in named if n.rpartition("/")[2] and not _is_hidden(PurePath(n))}
    except (RuntimeError, ValueError) as error:  # a password, an unknown compression or a damaged name
        raise HropeError(f"Could not read {archive.name}: {error}. Unpack it yourself.") from error


def _unzip(archive: File, paths: Iterator[Path]) -> Iterator[tuple[PurePath, Path]]:
    with _opened_zip(archive) as (opened, members):
        archive.check_expansion(sum(member.file_size for member in members.values()))  # zipfile reads no more
        for name, member in members.items():
            if member.compress_type == zipfile.ZIP_BZIP2:  # zipfile would unpack any amount at once
                raise NotImplementedError("bzip2 within a zip file is not supported")
            with opened.open(member.filename) as source, (path := next(paths)).open("wb") as target:
                shutil.copyfileobj(source, target, 4096)
            yield name, path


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
    if "train" not in found or len(found) == 1 or any(map(is_code, splits)):
        return dict.fromkeys(files)
    alike = {file.format for file in others} & {file.format for file in splits} - {".arrow"}  # saved splits are certain
    if others and (alike or not all(map(_holds_documents, splits))):
        notes.warn(
            f"Some files are named after splits but {others[0].name} is not, so all were pooled and split by "
            "hash. To keep your splits, name only their files, with a glob."
        )
        return dict.fromkeys(files)
    if others:
        notes.warn(f"{len(others)} file(s) that are named after no split were skipped, such as {others[0].name}.")
    notes.count("files whose names gave their split", len(splits))
    return {**splits}
