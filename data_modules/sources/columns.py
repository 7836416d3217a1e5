"""Choose the column that holds the text among rows from any file or stream, and turn its cells into texts."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import regex

from data_modules.segment import clean_lines, cut_text
from data_modules.segment.document import Notes, RawDocument
from data_modules.segment.marks import sentence_starts
from data_modules.segment.paragraphs import unwrap
from data_modules.settings import CODE_LAYOUTS, Layout
from data_modules.sources import detect
from data_modules.sources.reading import Reading
from hrope.core.errors import HropeError

Rows = Iterator[tuple[str, Any]]  # the place of each row, such as "a.csv, line 2", and the row

CHAT_COLUMNS = {"messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "utterances"}
_USUAL_COLUMNS = ("text", "content", "body", "document", "article", "code")
# The usual names for an instruction and for its answer, in the order in which they are read.
_QUESTIONS = (
    "system",
    "system_prompt",
    "instruction",
    "context",
    "prompt",
    "question",
    "query",
    "problem",
    "input",
    "inputs",
)
_ANSWERS = ("output", "response", "completion", "solution", "answer", "target", "targets")
_NAMING_COLUMN = re.compile(r".*(path|file|file_?name|lang|language)", re.I)  # it may show that a row is code
_ROLE_KEYS = {"role", "from", "speaker", "author", "sender"}
_TEXT_KEYS = ("content", "value", "text", "message", "utterance", "parts")
_QUOTED_TURNS = re.compile(r"\s*\[\s*\{")
_WORD = regex.compile(r"[\p{lb=ID}\p{lb=SA}]|[^\s\p{lb=ID}\p{lb=SA}]+")  # without spaces, each character counts
_MISSING = object()


def plain(name: str) -> str:
    """The name of a column or key, in the form in which names are compared."""
    return name.strip().casefold()


def is_wanted(name: str, column: str | None) -> bool:
    """Whether a name is a `column` that the user gave, or without that, a usual name for text."""
    return plain(name) in (map(plain, (column, *column.split(","))) if column else _USUAL_COLUMNS)


def is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def cell(row: Any, column: str, missing: Any = None) -> Any:
    """A row's value in a column. A name such as `page.text` leads into an object, or into each object of a list."""
    if isinstance(row, list):
        return [cell(item, column) for item in row]
    if not isinstance(row, dict):
        return missing
    if column in row:
        return row[column]
    name = plain(column)
    for key in row:
        if plain(key) == name:
            return row[key]
    for key in row:
        prefix = plain(key) + "."
        if name.startswith(prefix):
            return cell(row[key], name.removeprefix(prefix))
    return missing


def select_column(rows: Rows, reading: Reading) -> Iterator[RawDocument]:
    """The text of each row, with a layout if the row shows one. Empty and null rows give an empty text.

    A row is an object with columns, or else the text itself. The first 100 rows decide which columns are read.
    Several columns are read as the turns of a chat.
    """
    first = list(islice(rows, 100))
    sample = [row for _, row in first]
    objects = [row for row in sample if isinstance(row, dict) and row]
    columns = [reading.column or "text"]
    naming_columns = []
    if objects:
        survey = _Survey(objects)
        wanted = _wanted_columns(survey, reading.column)
        columns = [_find_column(given, objects, survey, first[0][0], reading) for given in wanted]
        sample = [cell(row, columns[0]) for row in objects]
        naming_columns = [name for name in objects[0] if _NAMING_COLUMN.fullmatch(name.strip())]
    name = "turns" if len(columns) > 1 else plain(columns[0])
    list_layout = _layout_of_lists(name, sample)
    if list_layout != "chat" and reading.layout != "auto":
        list_layout = reading.layout

    for place, row in chain(first, rows):
        value = row
        if isinstance(row, dict):
            cells = [found for column in columns if (found := cell(row, column, _MISSING)) is not _MISSING]
            if row and not cells:
                raise HropeError(f"{place}: the column '{columns[0]}' is missing. This row has: {_listed(row)}.")
            if len(columns) > 1:
                value = [turn for each in cells for turn in (each if is_chat(each) else [each])]
            else:
                value = cells[0] if cells else None
        layout = None
        try:
            is_list = isinstance(value, list) and (objects or list_layout == "chat")  # a bare list may hold cells
            if is_list or (name in CHAT_COLUMNS and _is_quoted_chat(value)):
                value = _text_of_list(value, list_layout, reading.notes)
                layout = list_layout
            elif not isinstance(value, str | None):
                raise TypeError(type(value).__name__)
            elif value and reading.layout == "auto":
                is_named_code = name == "code" or any(_names_code(cell(row, other)) for other in naming_columns)
                if is_named_code and not detect.is_prose(value):
                    layout = "code"
        except (TypeError, ValueError, RecursionError) as error:
            found = error if isinstance(error, TypeError) else "a list that is broken JSON, or too deeply nested"
            raise HropeError(
                f"{place}: expected text but found {found}. Mend the row, or name the text's column with "
                "corpus.column=<name>. From pandas, use to_json with orient='records'."
            ) from None
        for text in cut_text(value or "", reading.size_limit):
            yield RawDocument(text, layout, place)


