"""The text of a cell that holds a list: the turns of a chat, sentences, or paragraphs."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from data_modules.segment import clean_lines
from data_modules.segment.document import Notes
from data_modules.segment.marks import sentence_starts
from data_modules.segment.prose import unwrap
from data_modules.settings import Layout
from data_modules.sources.code import is_code
from data_modules.sources.reading import plain

CHAT_COLUMNS = {"messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "utterances"}
_ROLE_KEYS = {"role", "from", "speaker", "author", "sender"}
_TEXT_KEYS = ("content", "value", "text", "message", "utterance", "parts")
_QUOTED_TURNS = re.compile(r"\s*\[\s*\{")


def _by_plain_keys(item: Mapping[str, Any]) -> dict[str, Any]:
    return {plain(key): value for key, value in item.items()}


def is_chat(value: Any, role_keys: set[str] = _ROLE_KEYS) -> bool:
    """Whether this is a list of turns, which say who speaks and what they say."""
    turns = (
        (_by_plain_keys(item).keys() for item in value if isinstance(item, Mapping)) if isinstance(value, list) else ()
    )
    return any(keys & role_keys and not keys.isdisjoint(_TEXT_KEYS) for keys in turns)


def is_quoted_chat(value: Any) -> bool:
    """Whether this is a list of objects in a string, as a CSV file must hold it."""
    return isinstance(value, str) and bool(_QUOTED_TURNS.match(value))


def strings_in(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Every string within a cell, with its column's name, such as `page.text`. A chat is one column."""
    pending = deque([(name, value, False)])
    while pending:
        name, value, in_chat = pending.popleft()
        if isinstance(value, str):
            yield name, value
        elif isinstance(value, list):
            in_chat = in_chat or is_chat(value)
            pending.extend((name, item, in_chat) for item in value if isinstance(item, str | list | Mapping))
        elif isinstance(value, Mapping) and in_chat:
            pending.append((name, _content(value), True))
        elif isinstance(value, Mapping):
            pending.extend((f"{name}.{key}", item, False) for key, item in value.items())


def layout_of_lists(column: str, sample: list[Any]) -> Layout | None:
    """What the items of a column's lists are, by its name or its first cells. None means that they are paragraphs."""
    names = plain(column).split(".")
    if CHAT_COLUMNS.intersection(names) or any(map(is_chat, sample)):
        return "chat"
    lists = [cell for cell in sample if isinstance(cell, list)]
    items = [text[:2000] for _, text in strings_in(column, lists) if text.strip()][:1000]
    if is_code("\n".join(items)):
        return "code"
    if names[-1] == "paragraphs" and all(isinstance(item, str) for cell in lists for item in cell):
        return None
    several = sum(any(sentence_starts(item, (), ())) for item in items)
    return None if names[-1] != "sentences" and several > 1 + 0.3 * len(items) else "sentence_lines"


def text_of(value: Any, layout: Layout | None, notes: Notes) -> str:
    """A list as a text in that layout. A list within it is a paragraph."""
    if layout == "chat":
        turns = [_turn(turn) for turn in (json.loads(value) if isinstance(value, str) else value)]
        notes.count("skipped turns without text, such as tool calls", turns.count(""))
        return "\n\n".join(filter(None, turns))
    items = [item for item in value if item is not None]
    if all(isinstance(item, list) for item in items):
        return "\n\n".join(text_of(item, layout, notes) for item in items)
    if others := [item for item in items if not isinstance(item, str)]:
        raise TypeError(f"a list of {type(others[0]).__name__}")
    if layout == "sentence_lines":
        return "\n".join(filter(None, (unwrap(filter(None, clean_lines(item))) for item in items)))
    return ("\n" if layout in ("code", "python") else "\n\n").join(item.rstrip() for item in items)


def _content(item: Mapping[str, Any]) -> Any:
    """What a turn, or a typed part of one, says. Parquet gives each of them the keys of all, with null values."""
    return next(filter(lambda value: value not in (None, ""), map(_by_plain_keys(item).get, _TEXT_KEYS)), None)


def _turn(turn: Any) -> str:
    if isinstance(turn, Mapping):
        return _turn(_content(turn))
    lines = map(_turn, turn) if isinstance(turn, list) else clean_lines("" if turn is None else str(turn))
    text = "\n".join(filter(None, lines))
    return text if "\n" in text else text.strip()
