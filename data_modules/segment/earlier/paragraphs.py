"""Paragraphs under rules 1 and 2."""

import re
import tokenize
import warnings
from collections.abc import Iterator
from itertools import groupby, pairwise

from data_modules.segment import prose
from data_modules.segment.document import Paragraph
from data_modules.segment.markdown import by_lines, parser, without_front_matter
from data_modules.segment.prose import SEPARATOR, between_blank_lines, indent, is_wikitext_heading, unwrap
from data_modules.segment.python import blocks_of
from data_modules.settings import Layout

_ITEM = re.compile(r"\s*([-*+]\s|\d{1,9}[.)]\s|\|)")


def paragraphs(lines: list[str], layout: Layout, rules: int) -> list[Paragraph]:
    if layout == "markdown":  # under rules 1, front matter and indented code are prose
        return _label_sections(list(_blocks(without_front_matter(lines) if rules > 1 else lines, rules > 1)))
    return (prose.PARAGRAPHS | {"python": _python, "wikitext": _wikitext, "indented": _indented})[layout](lines)


def _indented(lines: list[str]) -> list[Paragraph]:
    margin = min(map(indent, filter(None, lines)), default=0)
    return between_blank_lines([part for line in lines for part in (["", line] if indent(line) > margin else [line])])


def _wikitext(lines: list[str]) -> list[Paragraph]:
    filled = ((line.strip(), is_wikitext_heading(lines, index)) for index, line in enumerate(lines) if line)
    return _label_sections([Paragraph([line + "\n"], "heading" if heading else "unsplit") for line, heading in filled])


def _label_sections(paragraphs: list[Paragraph]) -> list[Paragraph]:
    """A heading opens a section, unless it directly follows another heading."""
    section = 0
    for index, paragraph in enumerate(paragraphs):
        section += index > 0 and paragraph.kind == "heading" and paragraphs[index - 1].kind != "heading"
        paragraph.labels["section"] = [section]
    return paragraphs


def _blocks(lines: list[str], indented_code: bool) -> Iterator[Paragraph]:
    done = 0
    for token in parser(indented_code).parse("\n".join(lines)):
        heading = token.type == "heading_open" and token.level == 0
        if token.map and (heading or token.type in ("fence", "code_block")):
            yield from _text_blocks(lines[done : token.map[0]])
            block, done = lines[slice(*token.map)], token.map[1]
            yield Paragraph(["\n".join(block).strip() + SEPARATOR], "heading") if heading else by_lines(block)
    yield from _text_blocks(lines[done:])


def _text_blocks(lines: list[str]) -> Iterator[Paragraph]:
    """Prose is unwrapped. A list or a table is one paragraph with a sentence for each item or row."""
    for block in (list(group) for filled, group in groupby(lines, bool) if filled):
        starts = [index for index, line in enumerate(block) if _ITEM.match(line)]
        if starts[:1] == [0] or len(starts) > 1:
            edges = sorted({0, *starts, len(block)})
            yield by_lines([unwrap(block[start:end]) for start, end in pairwise(edges)])
        else:
            yield Paragraph([unwrap(block) + SEPARATOR], "unsplit")


def _python(lines: list[str]) -> list[Paragraph]:
    """A file that does not tokenise is split by physical lines."""
    physical = [line + "\n" for line in lines]
    try:
        ends = _logical_line_ends(physical)
    except (tokenize.TokenError, SyntaxError, ValueError, SystemError):
        ends = list(range(1, len(physical) + 1))
    return blocks_of(["".join(physical[start:end]) for start, end in pairwise([0, *ends])])


def _logical_line_ends(physical: list[str]) -> list[int]:
    """The numbers of the lines on which a statement, a comment line or a blank line ends."""
    ends = {len(physical)}
    depth = 0
    with warnings.catch_warnings(action="ignore"):  # the tokenizer warns of odd escapes in the corpus
        for token in tokenize.generate_tokens(iter(physical).__next__):
            if token.type == tokenize.OP:
                depth += (token.string in "([{") - (token.string in ")]}")
            if token.type == tokenize.ERRORTOKEN or depth < 0:
                raise SyntaxError(token.string)
            if token.type in (tokenize.NEWLINE, tokenize.NL) and depth == 0:
                ends.add(token.start[0])
    return sorted(ends)
