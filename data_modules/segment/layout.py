"""Tell hard-wrapped prose with blank lines from prose with one paragraph a line."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise

from data_modules.segment import clean_lines
from data_modules.segment.document import Notes
from data_modules.settings import Layout

SAMPLE_CHARS = 200_000
_WIDEST_WRAP = 160
_CLOSED = re.compile(r"""[.!?…。！？]["'”’»)\]」』]*$""")
_SEVERAL_SENTENCES = re.compile(r"""[.!?]["'”’»)\]]*\s+\S|[。！？][^」』”]""")


def detect_layout(texts: Iterable[str], where: str, notes: Notes) -> Layout:
    """Choose by the lines that another line follows directly: only there do the layouts disagree."""
    continued: list[str] = []
    blank_breaks = 0
    for text in texts:
        for line, following in pairwise(clean_lines(text[:SAMPLE_CHARS].strip())):
            if line and following:
                continued.append(line)
            elif line:
                blank_breaks += 1
    if not continued:
        return "blank_lines"

    def share(test: Callable[[str], object]) -> float:
        return sum(bool(test(line)) for line in continued) / len(continued)

    unfinished = share(lambda line: len(line) <= _WIDEST_WRAP and not _CLOSED.search(line[-8:])) > 0.6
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
    if share(_SEVERAL_SENTENCES.search) >= 0.3 or len(continued) > 15 * blank_breaks:
        return "lines"
    return "blank_lines"
