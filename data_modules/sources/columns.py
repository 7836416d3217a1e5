"""Choose the column that holds the text, among rows from any file or stream."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import regex

from data_modules.settings import Layout
from data_modules.sources import code
from data_modules.sources.lists import CHAT_COLUMNS, is_chat, is_quoted_chat, layout_of_lists, strings_in, text_of
from data_modules.sources.reading import Reading, plain
from hrope.core.errors import HropeError

_USUAL_COLUMNS = ("text", "content", "body", "document", "article", "code")
_WORD = regex.compile(r"[\p{lb=ID}\p{lb=SA}]|[^\s\p{lb=ID}\p{lb=SA}]+")  # without spaces, each character counts
_MISSING = object()

FileRow = tuple[str, Any]  # where it is in its file, and its value


class PlacedText(NamedTuple):
    """One document's text, where it was found, and its layout if its file or row shows that."""

    place: str
    text: str
    layout: Layout | None = None


def is_wanted(name: str, told: str | None) -> bool:
    return plain(name) in ([plain(told)] if told else _USUAL_COLUMNS)


def cell(row: Any, column: str, missing: Any = None) -> Any:
    """A row's value in a column. A name such as `page.text` leads into an object, or into each object of a list."""
    if not isinstance(row, Mapping):
        return [cell(item, column) for item in row] if isinstance(row, list) else missing
    if column in row:
        return row[column]
    name = plain(column)
    found = (value for key, value in row.items() if plain(key) == name)
    inner = (cell(v, name[len(plain(key)) + 1 :]) for key, v in row.items() if name.startswith(plain(key) + "."))
    return next(chain(found, inner), missing)


def select_column(rows: Iterator[FileRow], origin: str, reading: Reading) -> Iterator[PlacedText]:
    """Each row's place and text. Empty and null rows give an empty text."""
    first = list(islice(rows, 100))
    tables = [row for _, row in first if isinstance(row, Mapping) and row]
    column = _find_column(tables, f"{origin}, {first[0][0]}", reading) if tables else reading.column or "text"
    is_auto, may_be_quoted, is_code = reading.layout == "auto", plain(column) in CHAT_COLUMNS, plain(column) == "code"
    naming = [name for name in (tables[0] if tables and is_auto else ()) if code.NAMING_COLUMN.fullmatch(name.strip())]
    of_lists = layout_of_lists(column, [cell(row, column) for row in tables] or [row for _, row in first])
    if of_lists != "chat" and reading.layout != "auto":
        of_lists = reading.layout
    for place, row in chain(first, rows):
        value, layout = cell(row, column, _MISSING if row else None) if isinstance(row, Mapping) else row, None
        if value is _MISSING:
            raise HropeError(f"{origin}, {place}: the column '{column}' is missing. This row has: {_listed(row)}.")
        try:
            is_list = isinstance(value, list) and (tables or of_lists == "chat")  # a bare list may be a row of cells
            if is_list or (may_be_quoted and is_quoted_chat(value)):
                value, layout = text_of(value, of_lists, reading.notes), of_lists
            elif value is not None and not isinstance(value, str):
                raise TypeError(type(value).__name__)
            elif value and is_auto and (is_code or (naming and code.names_code(row, naming))):
                layout = None if code.is_prose(value) else "code"
        except (TypeError, ValueError, RecursionError) as error:
            found = error if isinstance(error, TypeError) else "a list that is broken JSON, or too deeply nested"
            raise HropeError(
                f"{origin}, {place}: expected text but found {found}. Mend the row, or name the text's column with "
                "corpus.column=<name>. From pandas, use to_json with orient='records'."
            ) from None
        reading.check_size(len(value or ""), f"{origin}, {place}")
        yield PlacedText(place, value or "", layout)


