"""Paragraphs of Markdown. The parser says where code and headings are; blank lines divide the rest."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise
from typing import Any

from data_modules.segment.document import Paragraph
from data_modules.segment.prose import SEPARATOR, label_sections, unwrap

_ITEM = re.compile(r"\s*([-*+](\s|$)|\d{1,9}[.)](\s|$)|\|)")
_NUMBER = re.compile(r"\s*\d{1,9}")
_SETTING = re.compile(r"""["']?[\w-]+["']? ?(:|=)( |$)""")
_FRONT_MATTER_ENDS = {"---": ("---", "..."), "+++": ("+++",)}  # YAML and TOML


@cache
def parser(indented_code: bool) -> Any:
    from markdown_it import MarkdownIt

    unneeded = ["inline", "reference", "html_block"]
    return MarkdownIt("commonmark").disable(unneeded if indented_code else [*unneeded, "code"])


def paragraphs(lines: list[str]) -> list[Paragraph]:
    return label_sections(list(_blocks(without_front_matter(lines))), "#")


def is_one_sentence(part: str) -> bool:
    """Whether a part of a paragraph begins as a list item, a table row, a heading or a fence does."""
    return part.startswith(("#", "```")) or bool(_ITEM.match(part))


def without_front_matter(lines: list[str]) -> list[str]:
    start = next((index for index, line in enumerate(lines) if line), 0)
    ends = _FRONT_MATTER_ENDS.get(lines[start], ())
    end = next((index for index in range(start + 1, len(lines)) if lines[index] in ends), start) if ends else start
    settings = [line for line in lines[start + 1 : end] if line and not line.startswith("#")]
    return lines[end + 1 :] if end > start and all(map(_SETTING.match, settings[:1])) else lines


def _blocks(lines: list[str]) -> Iterator[Paragraph]:
    done = 0
    for token in parser(indented_code=True).parse("\n".join(lines)):
        heading = token.type == "heading_open" and token.level == 0
        if token.map and (heading or token.type in ("fence", "code_block")):
            yield from _text_blocks([*lines[done : token.map[0]], ""])
            block, done = lines[slice(*token.map)], token.map[1]
            if heading:  # its last line is its underline, or all of it
                yield Paragraph([*_parts(block[:-1]), block[-1].strip() + SEPARATOR], "heading")
            else:
                yield by_lines(block)
    yield from _text_blocks(lines[done:])


def _text_blocks(lines: list[str]) -> Iterator[Paragraph]:
    blocks = [list(group) for filled, group in groupby(lines, bool) if filled]
    for block in blocks:
        *parts, last = _parts(block, breaks_off=block is blocks[-1] and bool(lines[-1]))
        yield Paragraph([*parts, last.rstrip() + SEPARATOR], "unsplit")


def _parts(block: list[str], breaks_off: bool = False) -> list[str]:
    """Unwrap a block into a line for each list item or table row, and one for any prose before them."""
    starts = [index for index, line in enumerate(block) if _ITEM.match(line)]
    if breaks_off and _NUMBER.fullmatch(block[-1]):  # at the end of a text, it may still become an item
        starts.append(len(block) - 1)
    return [unwrap(block[start:end]) + "\n" for start, end in pairwise(sorted({0, *starts, len(block)}))]


def by_lines(lines: list[str]) -> Paragraph:
    """A sentence for each line. Blank lines stay with the line before them."""
    return Paragraph(re.findall(r".+\n+", "\n".join(lines).rstrip() + SEPARATOR))
