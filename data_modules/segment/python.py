"""Python source: a paragraph is a block between blank lines, and a sentence is a logical line.

Python's own tokenizer rejects a whole file for one error. This scanner reads on, so that an error or an
unfinished statement never moves an earlier boundary.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from data_modules.segment.document import Notes, Paragraph

UNBALANCED = "Python files with unbalanced brackets"

_STRING = r"{0}{0}{0}(?:[^\\{0}]++|\\.|{0}(?!{0}{0}))*+(?:{0}{0}{0})?|{0}(?:[^\\\n{0}]++|\\.)*+{0}?"
_TOKEN = re.compile(
    "|".join(map(_STRING.format, "'\""))
    + r"|#[^\n]*|\\\n|(?P<open>[(\[{])|(?P<close>[)\]}])"
    + r"|(?P<newline>\n)(?=(?P<statement>[ \t]*+(?:def|class|import|return) \w))?",
    re.S,
)


def paragraphs(lines: list[str], notes: Notes) -> list[Paragraph]:
    return blocks_of(list(_logical_lines("\n".join(lines) + "\n", notes)))


def blocks_of(logical_lines: list[str]) -> list[Paragraph]:
    blocks = [list(block) for blank, block in groupby(logical_lines, str.isspace) if not blank]
    return [Paragraph([*block[:-1], block[-1].rstrip() + "\n\n"]) for block in blocks]


def _logical_lines(source: str, notes: Notes) -> Iterator[str]:
    """Statements, comment lines and blank lines. An unclosed bracket reaches to a line that must be a statement."""
    start, depth, unbalanced = 0, 0, False
    for token in _TOKEN.finditer(source):
        kind = token.lastgroup
        if kind == "open":
            depth += 1
        elif kind == "close":
            depth, unbalanced = max(depth - 1, 0), unbalanced or not depth
        elif kind and not depth:
            yield source[start : token.end()]
            start = token.end()
        elif kind == "statement":
            depth, unbalanced = 0, True
    notes.count(UNBALANCED, int(unbalanced or depth > 0))
    if start < len(source):
        yield source[start:]