def _names_code(value: Any) -> bool:
    """Whether a cell is the name of a source file or of a programming language."""
    return isinstance(value, str) and (detect.is_code_file(value) or value.lower() in detect.LANGUAGES)


# Choosing the column


class _Survey:
    """What the first rows show of their columns.

    The strings within a list or an object have inner columns, such as `page.text`. The other columns are outer.
    """

    def __init__(self, rows: list[dict]) -> None:
        self.sizes = dict.fromkeys(chain(*rows), 0.0)  # for each outer column, about its words in all
        self.nested = set()  # the outer columns that hold lists or objects
        self.chats = set()  # the outer columns that have a chat's name and hold turns
        self.with_roles = set()  # the outer columns that hold turns, whatever their name
        self.outer = {}  # for each column with words, inner or outer, the outer column that it lies in
        word_counts = defaultdict(list)
        for row in rows:
            for name, value in row.items():
                if isinstance(value, list | dict):
                    self.nested.add(name)
                if plain(name) in CHAT_COLUMNS and (is_chat(value) or _is_quoted_chat(value)):
                    self.chats.add(name)
                if is_chat(value, {"role", "from"}):
                    self.with_roles.add(name)
                for inner, text in _strings_in(name, value):
                    if any(map(str.isalpha, text[:1000])):  # in a CSV file, ids are strings too
                        words = len(_WORD.findall(text[:200]))
                        word_counts[inner].append(words)
                        self.sizes[name] += max(words - 0.5, 0) * max(len(text) / 200, 1)  # a tag is half a word
                        self.outer[inner] = name
        self.terse = {name for name, counts in word_counts.items() if sum(counts) < 1.5 * len(counts)}  # labels

    def larger_than(self, size: float) -> list[str]:
        """The columns within lists and objects that have more than `size` words, or that may be a chat."""
        return [
            name
            for name, outer in self.outer.items()
            if outer in self.nested
            and (self.sizes[outer] > size or name in self.with_roles or CHAT_COLUMNS & {*plain(name).split(".")})
        ]

    def choices(self) -> list[Collection[str]]:
        """Groups of columns that may hold the text, the likeliest group first."""
        strings = [name for name, outer in self.outer.items() if outer not in self.nested]
        larger = self.larger_than(max((self.sizes[name] for name in strings), default=0))
        # A usual name counts for nothing on an object, or on a column of labels, such as `code` beside `review`.
        ignored = self.nested - self.outer.keys()
        if self.terse != self.outer.keys():
            ignored |= self.terse
        usual = [name for name in self.sizes if is_wanted(name, None) and name not in ignored]
        named_text = [name for name in usual if plain(name) == "text"]
        lists = [name for name in larger if plain(name) in (*CHAT_COLUMNS, "sentences", "paragraphs")]
        groups = [named_text, usual, self.chats, lists, strings + larger]
        if self.terse.issuperset(strings):
            groups.append(set(larger) - self.terse)
        return groups


def _wanted_columns(survey: _Survey, given: str | None) -> Sequence[str | None]:
    """The columns that the user gave, or an instruction and its answer. None stands for the one that holds the text."""
    present = set(map(plain, survey.sizes))
    if given:
        return [given] if plain(given) in present else given.split(",")  # a column's own name may have a comma
    if 1 not in map(len, survey.choices()) and present & {*_QUESTIONS} and present & {*_ANSWERS}:
        return [name for name in _QUESTIONS + _ANSWERS if name in present]
    return [None]


