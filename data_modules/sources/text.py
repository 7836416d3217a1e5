"""A researcher's own files: each file of text, or each row of a table, is a document."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal

from data_modules.segment import unify_line_ends
from data_modules.segment.document import Notes, RawDocument
from data_modules.segment.layout import SAMPLE_CHARS, detect_layout
from data_modules.segment.markup import END_OF_TEXT, strip_gutenberg, warn_of_extension, warn_of_markup
from data_modules.settings import CorpusSettings, Layout
from data_modules.sources import local, records
from data_modules.sources.reading import File, Reading, read_lines
from hrope.core.errors import HropeError

_LAYOUT_OF_FORMAT: dict[str, Layout] = {".md": "markdown", ".markdown": "markdown", ".py": "python"}
_DEEPEST_ARCHIVE = 3


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    prose = () if settings.layout == "python" else (".txt", ".text", ".md", ".markdown")
    formats, notes = (*prose, ".py", ".tar", *local.TABLES), reading.notes

    def read_all(files: list[File], outer_split: str | None, depth: int) -> Iterator[RawDocument]:
        for file, split in local.with_splits(files, notes).items():
            if not local.is_archive(file):
                known = _LAYOUT_OF_FORMAT.get(file.format)
                rows = _rows(file, reading, is_prose=known is None and settings.layout != "python")
                yield from documents(rows, file.name, split or outer_split, settings.layout, notes, known)
            elif depth == _DEEPEST_ARCHIVE:
                raise HropeError(f"{file.name} is an archive within {depth} others. Unpack them first.")
            else:
                with local.unpacked(file) as members:
                    yield from read_all(local.of_formats(members, formats, notes), split or outer_split, depth + 1)

    return read_all(local.readable_files(settings, formats, reading), None, 0)


def _rows(file: File, reading: Reading, is_prose: bool) -> Iterator[tuple[str, str]]:
    if file.format in local.TABLES:
        return ((f"{file.name}, {place}", text) for place, text in records.read_column(file, reading))
    warn_of_extension(file.format, f"{file.name} was read as plain text", reading.notes)
    return texts_of(file, reading, is_prose)


def texts_of(file: File, reading: Reading, at_markers: bool = False) -> Iterator[tuple[str, str]]:
    """The file as one (id, text), or with `at_markers` as one for each stretch between end-of-text markers."""
    name, lines, size = file.name, list[str](), 0
    for number, line in enumerate(read_lines(file, reading), start=1):
        *ended, rest = END_OF_TEXT.split(line) if at_markers and "<" in line else (line,)
        for index, last in enumerate(ended, start=2):
            reading.notes.count("end-of-text markers taken as the end of a document")
            reading.check_size(size + len(last), name)
            yield name, unify_line_ends("".join([*lines, last]))
            name, lines, size = f"{file.name}, line {number}, text {index}", [], 0
        lines.append(rest)
        reading.check_size(size := size + len(rest), name)
    yield name, unify_line_ends("".join(lines))


def documents(
    rows: Iterable[tuple[str, str]], origin: str, split: str | None, told: Literal["auto"] | Layout, notes: Notes,
    known: Layout | None = None,
) -> Iterator[RawDocument]:  # fmt: skip
    """Documents from (id, text) rows, in the layout that is `told`, else `known`, else found in the first rows."""
    layout = known if told == "auto" else told
    rows = ((place, text if layout == "python" else strip_gutenberg(text, notes)) for place, text in rows)
    sample, size = [], 0
    for row in rows:
        sample.append(row)
        if (size := size + len(row[1]) + 1) >= SAMPLE_CHARS:
            break
    if layout != "python":
        warn_of_markup([text for _, text in sample], notes)
    layout = layout or detect_layout((text for _, text in sample), origin, notes)
    for place, text in chain(sample, rows):
        yield RawDocument(text, layout, place, split)
