"""Paragraphs of prose, for each layout that prose comes in."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from data_modules.segment.document import Paragraph

SEPARATOR = "\n\n"
CJK = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")

_WIKI_TITLE = re.compile(r"= [^=].* =|= [^=] =")
_WIKI_SECTION = re.compile(r"= = .* = =")
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
_ATX_HEADING = re.compile(r" {0,3}#{1,6}\s")
_UNDERLINE = re.compile(r" {0,3}(=+|-+)")
_ITEM = re.compile(r"\s*([-*+]\s|\d{1,9}[.)]\s|\|)")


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
    return _label_sections(paragraphs)


def markdown(lines: list[str]) -> list[Paragraph]:
    return _label_sections(list(_markdown_blocks(iter(lines))))


def _markdown_blocks(lines: Iterator[str]) -> Iterator[Paragraph]:
    pending: list[str] = []
    for line in lines:
        fence, heading = _FENCE.match(line), _ATX_HEADING.match(line)
        if len(pending) == 1 and _UNDERLINE.fullmatch(line):
            yield Paragraph([f"{pending.pop().strip()}\n{line}{SEPARATOR}"], "heading")
        elif line and not fence and not heading:
            pending.append(line)
        else:
            if pending:
                yield _markdown_text(pending)
                pending = []
            if fence:
                yield _code_block(line, fence.group(1), lines)
            elif heading:
                yield Paragraph([line.strip() + SEPARATOR], "heading")
    if pending:
        yield _markdown_text(pending)


def _markdown_text(lines: list[str]) -> Paragraph:
    """Prose is unwrapped. A list or a table is one paragraph with a sentence for each item or row."""
    if not _ITEM.match(lines[0]) and sum(bool(_ITEM.match(line)) for line in lines) < 2:
        return Paragraph([unwrap(lines) + SEPARATOR], "unsplit")
    items: list[list[str]] = []
    for line in lines:
        if not items or _ITEM.match(line):
            items.append([])
        items[-1].append(line)
    return _lines_as_sentences([unwrap(item) for item in items])


def _code_block(opening: str, fence: str, lines: Iterator[str]) -> Paragraph:
    block = [opening]
    for line in lines:
        block.append(line)
        if line.lstrip().startswith(fence) and not line.lstrip().strip(fence[0]):
            break
    return _lines_as_sentences(block)


def _lines_as_sentences(lines: list[str]) -> Paragraph:
    sentences: list[str] = []
    for line in lines:
        if line:
            sentences.append(line + "\n")
        else:
            sentences[-1] += "\n"
    return Paragraph([*sentences[:-1], sentences[-1].rstrip() + SEPARATOR])


def _label_sections(paragraphs: list[Paragraph]) -> list[Paragraph]:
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
    "markdown": markdown,
}
