"""Chats: a turn is a paragraph. It keeps its lines, and a blank line stands only between two turns."""

from collections.abc import Callable, Iterator
from itertools import groupby

from data_modules.segment.document import Paragraph


def paragraphs(lines: list[str]) -> list[Paragraph]:
    turns = ([line + "\n" for line in turn] for filled, turn in groupby(lines, bool) if filled)
    return [Paragraph([*turn[:-1], turn[-1] + "\n"], "unsplit") for turn in turns]


def sentences(turn: list[str], split: Callable[[str], list[str]]) -> Iterator[str]:
    """Each line of a turn is `split` into sentences, except that a line of fenced code is one."""
    in_fence = False
    for line in turn:
        text = line.lstrip()
        is_fence = text.startswith(("```", "~~~"))
        first, *rest = [text] if in_fence or is_fence else split(text)
        in_fence ^= is_fence and text[:3] not in text.lstrip("`~")  # one line may open and close it
        yield from (line.removesuffix(text) + first, *rest)