def _find_column(given: str | None, rows: list[dict], survey: _Survey, place: str, reading: Reading) -> str:
    """The column that holds the text: that of the first group of candidates that has just one."""
    if given is None:
        groups = survey.choices()
    else:
        alike = {name for name in survey.sizes | survey.outer if is_wanted(name, given)}
        inner = {name for row in rows for name, _ in _strings_in(given, cell(row, given))}
        is_object = inner and given not in inner
        groups = [] if is_object else [alike & {given}, alike or inner]
    decisive = [group for group in groups if len(group) == 1]
    if not decisive:
        problem = f"there is no column '{given}' with text" if given else "it is not clear which column holds the text"
        raise HropeError(
            f"{place}: {problem}. Choose with corpus.column=<name> or 'corpus.column=[a,b]'. In a CSV file, "
            f"corpus.header=<number> is the header's line. Candidates: {_listed(survey.outer or survey.sizes)}."
        )
    (column,) = decisive[0]
    if column in survey.terse - survey.chats:
        if reading.layout == "auto" and any(isinstance(cell(row, column), list) for row in rows):
            raise HropeError(
                f"{place}: the column '{column}' holds lists of single words. Join them into sentences, name another "
                "column with corpus.column=<name>, or give corpus.layout=sentence_lines if each word is a sentence."
            )
        reading.notes.warn(f"The column '{column}' holds about one word a row. Is it the text? See corpus.column.")
    is_string = column in survey.sizes.keys() - survey.nested - survey.chats
    if is_string and not given and (larger := survey.larger_than(survey.sizes[column])):
        reading.notes.warn(
            f"The column '{column}' was read, but the text may be in {_listed(larger)}. See corpus.column."
        )
    reading.notes.count(f"inputs read from the column '{column}'")
    return column


def _listed(names: Collection[str]) -> str:
    return ", ".join(name[:40] for name in islice(names, 30))


# Cells that hold a list: the turns of a chat, sentences, or paragraphs


def is_chat(value: Any, role_keys: set[str] = _ROLE_KEYS) -> bool:
    """Whether a value is a list of turns, which say who speaks and what they say."""
    if not isinstance(value, list):
        return False
    turns = (set(map(plain, item)) for item in value if isinstance(item, dict))
    return any(keys & role_keys and keys.intersection(_TEXT_KEYS) for keys in turns)


def _is_quoted_chat(value: Any) -> bool:
    """Whether a value is a list of objects in a string, as a CSV file must hold a chat."""
    return isinstance(value, str) and bool(_QUOTED_TURNS.match(value))


def _strings_in(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Every string within a cell, with its column's name, such as `page.text`. A chat is one column."""
    pending = deque([(name, value, False)])
    while pending:
        name, value, in_chat = pending.popleft()
        if isinstance(value, str):
            yield name, value
        elif isinstance(value, list):
            in_chat = in_chat or is_chat(value)
            pending.extend((name, item, in_chat) for item in value)
        elif isinstance(value, dict) and in_chat:
            pending.append((name, _content(value), True))
        elif isinstance(value, dict):
            pending.extend((f"{name}.{key}", item, False) for key, item in value.items())


def _layout_of_lists(column: str, sample: list) -> Layout | None:
    """What the items of a column's lists are, by its plain name or its first cells. None means paragraphs."""
    names = column.split(".")
    if CHAT_COLUMNS.intersection(names) or any(map(is_chat, sample)):
        return "chat"
    lists = [value for value in sample if isinstance(value, list)]
    items = [text[:2000] for _, text in _strings_in(column, lists) if text.strip()][:1000]
    if detect.is_code("\n".join(items)):
        return "code"
    if names[-1] == "paragraphs" and all(is_list_of(value, str) for value in lists):
        return None
    with_several_sentences = sum(any(sentence_starts(item, (), ())) for item in items)
    if names[-1] != "sentences" and with_several_sentences > 1 + 0.3 * len(items):
        return None
    return "sentence_lines"


def _text_of_list(value: Any, layout: Layout | None, notes: Notes) -> str:
    """A list as a text in that layout. A list within the list is a paragraph."""
    if layout == "chat":
        turns = list(map(_text_of_turn, json.loads(value) if isinstance(value, str) else value))
        notes.count("skipped turns without text, such as tool calls", turns.count(""))
        return "\n\n".join(filter(None, turns))
    items = [item for item in value if item is not None]
    if is_list_of(items, list):
        return "\n\n".join(_text_of_list(item, layout, notes) for item in items)
    for item in items:
        if not isinstance(item, str):
            raise TypeError(f"a list of {type(item).__name__}")
    if layout == "sentence_lines":
        sentences = (unwrap(filter(None, clean_lines(item))) for item in items)
        return "\n".join(filter(None, sentences))
    separator = "\n" if layout in CODE_LAYOUTS else "\n\n"
    return separator.join(map(str.rstrip, items))


def _content(turn: dict) -> Any:
    """What a turn, or a typed part of a turn, says. Parquet gives each turn the keys of all, with null values."""
    values = {plain(key): value for key, value in turn.items()}
    for key in _TEXT_KEYS:
        if values.get(key) not in (None, ""):
            return values[key]
    return None


def _text_of_turn(turn: Any) -> str:
    """The text of a turn, without blank lines. A turn is an object, a list of parts, or the text itself."""
    if isinstance(turn, dict):
        return _text_of_turn(_content(turn))
    if turn is None:
        return ""
    lines = map(_text_of_turn, turn) if isinstance(turn, list) else clean_lines(str(turn))
    text = "\n".join(filter(None, lines))
    return text if "\n" in text else text.strip()
