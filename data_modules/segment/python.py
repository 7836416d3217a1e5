"""Python source: a paragraph is a block between blank lines, a sentence is a logical line."""

import tokenize
import warnings
from itertools import groupby

from data_modules.segment.document import Notes, Paragraph

FALLBACK = "Python files that do not tokenise, split by physical lines"


def paragraphs(lines: list[str], notes: Notes) -> list[Paragraph]:
    physical = [line + "\n" for line in lines]
    try:
        ends = _logical_line_ends(physical)
    except (tokenize.TokenError, SyntaxError, ValueError, SystemError):
        notes.count(FALLBACK)
        ends = list(range(1, len(physical) + 1))
    logical = ["".join(physical[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    blocks = [list(block) for blank, block in groupby(logical, str.isspace) if not blank]
    return [Paragraph([*block[:-1], block[-1].rstrip() + "\n\n"]) for block in blocks]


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
