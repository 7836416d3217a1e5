"""A researcher's own files: each file of text, or each row of a table, is a document."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, repeat

import regex

from data_modules.segment import cut_text, unify_line_ends
from data_modules.segment.document import Notes, RawDocument
from data_modules.settings import CODE_LAYOUTS, Layout
from data_modules.sources import detect, local, rows
from data_modules.sources.reading import File, Reading, read_lines, unpacked
from hrope.core.errors import HropeError

_LAYOUT_OF_FORMAT: dict[str, Layout] = {".md": "markdown", ".markdown": "markdown", ".py": "python"}
_DEEPEST_ARCHIVE = 3
_RARE = 0.1  # below this share of a corpus's texts, an odd text is read like the rest

# A marker between two documents. One in quotes, or with its sentence going on after it, is only mentioned.
_MARKER = r"<\|end_?of_?text\|>"
_END_OF_TEXT = regex.compile(
    rf"""(?<=[.!?] ?){_MARKER}|(?<![ (][`"'“(]){_MARKER}(?![.,;:)`]| +\p{{Ll}})|(?:^</s>|^<eos>|</doc>)(?=\s*$)"""
)
_DOC_TAG = re.compile(r'^<doc(?: .*?")?>')  # wikiextractor puts it before each article, and </doc> after it
_JSON_ROWS = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"(?!cells"|nbformat")[^"\n]*"\s*:')  # and not a notebook
_GUTENBERG_START = re.compile(r"^\*{3} ?START OF TH(?:E|IS) PROJECT GUTENBERG[^*]{0,500}\*{3}", re.M | re.I)
_GUTENBERG_END = re.compile(r"^(?:\*{3} ?END OF TH(?:E|IS) |End of (?:the |this )?)PROJECT GUTENBERG", re.M | re.I)
_PAGE_BREAK_IN_A_SENTENCE = regex.compile(r"(?<=[\p{L},;])[^\S\f]*+\f\s*+(?=\p{Ll})")


def read(reading: Reading) -> Iterator[RawDocument]:
    """The documents of all files in `corpus.path`, and in the archives among those files."""
    formats = [".py", *local.ARCHIVES, *local.TABLES]
    if reading.layout not in CODE_LAYOUTS:
        formats += [".txt", ".text", ".md", ".markdown"]
    if reading.layout in ("auto", "code"):
        formats.append(local.CODE)
    kinds: Counter[str] = Counter()  # what the plain text files so far looked like

    def read_files(files: list[File], outer_split: str | None, depth: int) -> Iterator[RawDocument]:
        for file, own_split in local.with_splits(files, reading.notes).items():
            split = own_split or outer_split
            # Among files of prose, a .txt file that begins with JSON may be a page of a crawl. In Markdown, that is
            # front matter.
            has_no_rows = file.format in _LAYOUT_OF_FORMAT or (file.format == ".txt" and kinds["prose"])
            may_be_rows = not has_no_rows and not local.is_source_file(file)
            is_archive = local.is_archive(file)
            if file.format in local.TABLES or (may_be_rows and not is_archive and _JSON_ROWS.match(file.head(1000))):
                yield from with_layouts(rows.read_column(file, reading), file.name, split, reading)
            elif not is_archive:
                yield from with_layouts(_texts(file, reading, kinds), file.name, split, reading, may_hide_code=False)
            elif depth == _DEEPEST_ARCHIVE:
                raise HropeError(f"{file.name} is an archive within {depth} others. Unpack them first.")
            else:
                with unpacked(file) as members:
                    yield from read_files(local.of_formats(members, formats, reading), split, depth + 1)

    return read_files(local.readable_files(formats, reading), None, 0)


def _texts(file: File, reading: Reading, kinds: Counter[str]) -> Iterator[RawDocument]:
    """The texts of a file that has no rows. They have a layout if the file's name or first text shows one."""
    notes = reading.notes
    detect.warn_of_extension(file.format, f"{file.name} was read as plain text", notes)
    layout = _LAYOUT_OF_FORMAT.get(file.format)
    if not layout and local.is_source_file(file) and not detect.is_prose(file.head(60_000).decode(errors="replace")):
        layout = "code"
    is_plain = not layout and reading.layout not in CODE_LAYOUTS
    for index, (place, text) in enumerate(_between_markers(file, reading, is_plain)):
        text = unify_line_ends(text)
        if is_plain and index == 0 and reading.layout == "auto":
            layout = _layout_of_plain_file(text, file.name, kinds, notes)
        if is_plain and not layout and "\f" in text:
            text, count = _PAGE_BREAK_IN_A_SENTENCE.subn(" ", text)
            if count:
                notes.count("page breaks removed from within a sentence", count)
                notes.warn(detect.PAGE_BREAKS)
        yield RawDocument(text, layout, place)


def _between_markers(file: File, reading: Reading, is_plain: bool) -> Iterator[tuple[str, str]]:
    """The place and the text of each stretch between end-of-text markers. Only a plain text file has markers.

    A stretch that is too long for one document comes in pieces. They share their place, and so count as one source.
    """
    place = file.name
    text = ""
    limit = reading.size_limit
    for number, line in enumerate(read_lines(file, reading, limit), start=1):
        pieces = _END_OF_TEXT.split(_DOC_TAG.sub("", line)) if is_plain and "<" in line else [line]
        for index, piece in enumerate(pieces, start=1):
            if index > 1:  # a marker stood before this piece
                reading.notes.count("end-of-text markers taken as the end of a document")
                yield place, text
                place = f"{file.name}, line {number}, text {index}"
                text = ""
            text += piece
            if len(text) > limit:
                *whole, text = cut_text(text, limit)
                yield from zip(repeat(place), whole)
    yield place, text


def _layout_of_plain_file(text: str, name: str, kinds: Counter[str], notes: Notes) -> Layout | None:
    """The layout of code, or None for prose. Tables, and markup that is no prose, are refused.

    A crawl always has a few odd files, which must not stop it. So a file whose kind is rare among the `kinds` so far
    is read as prose, with a warning.
    """
    kind = "prose"
    markup = detect.markup_of(text)
    if markup and not markup.is_prose:
        kind = markup.name
        advice = markup.fix
    elif extension := detect.format_of_table(text):
        kind = "a table"
        advice = f"Give it the extension {extension}, so that only the text's column is read."
    elif detect.is_code(text):
        kind = "source code"
        advice = "Give it its language's extension."
    kinds[kind] += 1
    if kind == "prose":
        return None
    if kinds[kind] < _RARE * kinds.total():
        note = f"files read as prose that look like {kind}"
        if not notes.counts[note]:
            notes.warn(f"{name} was read as prose, but looks like {kind}. {advice}")
        notes.count(note)
        return None
    if kind == "source code":
        return "code"
    raise HropeError(f"{name} looks like {kind}. {advice} To read it as it is, give corpus.layout=lines.")


def with_layouts(
    texts: Iterator[RawDocument], origin: str, split: str | None, reading: Reading, may_hide_code: bool = True
) -> Iterator[RawDocument]:
    """Give the texts of one file or stream their split and layout, and remove Project Gutenberg's wrapping.

    The layout is `corpus.layout`, else the text's own, else the layout that a sample of the first texts shows. With
    `may_hide_code`, a text without a layout can also turn out to be code.
    """

    def prepared(raw: RawDocument) -> RawDocument:
        raw.split = split
        if reading.layout != "auto":
            raw.layout = reading.layout
        may_be_book = raw.layout not in CODE_LAYOUTS and "***" in raw.text  # far quicker than the pattern
        if may_be_book and (start := _GUTENBERG_START.search(raw.text, 0, 50_000)):
            reading.notes.count("Project Gutenberg headers and licences removed")
            raw.text = _GUTENBERG_END.split(raw.text[start.end() :])[0]
        return raw

    texts = map(prepared, texts)
    sample = []
    size = 0
    for raw in texts:
        sample.append(raw)
        size += len(raw.text) + 1
        if size >= detect.SAMPLE_CHARS:
            break
    judged = [raw for raw in sample if raw.text and may_hide_code]
    share_of_code = detect.share(judged, lambda raw: raw.layout == "code" if raw.layout else detect.is_code(raw.text))

    def own_layout(raw: RawDocument) -> Layout | None:
        """A rare listing among prose is read like the rest. Among code, a text must show that it is prose."""
        if raw.layout or share_of_code < _RARE:
            return raw.layout
        is_code = detect.is_code(raw.text) or (share_of_code >= 0.5 and not detect.is_prose(raw.text))
        return "code" if is_code else None

    for raw in sample:
        raw.layout = own_layout(raw)
    detect.warn_of_markup([raw.text for raw in sample if raw.layout not in CODE_LAYOUTS], reading.notes)
    usual_layout = detect.detect_layout([raw.text for raw in sample if not raw.layout], origin, reading.notes)
    for raw in chain(sample, texts):
        raw.layout = own_layout(raw) or usual_layout
        yield raw
