"""Choose the column that holds the text, among rows from any file or stream."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import regex

from data_modules.sources.reading import Reading
from hrope.core.errors import HropeError

_USUAL_COLUMNS = ("text", "content", "body", "document", "article", "code")
_WORD = regex.compile(r"[\p{lb=ID}\p{lb=SA}]|[^\s\p{lb=ID}\p{lb=SA}]+")  # without spaces, each character counts

FileRow = tuple[str, Any]  # where it is in its file, and its value


def plain(name: str) -> str:
    return name.strip().casefold()


def is_wanted(name: str, told: str | None) -> bool:
    return plain(name) in ([plain(told)] if told else _USUAL_COLUMNS)


def select_column(rows: Iterator[FileRow], origin: str, reading: Reading) -> Iterator[tuple[str, str]]:
    """Each row's place and text. Empty and null rows give an empty text."""
    first = list(islice(rows, 100))
    tables = [row for _, row in first if isinstance(row, Mapping) and row]
    column = _find_column(tables, f"{origin}, {first[0][0]}", reading) if tables else reading.column or "text"
    for place, row in chain(first, rows):
        value = row
        if isinstance(row, Mapping):
            key = column if column in row else next((key for key in row if plain(key) == plain(column)), None)
            if row and key is None:
                raise HropeError(f"{origin}, {place}: the column '{column}' is missing. This row has: {_listed(row)}.")
            value = row.get(key)
        if value is not None and not isinstance(value, str):
            raise HropeError(
                f"{origin}, {place}: expected text but found {type(value).__name__}. "
                "Mend the row, or name the text's column with corpus.column=<name>. From pandas, use orient='records'."
            )
        reading.check_size(len(value or ""), f"{origin}, {place}")
        yield place, value or ""


def _find_column(rows: list[Mapping[str, Any]], where: str, reading: Reading) -> str:
    told, counts = reading.column, {name: [] for row in rows for name in row}  # type: ignore[var-annotated]
    for name, value in (cell for row in rows for cell in row.items()):
        if isinstance(value, str) and any(map(str.isalpha, value[:1000])):  # in a CSV file, ids are strings too
            counts[name].append(len(_WORD.findall(value[:200])))
    words = {name: sum(each) / len(each) for name, each in counts.items() if each}
    terse = {name for name in words if words[name] < 1.5}
    # A usual name counts for nothing on a column of labels, such as `code` beside `review`.
    usual = [name for name in counts if is_wanted(name, told) and (told or name not in terse or terse == set(words))]
    exact = [name for name in usual if name == told or (not told and plain(name) == "text")]
    chosen = next((names[0] for names in (exact, usual, [] if told else [*words]) if len(names) == 1), None)
    if chosen is None:
        problem = f"there is no column '{told}'" if told else "it is not clear which column holds the text"
        raise HropeError(
            f"{where}: {problem}. Choose one with corpus.column=<name>. In a CSV file, corpus.header=<number> names "
            f"the header line, and 0 says that there is no header. Candidates: {_listed(words or counts)}."
        )
    if chosen in terse:
        reading.notes.warn(f"The column '{chosen}' holds about one word a row. Is it the text? See corpus.column.")
    reading.notes.count(f"inputs read from the column '{chosen}'")
    return chosen


def _listed(names: Mapping[str, Any]) -> str:
    return ", ".join(name[:40] for name in islice(names, 30))
