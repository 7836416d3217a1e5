"""Cut raw text into paragraphs. Prose is cut into sentences later, once its abbreviations have been learned."""

import re

from data_modules.segment import chat, markdown, prose, python
from data_modules.segment.document import RULES, Document, Notes, RawDocument
from data_modules.segment.earlier import paragraphs as earlier

# Python's str.isspace() accepts more than these; the rest stay inside their line.
_LINE_ENDS = re.compile("\r\r\n|\r\n?|[\x0b\x85\u2028]")  # Windows makes the first of a \r\n in text mode
_SURROGATES = re.compile("[\ud800-\udfff]")


def unify_line_ends(text: str) -> str:
    if not any(end in text for end in "\r\x0b\x85\u2028\u2029"):  # far quicker than the pattern
        return text
    return _LINE_ENDS.sub("\n", text).replace("\u2029", "\n\n")


def clean_lines(text: str) -> list[str]:
    """The text's lines, without byte-order mark, trailing whitespace or unpaired surrogates."""
    text = unify_line_ends(text if text.isascii() else _SURROGATES.sub("\ufffd", text.lstrip("\ufeff")))
    return [line.rstrip() for line in text.split("\n")]


def find_paragraphs(raw: RawDocument, notes: Notes, rules: int = RULES) -> Document:
    lines = clean_lines(raw.text)
    if raw.layout == "chat":
        paragraphs = chat.paragraphs(lines)
    elif raw.layout in ("code", "sentence_lines"):
        paragraphs = python.blocks_of([line + "\n" for line in lines])
    elif rules < 3:
        paragraphs = earlier.paragraphs(lines, raw.layout, rules)
    elif raw.layout == "python":
        paragraphs = python.paragraphs(lines, notes)
    elif raw.layout == "markdown":
        paragraphs = markdown.paragraphs(lines)
    else:
        paragraphs = prose.PARAGRAPHS[raw.layout](lines)
    return Document(paragraphs, raw.layout, id=raw.id, source=raw.id, split=raw.split)
