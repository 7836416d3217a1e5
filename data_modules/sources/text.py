"""A researcher's own files: each file of text, or each row of a table, is a document."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

from data_modules.segment.document import Notes, RawDocument
from data_modules.segment.layout import SAMPLE_CHARS, detect_layout
from data_modules.settings import CorpusSettings, Layout
from data_modules.sources import records
from data_modules.sources.decoding import Reading, read_text
from data_modules.sources.local import file_format, readable_files, split_of

_LAYOUT_OF_FORMAT: dict[str, Layout] = {".md": "markdown", ".markdown": "markdown", ".py": "python"}
FORMATS = (".txt", ".text", *_LAYOUT_OF_FORMAT, *records.FORMATS)

_GUTENBERG_START = re.compile(r"^\*{3} ?START OF TH(?:E|IS) PROJECT GUTENBERG[^*]{0,500}\*{3}", re.M | re.I)
_GUTENBERG_END = re.compile(r"^(?:\*{3} ?END OF TH(?:E|IS) |End of (?:the |this )?)PROJECT GUTENBERG", re.M | re.I)


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    files = readable_files(settings, FORMATS if settings.layout != "python" else _CODE_FORMATS, reading.notes)
    splits = _named_splits(files, reading.notes)
    for name, path in files.items():
        kind = file_format(path)
        rows: Iterator[tuple[str, str]]
        if kind in records.FORMATS:
            rows = ((f"{name}, {place}", text) for place, text in records.read_column(path, reading))
        else:
            rows = iter([(name, read_text(path, reading))])
        yield from documents(rows, name, splits.get(name), settings.layout, reading.notes, _LAYOUT_OF_FORMAT.get(kind))


_CODE_FORMATS = (".py", *records.FORMATS)


def documents(
    rows: Iterator[tuple[str, str]], origin: str, split: str | None, told: Literal["auto"] | Layout, notes: Notes,
    known: Layout | None = None,
) -> Iterator[RawDocument]:  # fmt: skip
    """Documents from (id, text) rows, in the layout that is `told`, else `known`, else found in the first rows."""
    layout = known if told == "auto" else told
    if layout != "python":
        rows = ((place, strip_gutenberg(text, notes)) for place, text in rows)
    sample, size = [], 0
    if layout is None:
        for row in rows:
            sample.append(row)
            size += len(row[1])
            if size >= SAMPLE_CHARS:
                break
        layout = detect_layout((text for _, text in sample), origin, notes)
    for place, text in chain(sample, rows):
        yield RawDocument(text, layout, place, split)


def strip_gutenberg(text: str, notes: Notes) -> str:
    start = _GUTENBERG_START.search(text, 0, 50_000)
    if start is None:
        return text
    notes.count("Project Gutenberg headers and licences removed")
    end = _GUTENBERG_END.search(text, start.end())
    return text[start.end() : end.start() if end else None]


def _named_splits(files: dict[str, Path], notes: Notes) -> dict[str, str | None]:
    """Splits from file names, only if all have one: a lone `test.txt` or a `test/` of code is no split."""
    splits = {name: split_of(name) for name in files}
    found = set(splits.values())
    if "train" not in found or len(found) == 1 or any(file_format(path) == ".py" for path in files.values()):
        return {}
    if None in found:
        unnamed = next(name for name, split in splits.items() if split is None)
        if len(found) > 2:
            notes.warn(
                f"Some files are named after splits but {unnamed} is not, so all were pooled and split by "
                "hash. To keep your splits, name only their files, with a glob."
            )
        return {}
    notes.count("files whose names gave their split", len(files))
    return splits
