"""The files that `corpus.path` names: which of them are read, and the splits that their names give."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from data_modules.segment.document import Notes
from data_modules.settings import SPLIT_NAMES
from data_modules.sources.detect import MARKUP_OF_EXTENSION, is_code_file, warn_of_extension
from data_modules.sources.reading import MOST_EXPANSION, File, Reading, is_text, zip_members
from hrope.core.errors import HropeError
from hrope.core.files import find_files

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (*JSON, ".csv", ".tsv", ".parquet", ".arrow")
ARCHIVES = (".tar", ".zip")
CODE = "source code"  # stands for the formats of all languages but Python
SAVED_STATE = "state.json"  # marks a folder that `datasets` has saved
CARD = re.compile(  # the files that describe a data set
    r"(readme|licen[cs]e|copying|notice|citation|changelog)(([._-].*)?\.(md|txt))?|dataset_(infos?|dict)\.json"
)
_MANIFEST = re.compile(r"(package(-lock)?|composer|deno|[jt]sconfig(\..+)?)\.json")


def readable_files(formats: Collection[str], reading: Reading) -> list[File]:
    """The files of `corpus.path` in one of `formats`. A file named on its own is always tried."""
    assert reading.path is not None
    found = find_files(reading.path, "corpus.path").items()
    files = [File(name, path, max(reading.size_limit, MOST_EXPANSION * path.stat().st_size)) for name, path in found]
    if Path(reading.path).expanduser().is_file():
        return files
    if readable := of_formats(files, formats, reading):
        return readable
    if reading.layout == "code":  # in a language whose extension we do not know
        return _without_cards(files)
    raise HropeError(
        f"corpus.path={reading.path} holds no file that corpus={reading.name} reads ({', '.join(sorted(formats))}"
        f"; also compressed). It has {len(files)} other files. {' '.join(reading.notes.warnings)}".strip()
    )


def of_formats(files: list[File], formats: Collection[str], reading: Reading) -> list[File]:
    """The files in one of `formats`, less the cards, licences and scripts that lie beside a data set's files."""
    notes = reading.notes
    files = _without_leftovers(files)
    wanted = {file for file in files if _kind(file) in formats or (".tar" in formats and is_archive(file))}
    if ".txt" in formats:
        wanted = _with_unknown_types(files, wanted)
    readable = []
    for file in files:
        if file in wanted:
            readable.append(file)
        else:
            notes.count(f"skipped files of an unknown type ({file.format or 'no extension'})")
            warn_of_extension(file.format, f"The {file.format} files were skipped", notes)

    zips = [file for file in readable if file.format == ".zip"]
    if zips and len(readable) > 1:
        loose = {(file.base_name, file.size) for file in files}
        for file in zips:
            if not _adds_to(loose, file, formats):
                notes.count("skipped zip files that hold no text, or lie beside their unpacked files")
                readable.remove(file)

    scripts = [file for file in readable if _kind(file) == CODE]
    if scripts:
        project = [file for file in readable if not _MANIFEST.fullmatch(file.base_name)]
        if reading.layout != "code" and _are_incidental(scripts, project):
            notes.warn(
                f"{len(scripts)} source file(s) beside the corpus were skipped, such as {scripts[0].name}. "
                "To read the source files as the corpus, give corpus.layout=code."
            )
            readable = [file for file in readable if _kind(file) != CODE]
        else:
            notes.count("skipped manifests of packages", len(readable) - len(project))
            readable = project

    data = _without_cards(readable)
    if data and all(_holds_documents(file) or split_of(file) for file in data):
        notes.count("skipped cards and licences", len(readable) - len(data))
        return data
    return readable


def _with_unknown_types(files: list[File], known: set[File]) -> set[File]:
    """The `known` files, and the text files of other types if those are the corpus, as in wikiextractor's folders.

    That text must be nine tenths of all that could be read. A log or a licence beside a corpus is no part of it.
    """
    usable = {file for file in _without_cards(files) if file.format not in MARKUP_OF_EXTENSION}
    least = 9 * _size(usable & known)
    if _size(usable - known) <= least:  # so that the pictures beside a corpus need not be opened
        return known
    texts = set(filter(is_text, usable - known))
    return texts | (usable & known) if _size(texts) > least else known


