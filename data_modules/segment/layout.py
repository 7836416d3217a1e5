"""Tell by its lines what marks the paragraphs of some prose: blank lines, indents, or every line end."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import regex

from data_modules.segment import clean_lines
from data_modules.segment.document import Notes
from data_modules.segment.prose import indent, is_finished
from data_modules.settings import Layout

SAMPLE_CHARS = 200_000
_WIDEST_WRAP = 160
_SEVERAL_SENTENCES = regex.compile(
    r"[.\p{Sentence_Break=STerm}](?:\p{Sentence_Break=Close}|\[\d+\]){0,9}\s+\S|[。！？][^」』”]"
)


def _is_wrapped(line: str) -> bool:
    return len(line) <= _WIDEST_WRAP and not is_finished(line)


def _share(lines: list[str], test: Callable[[str], object]) -> float:
    return sum(bool(test(line)) for line in lines) / max(len(lines), 1)


def detect_layout(texts: Iterable[str], where: str, notes: Notes) -> Layout:
    """Choose by the lines that another line follows directly: only there do the layouts disagree."""
    before_indent: list[str] = []
    before_flush: list[str] = []
    blank_breaks = 0
    for text in texts:
        lines = clean_lines(text[:SAMPLE_CHARS].rstrip())
        margin = min(map(indent, filter(None, lines)), default=0)
        for line, following in pairwise(lines):
            if line and following:
                (before_indent if indent(following) > margin else before_flush).append(line)
            elif line:
                blank_breaks += 1
    continued = before_indent + before_flush
    if not continued:
        return "blank_lines"
    ends_before_indents = len(before_indent) > blank_breaks and _share(before_indent, _is_wrapped) < 0.3
    if ends_before_indents and _share(before_flush, _is_wrapped) > 0.6:
        return "indented"
    unfinished = _share(continued, _is_wrapped) > 0.6
    if not blank_breaks:
        if unfinished and len(continued) >= 5:
            notes.warn(
                f"{where} has no blank lines, so each line became a paragraph, yet most lines end in "
                "mid-sentence. If it is hard-wrapped, put a blank line between its paragraphs."
            )
        return "lines"
    if unfinished or len(continued) < blank_breaks / 4:
        return "blank_lines"
    # One sentence a line, with blank lines between paragraphs, must not pass for one paragraph a line.
    if _share(continued, _SEVERAL_SENTENCES.search) >= 0.3 or len(continued) > 15 * blank_breaks:
        return "lines"
    return "blank_lines"
