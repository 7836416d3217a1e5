"""Cut raw text into paragraphs. Prose is cut into sentences later, once its abbreviations have been learned."""

import re

from data_modules.segment.document import RULES, Document, Notes, RawDocument
from data_modules.segment.paragraphs import cut_paragraphs

# The other characters that str.splitlines() breaks at stay inside their line. Windows writes \r\n as \r\r\n
# in text mode.
_LINE_ENDS = re.compile("\r\r\n|\r\n?|[\x0b\x85\u2028]")
_SURROGATES = re.compile("[\ud800-\udfff]")


def unify_line_ends(text: str) -> str:
    """Replace each kind of line end by a newline, and Unicode's paragraph separator by a blank line."""
    if not any(end in text for end in "\r\x0b\x85\u2028\u2029"):  # far quicker than the pattern
        return text
    return _LINE_ENDS.sub("\n", text).replace("\u2029", "\n\n")


def clean_lines(text: str) -> list[str]:
    """The text's lines, without byte-order mark, trailing whitespace or unpaired surrogates."""
    if not text.isascii():
        text = _SURROGATES.sub("\ufffd", text.lstrip("\ufeff"))
    return [line.rstrip() for line in unify_line_ends(text).split("\n")]


def cut_text(text: str, size: int) -> list[str]:
    """Pieces of at most `size` characters that join to the text.

    A piece ends in its second half: at a blank line, or else at the end of a line, of a sentence or of a word.
    """
    if len(text) <= size:
        return [text]
    most = f".{{{size // 2},{size - 1}}}"
    return re.findall(
        rf"(?s).{{1,{size}}}\Z|{most}(?<=\n)\n|{most}\n|{most}(?:(?<=[.!?]) |。)|{most}\s|.{{{size}}}", text
    )


def find_paragraphs(raw: RawDocument, notes: Notes, rules: int = RULES) -> Document:
    """Cut a document into paragraphs. A stored run gives the number of the `rules` that it was trained with."""
    lines = clean_lines(raw.text)
    layout = raw.layout or "blank_lines"
    if rules < 3:
        from data_modules.segment import earlier

        paragraphs = earlier.paragraphs(lines, layout, rules)
    else:
        paragraphs = cut_paragraphs(lines, layout, notes)
    return Document(paragraphs, layout, id=raw.id, source=raw.id, split=raw.split)
