"""Paragraphs of prose, for each layout that prose comes in."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby

from data_modules.segment.document import Paragraph

SEPARATOR = "\n\n"
CJK = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")

_WIKI_TITLE = re.compile(r"= [^=].* =|= [^=] =")
_WIKI_SECTION = re.compile(r"= = .* = =")


def unwrap(lines: Iterable[str]) -> str:
    """Join hard-wrapped lines: with a space, or with nothing between two CJK characters."""
    parts: list[str] = []
    for line in map(str.strip, lines):
        if parts and not (CJK.match(parts[-1][-1]) and CJK.match(line)):
            parts.append(" ")
        parts.append(line)
    return "".join(parts)


def between_blank_lines(lines: list[str]) -> list[Paragraph]:
    blocks = (block for filled, block in groupby(lines, bool) if filled)
    return [Paragraph([unwrap(block) + SEPARATOR], "unsplit") for block in blocks]


def one_per_line(lines: list[str]) -> list[Paragraph]:
    return [Paragraph([line.strip() + SEPARATOR], "unsplit") for line in lines if line]


def indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def at_indented_lines(lines: list[str]) -> list[Paragraph]:
    """As in a printed book: a paragraph begins at an indented line, and also after a blank one."""
    margin = min(map(indent, filter(None, lines)), default=0)
    return between_blank_lines([part for line in lines for part in (["", line] if indent(line) > margin else [line])])


def is_wikitext_title(lines: list[str], index: int) -> bool:
    """Table legends look like titles too; only a title has a blank line on both sides."""
    neighbours = lines[max(index - 1, 0) : index] + lines[index + 1 : index + 2]
    return bool(_WIKI_TITLE.fullmatch(lines[index].strip())) and not any(neighbours)


def wikitext(lines: list[str]) -> list[Paragraph]:
    paragraphs = []
    for index, line in enumerate(map(str.strip, lines)):
        if line:
            heading = _WIKI_SECTION.fullmatch(line) or is_wikitext_title(lines, index)
            paragraphs.append(Paragraph([line + "\n"], "heading" if heading else "unsplit"))
    return label_sections(paragraphs)


def label_sections(paragraphs: list[Paragraph]) -> list[Paragraph]:
    """A heading opens a section, unless it directly follows another heading."""
    section = 0
    for index, paragraph in enumerate(paragraphs):
        section += index > 0 and paragraph.kind == "heading" and paragraphs[index - 1].kind != "heading"
        paragraph.labels["section"] = [section]
    return paragraphs


PARAGRAPHS: dict[str, Callable[[list[str]], list[Paragraph]]] = {
    "blank_lines": between_blank_lines,
    "lines": one_per_line,
    "wikitext": wikitext,
    "indented": at_indented_lines,
}
