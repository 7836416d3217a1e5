"""Paragraphs of prose, for each layout that prose comes in."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby

import regex

from data_modules.segment.document import Kind, Paragraph

SEPARATOR = "\n\n"
CJK = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")

_FINISHED = regex.compile(r"[.…\p{Sentence_Break=STerm}](?:\p{Sentence_Break=Close}|\h»|\[\d+\])*$")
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
    """As in a printed book: a paragraph begins at an indented line, and also after a blank one.

    The margin is the smallest indent so far. While all lines have had the same indent, that may be the margin or
    a paragraph's indent, so it counts only after a finished sentence.
    """
    indents: set[int] = set()
    spaced = [""]
    for line in lines:
        if line:
            indents = {min(indents | {indent(line)}), max(indents | {indent(line)})}
            if indent(line) > min(indents) or (len(indents) == 1 and indent(line) and is_finished(spaced[-1])):
                spaced.append("")
        spaced.append(line)
    return between_blank_lines(spaced)


def is_finished(line: str) -> bool:
    """Whether a line ends as a sentence does."""
    return bool(_FINISHED.search(line[-12:]))


def is_wikitext_title(lines: list[str], index: int) -> bool:
    """Table legends look like titles too; only a title has a blank line on both sides."""
    neighbours = lines[max(index - 1, 0) : index] + lines[index + 1 : index + 2]
    return bool(_WIKI_TITLE.fullmatch(lines[index].strip())) and not any(neighbours)


def is_wikitext_heading(lines: list[str], index: int) -> bool:
    return bool(_WIKI_SECTION.fullmatch(lines[index].strip())) or is_wikitext_title(lines, index)


def wikitext(lines: list[str]) -> list[Paragraph]:
    """A line that begins with `=` may turn out to be a heading, so it is one sentence."""
    paragraphs = []
    for index, line in enumerate(map(str.strip, lines)):
        if line:
            plain: Kind = "final" if line.startswith("=") else "unsplit"
            paragraphs.append(Paragraph([line + "\n"], "heading" if is_wikitext_heading(lines, index) else plain))
    return label_sections(paragraphs, "=")


def label_sections(paragraphs: list[Paragraph], mark: str) -> list[Paragraph]:
    """A section opens at a paragraph that begins with a heading's `mark`, unless that directly follows a heading.

    An underlined heading is known only at its end, so its section opens at the next paragraph.
    """
    section, in_headings, opens_next = 0, False, False
    for index, paragraph in enumerate(paragraphs):
        marked = paragraph.sentences[0].startswith(mark)
        is_heading = marked or paragraph.kind == "heading"
        opens = is_heading and index > 0 and not in_headings
        section += opens_next or (opens and marked)
        in_headings, opens_next = is_heading, opens and not marked
        paragraph.labels["section"] = [section]
    return paragraphs


PARAGRAPHS: dict[str, Callable[[list[str]], list[Paragraph]]] = {
    "blank_lines": between_blank_lines,
    "lines": one_per_line,
    "wikitext": wikitext,
    "indented": at_indented_lines,
}
