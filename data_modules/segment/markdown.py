"""Paragraphs of Markdown. The parser says where code and headings are; blank lines divide the rest."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise
from typing import Any

from data_modules.segment.document import Paragraph
from data_modules.segment.prose import SEPARATOR, label_sections, unwrap

_ITEM = re.compile(r"\s*([-*+]\s|\d{1,9}[.)]\s|\|)")
_SETTING = re.compile(r"""["']?[\w-]+["']? ?(:|=)( |$)""")
_FRONT_MATTER_ENDS = {"---": ("---", "..."), "+++": ("+++",)}  # YAML and TOML


@cache
def _parser(indented_code: bool) -> Any:
    from markdown_it import MarkdownIt

    unneeded = ["inline", "reference", "html_block"]
    return MarkdownIt("commonmark").disable(unneeded if indented_code else [*unneeded, "code"])


def paragraphs(lines: list[str], rules: int) -> list[Paragraph]:
    """Under the first `rules`, front matter and indented code are prose."""
    return label_sections(list(_blocks(_without_front_matter(lines) if rules > 1 else lines, rules > 1)))


def _without_front_matter(lines: list[str]) -> list[str]:
    start = next((index for index, line in enumerate(lines) if line), 0)
    ends = _FRONT_MATTER_ENDS.get(lines[start], ())
    end = next((index for index in range(start + 1, len(lines)) if lines[index] in ends), start) if ends else start
    settings = [line for line in lines[start + 1 : end] if line and not line.startswith("#")]
    return lines[end + 1 :] if end > start and all(map(_SETTING.match, settings[:1])) else lines


def _blocks(lines: list[str], indented_code: bool) -> Iterator[Paragraph]:
    done = 0
    for token in _parser(indented_code).parse("\n".join(lines)):
        heading = token.type == "heading_open" and token.level == 0
        if token.map and (heading or token.type in ("fence", "code_block")):
            yield from _text_blocks(lines[done : token.map[0]])
            block, done = lines[slice(*token.map)], token.map[1]
            yield Paragraph(["\n".join(block).strip() + SEPARATOR], "heading") if heading else _by_lines(block)
    yield from _text_blocks(lines[done:])


def _text_blocks(lines: list[str]) -> Iterator[Paragraph]:
    """Prose is unwrapped. A list or a table is one paragraph with a sentence for each item or row."""
    for block in (list(group) for filled, group in groupby(lines, bool) if filled):
        starts = [index for index, line in enumerate(block) if _ITEM.match(line)]
        if starts[:1] == [0] or len(starts) > 1:
            edges = sorted({0, *starts, len(block)})
            yield _by_lines([unwrap(block[start:end]) for start, end in pairwise(edges)])
        else:
            yield Paragraph([unwrap(block) + SEPARATOR], "unsplit")


def _by_lines(lines: list[str]) -> Paragraph:
    """A sentence for each line. Blank lines stay with the line before them."""
    return Paragraph(re.findall(r".+\n+", "\n".join(lines).rstrip() + SEPARATOR))
