"""Raw text to paragraphs. Sentences of prose come later, once Punkt has been trained."""

import re

from data_modules.segment import prose, python
from data_modules.segment.document import Document, Notes, RawDocument

# Python's str.isspace() accepts more than these; the rest stay inside their line.
_LINE_ENDS = re.compile("\r\n?|[\x0b\x85\u2028]")
_SURROGATES = re.compile("[\ud800-\udfff]")


def clean_lines(text: str) -> list[str]:
    """The text's lines, without byte-order mark, trailing whitespace or unpaired surrogates."""
    text = _LINE_ENDS.sub("\n", text.lstrip("\ufeff")).replace("\u2029", "\n\n")
    return [line.rstrip() for line in _SURROGATES.sub("\ufffd", text).split("\n")]


def find_paragraphs(raw: RawDocument, notes: Notes) -> Document:
    lines = clean_lines(raw.text)
    paragraphs = python.paragraphs(lines, notes) if raw.layout == "python" else prose.PARAGRAPHS[raw.layout](lines)
    return Document(paragraphs, raw.layout, id=raw.id, source=raw.id, split=raw.split)