def _size(files: Collection[File]) -> int:
    return sum(file.size for file in files)


def is_source_file(file: File) -> bool:
    """Whether a file's name is that of source code."""
    return is_code_file(file.format) or is_code_file(file.name)


def is_archive(file: File) -> bool:
    """Whether a file is a tar or zip file. OpenWebText's shards are tar files without that extension."""
    if file.format[1:].isalnum():
        return file.format in ARCHIVES
    with file.open() as stream:
        return stream.read(262)[257:] == b"ustar"


def _kind(file: File) -> str:
    """A file's format, or CODE for source files other than Python's."""
    return CODE if is_source_file(file) and file.format != ".py" else file.format


def _holds_documents(file: File) -> bool:
    return file.format in TABLES or is_archive(file)


def _without_cards(files: list[File]) -> list[File]:
    return [file for file in files if not CARD.fullmatch(file.base_name.lower())]


def _are_incidental(scripts: list[File], files: list[File]) -> bool:
    """Whether the `scripts` are a small part of the `files`, as a download script is.

    They are so if prose and tables outnumber all source files, or if the scripts are smaller than the tables and
    archives plus a tenth of the other files.
    """
    others = [file for file in _without_cards(files) if _kind(file) != CODE]
    python_files = sum(file.format == ".py" for file in others)
    is_outnumbered = len(scripts) + python_files < len(others) - python_files
    limit = sum(file.size if _holds_documents(file) else 0.1 * file.size for file in others)
    return is_outnumbered or _size(scripts) < limit


def _without_leftovers(files: list[File]) -> list[File]:
    """A folder from `save_to_disk` lists its Arrow files in state.json. Any others are caches or older shards."""
    leftovers = set()
    for state in files:
        if state.base_name == SAVED_STATE:
            shards = [file for file in files if file.folder == state.folder and file.name.endswith(".arrow")]
            if shards:
                listed = state.head(state.room).decode(errors="replace")
                leftovers.add(state)
                leftovers.update(file for file in shards if f'"{file.base_name}"' not in listed)
    return [file for file in files if file not in leftovers]


def _adds_to(loose: set[tuple[str, int]], archive: File, formats: Collection[str]) -> bool:
    """Whether a zip file holds anything to read that is not among the `loose` files' names and sizes."""
    with archive.open() as stream:
        members = zip_members(zipfile.ZipFile(stream))
    new = [File(name.name, archive.path, 0) for name, member in members if (name.name, member.file_size) not in loose]
    return any(_kind(file) in formats for file in _without_cards(new))


# Splits


def split_of(file: File) -> str | None:
    """The one split that a file's name gives, or else its nearest folder's name."""
    for part in reversed(file.name.lower().split("/")):
        splits = {SPLIT_NAMES[word] for word in re.split(r"[^a-z]+", part) if word in SPLIT_NAMES}
        if len(splits) == 1:
            return splits.pop()
    return None


def with_splits(files: list[File], notes: Notes) -> dict[File, str | None]:
    """The files to read, and their splits. A lone `test.txt`, or a `test/` among code, is no split."""
    named = {file: split_of(file) for file in files if split_of(file)}
    splits = set(named.values())
    if "train" not in splits or len(splits) == 1 or any(map(is_source_file, named)):
        return dict.fromkeys(files)
    if others := [file for file in files if file not in named]:
        # Files of another type beside tables are skipped. So is a saved data set's split with an unknown name.
        shared_formats = {file.format for file in others} & {file.format for file in named} - {".arrow"}
        if shared_formats or not all(map(_holds_documents, named)):
            notes.warn(
                f"Some files are named after splits but {others[0].name} is not, so all were pooled and split by "
                "hash. To keep your splits, name only their files, with a glob."
            )
            return dict.fromkeys(files)
        notes.warn(f"{len(others)} file(s) that are named after no split were skipped, such as {others[0].name}.")
    notes.count("files whose names gave their split", len(named))
    return named
