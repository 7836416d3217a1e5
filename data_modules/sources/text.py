"""A researcher's own files: each file of text, or each row of a table, is a document."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Literal

from data_modules.segment import unify_line_ends
from data_modules.segment.document import Notes, RawDocument
from data_modules.segment.layout import SAMPLE_CHARS, detect_layout
from data_modules.segment.markup import END_OF_TEXT, join_pages, strip_gutenberg, warn_of_extension, warn_of_markup
from data_modules.settings import CODE_LAYOUTS, CorpusSettings, Layout
from data_modules.sources import code, local, records
from data_modules.sources.columns import PlacedText
from data_modules.sources.plain import RARE, PlainFiles
from data_modules.sources.reading import File, Reading, read_lines
from hrope.core.errors import HropeError

_LAYOUT_OF_FORMAT: dict[str, Layout] = {".md": "markdown", ".markdown": "markdown", ".py": "python"}
_DEEPEST_ARCHIVE = 3


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    prose = () if settings.layout in CODE_LAYOUTS else (".txt", ".text", ".md", ".markdown")
    other_code = (local.CODE,) if settings.layout in ("auto", "code") else ()
    formats, notes = (*prose, ".py", *other_code, *local.ARCHIVES, *local.TABLES), reading.notes
    plain = PlainFiles(notes)

    def read_all(files: list[File], outer_split: str | None, depth: int) -> Iterator[RawDocument]:
        for file, split in local.with_splits(files, notes).items():
            if not local.is_archive(file):
                yield from _file_documents(file, split or outer_split, reading, plain)
            elif depth == _DEEPEST_ARCHIVE:
                raise HropeError(f"{file.name} is an archive within {depth} others. Unpack them first.")
            else:
                with local.unpacked(file) as members:
                    yield from read_all(local.of_formats(members, formats, reading), split or outer_split, depth + 1)

    return read_all(local.readable_files(settings, formats, reading), None, 0)


def _file_documents(file: File, split: str | None, reading: Reading, plain: PlainFiles) -> Iterator[RawDocument]:
    told, notes = reading.layout, reading.notes
    if file.format in local.TABLES:
        cells = (PlacedText(f"{file.name}, {at}", text, own) for at, text, own in records.read_column(file, reading))
        return documents(cells, file.name, split, told, notes)
    warn_of_extension(file.format, f"{file.name} was read as plain text", notes)
    known = _LAYOUT_OF_FORMAT.get(file.format)
    if not known and local.is_code(file) and not code.is_prose(file.head(60_000).decode(errors="replace")):
        known = "code"
    is_plain = known is None and told not in CODE_LAYOUTS
    rows = texts_of(file, reading, at_markers=is_plain)
    if is_plain:
        rows = chain([first := next(rows)], rows)
        known = plain.layout_of(first.text, file.name) if told == "auto" else None
    rows = (
        PlacedText(place, join_pages(text, notes) if is_plain and not known else text, known) for place, text, _ in rows
    )
    return documents(rows, file.name, split, told, notes, may_hide_code=False)


def texts_of(file: File, reading: Reading, at_markers: bool = False) -> Iterator[PlacedText]:
    """The file as one text, or with `at_markers` as one for each stretch between end-of-text markers."""
    name, lines, size = file.name, list[str](), 0
    for number, line in enumerate(read_lines(file, reading), start=1):
        *ended, rest = END_OF_TEXT.split(line) if at_markers and "<" in line else (line,)
        for index, last in enumerate(ended, start=2):
            reading.notes.count("end-of-text markers taken as the end of a document")
            reading.check_size(size + len(last), name)
            yield PlacedText(name, unify_line_ends("".join([*lines, last])))
            name, lines, size = f"{file.name}, line {number}, text {index}", [], 0
        lines.append(rest)
        reading.check_size(size := size + len(rest), name)
    yield PlacedText(name, unify_line_ends("".join(lines)))


def _without_gutenberg(row: PlacedText, notes: Notes) -> PlacedText:
    text = strip_gutenberg(row.text, notes)
    return row if text is row.text else row._replace(text=text)


def documents(
    rows: Iterable[PlacedText], origin: str, split: str | None, told: Literal["auto"] | Layout, notes: Notes,
    may_hide_code: bool = True,
) -> Iterator[RawDocument]:  # fmt: skip
    """Each text as a document, in the layout that is `told`, else its own, else the one found in the first rows."""
    rows = rows if told == "auto" else (PlacedText(place, text, told) for place, text, _ in rows)
    rows = (row if row.layout in CODE_LAYOUTS else _without_gutenberg(row, notes) for row in rows)
    sample, size = [], 0
    for row in rows:
        sample.append(row)
        if (size := size + len(row.text) + 1) >= SAMPLE_CHARS:
            break
    judged = [row for row in sample if row.text and may_hide_code]
    shown = [row.layout == "code" if row.layout else code.is_code(row.text) for row in judged]
    share_of_code = sum(shown) / max(len(shown), 1)

    def own_layout(row: PlacedText) -> Layout | None:
        """A rare listing among prose is read like the rest. Among code, a text must show that it is prose."""
        if row.layout or share_of_code < RARE:
            return row.layout
        return "code" if code.is_code(row.text) or (share_of_code >= 0.5 and not code.is_prose(row.text)) else None

    layouts = list(map(own_layout, sample))
    prose = [row.text for row, own in zip(sample, layouts, strict=True) if own not in CODE_LAYOUTS]
    warn_of_markup(prose, notes)
    found = detect_layout((row.text for row, own in zip(sample, layouts, strict=True) if not own), origin, notes)
    for row, own in chain(zip(sample, layouts, strict=True), ((row, own_layout(row)) for row in rows)):
        yield RawDocument(row.text, own or found, row.place, split)
