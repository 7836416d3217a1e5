"""WikiText, from its text files or from the Hub's rows: a document is an article."""

from collections.abc import Iterator
from itertools import pairwise

from data_modules.segment import clean_lines
from data_modules.segment.document import RawDocument
from data_modules.segment.prose import is_wikitext_title
from data_modules.settings import CorpusSettings
from data_modules.sources import hub, records
from data_modules.sources.columns import PlacedText
from data_modules.sources.local import TABLES, readable_files, split_of
from data_modules.sources.reading import File, Reading, read_lines
from hrope.core.errors import HropeError

_FORMATS = (".tokens", ".raw", ".txt", *TABLES)


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    if settings.path is None:
        for split, rows in hub.open_splits(settings, reading).items():
            yield from _articles(_lines_of_rows(rows), f"{settings.id} ({split})", split)
        return
    by_split: dict[str | None, list[File]] = {}
    for file in readable_files(settings, _FORMATS, reading):
        by_split.setdefault(split_of(file.name), []).append(file)
    if None in by_split and len(by_split) > 1:
        reading.notes.count("skipped files that are named after no split", len(by_split.pop(None)))
    for named, files in by_split.items():
        # The Hub cuts large splits into shards in mid-article, so a split's files are read as one.
        yield from _articles([line for file in files for line in _lines_of_file(file, reading)], files[0].name, named)


def _lines_of_file(file: File, reading: Reading) -> list[str]:
    if file.format in TABLES:
        return _lines_of_rows(records.read_column(file, reading))
    return clean_lines("".join(read_lines(file, reading)))


def _lines_of_rows(rows: Iterator[PlacedText]) -> list[str]:
    return [line for row in rows for line in clean_lines(row.text.rstrip())]


def _articles(lines: list[str], origin: str, split: str | None) -> Iterator[RawDocument]:
    titles = [index for index in range(len(lines)) if is_wikitext_title(lines, index)]
    if not titles:
        raise HropeError(
            f"{origin} has no WikiText title (a line ` = Title = ` between blank lines). "
            "For other prose use corpus=text."
        )
    starts = [0, *titles] if any(lines[: titles[0]]) else titles
    for start, end in pairwise([*starts, len(lines)]):
        yield RawDocument("\n".join(lines[start:end]), "wikitext", f"{origin}, line {start + 1}", split)