class _Columns:
    """What the first rows show of their columns. The strings within a cell have columns of their own."""

    def __init__(self, rows: list[Mapping[str, Any]]) -> None:
        cells = [(name, value) for row in rows for name, value in row.items()]
        self.names = [*dict(cells)]
        self.nested = {name for name, value in cells if isinstance(value, list | Mapping)}
        self.chats = {
            name for name, value in cells if plain(name) in CHAT_COLUMNS and (is_chat(value) or is_quoted_chat(value))
        }
        self.with_roles = {name for name, value in cells if is_chat(value, {"role", "from"})}
        counts: dict[str, list[int]] = defaultdict(list)
        self.size = dict.fromkeys(self.names, 0.0)  # about its words in all
        self.parent: dict[str, str] = {}
        for name, value in cells:
            for inner, text in strings_in(name, value):
                if any(map(str.isalpha, text[:1000])):  # in a CSV file, ids are strings too
                    counts[inner].append(words := len(_WORD.findall(text[:200])))
                    self.size[name] += max(words - 0.5, 0) * max(len(text) / 200, 1)  # a tag is half a word
                    self.parent[inner] = name
        self.words = {name: sum(each) / len(each) for name, each in counts.items()}
        self.terse = {name for name in self.words if self.words[name] < 1.5}

    def larger_than(self, size: float) -> list[str]:
        """The columns within the lists and objects that have more words than that, and any that may be a chat."""
        inner = (name for name in self.words if self.parent[name] in self.nested)
        chats = {*self.with_roles, *(name for name in self.words if CHAT_COLUMNS & {*plain(name).split(".")})}
        return [name for name in inner if self.size[self.parent[name]] > size or name in chats]

    def choices(self) -> list[list[str]]:
        """Groups of columns, the likeliest first. A group decides if it has just one."""
        strings = [name for name in self.words if self.parent[name] not in self.nested]
        larger = self.larger_than(max(map(self.size.__getitem__, strings), default=0))
        # A usual name counts for nothing on an object, or on a column of labels, such as `code` beside `review`.
        idle = (self.nested - self.words.keys()) | (self.terse if self.terse != self.words.keys() else set())
        usual = [name for name in self.names if is_wanted(name, None) and name not in idle]
        lists = [name for name in larger if plain(name) in (*CHAT_COLUMNS, "sentences", "paragraphs")]
        wordy = [name for name in (*strings, *larger) if name not in self.terse] if larger else []
        exact = [name for name in usual if plain(name) == "text"]
        return [exact, usual, [*self.chats], lists, [*strings, *larger], wordy if {*wordy} <= {*larger} else []]


def _find_column(rows: list[Mapping[str, Any]], where: str, reading: Reading) -> str:
    told, columns = reading.column, _Columns(rows)
    if told is None:
        choices = columns.choices()
    else:
        alike = [name for name in {*columns.names, *columns.words} if is_wanted(name, told)]
        values = [cell(row, told) for row in rows]
        inner = {name for value in values for name, _ in strings_in(told, value)}
        choices = [[told] * (told in alike), alike or [*inner]] if not inner or told in inner else []
    chosen = next((names[0] for names in choices if len(names) == 1), None)
    if chosen is None:
        problem = f"there is no column '{told}' with text" if told else "it is not clear which column holds the text"
        raise HropeError(
            f"{where}: {problem}. Choose one with corpus.column=<name>. In a CSV file, corpus.header=<number> names "
            "the header line, and 0 says that there is no header. Candidates: "
            f"{_listed(columns.words or columns.names)}."
        )
    if chosen in columns.terse and chosen not in columns.chats:
        if reading.layout == "auto" and any(isinstance(cell(row, chosen), list) for row in rows):
            raise HropeError(
                f"{where}: the column '{chosen}' holds lists of single words. Join them into sentences, name another "
                "column with corpus.column=<name>, or give corpus.layout=sentence_lines if each word is a sentence."
            )
        reading.notes.warn(f"The column '{chosen}' holds about one word a row. Is it the text? See corpus.column.")
    is_string = not told and chosen in columns.size and chosen not in columns.nested | columns.chats
    if is_string and (larger := columns.larger_than(columns.size[chosen])):
        reading.notes.warn(
            f"The column '{chosen}' was read, but the text may be in {_listed(larger)}. See corpus.column."
        )
    reading.notes.count(f"inputs read from the column '{chosen}'")
    return chosen


def _listed(names: Collection[str]) -> str:
    return ", ".join(name[:40] for name in islice(names, 30))
