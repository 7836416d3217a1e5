"""A table as LaTeX that needs only the booktabs package, and fits a text 6.5 inches wide."""

import math
import re

import numpy as np

from hrope.evaluation.tables import Table

_WIDTH, _GAP = 42.5, 1.2  # in em, of the table and between columns. At 12 points, 6.5 inches are 43 em of \small.
_HEIGHT = 36.0  # the lines that fit a page
_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, LaTeX would read [ and * as its options
    "]": "{]}",
    "*": "{*}",
    "\0": r"\allowbreak{}",
} | {character: "\\" + character for character in "&%$#_{}"}
_WIDTHS = {" .,:;[]()il": 0.33, "MW": 1.05, "ABCDEFGHJKLNOPQRSTUVXYZmw+-<=%": 0.8}  # in em; all others have 0.53
_NEGATIVE = re.compile(r"(?:^|(?<=[ }]))-(?=\d+\.\d)")


def _length(text: str) -> float:
    """A generous guess at the width of a text, in em."""
    return sum(next((width for characters, width in _WIDTHS.items() if c in characters), 0.53) for c in text)


def _escape(text: str, width: float = _WIDTH) -> str:
    """A word that is wider than its column may be broken anywhere."""
    words = ("\0".join(word) if _length(word) > width else word for word in text.split())
    return _NEGATIVE.sub("$-$", "".join(_ESCAPES.get(character, character) for character in " ".join(words)))


def latex(table: Table) -> str:
    """A `tabular` that ends with the table's notes. The widest columns wrap, and a long table becomes several."""
    columns = zip(table.header, *(row for row in table.rows if not isinstance(row, str)), strict=True)
    natural = np.array([max(map(_length, (*heading.split(), *cells))) for heading, *cells in columns])
    gaps = _GAP * (len(natural) - 1)
    widest = max(limit for limit in np.arange(0.5, _WIDTH, 0.1) if natural.clip(max=limit).sum() + gaps <= _WIDTH)
    widths = natural.clip(max=widest)
    widths[0] += max(0, 24 - widths.sum() - gaps)  # room for the notes
    whole = widths.sum() + gaps

    def across(font: str, text: str) -> tuple[str, float]:
        cell = rf"{{@{{}}p{{{whole:.2f}em}}@{{}}}}{{\raggedright{font}{{}}{_escape(text, 20)}}}"
        return rf"\multicolumn{{{len(widths)}}}{cell} \\", math.ceil(_length(text) / whole)

    def line(row: list[str] | str) -> tuple[str, float]:
        """Its source, and its height in lines."""
        if isinstance(row, str):
            source, height = across(r"\itshape", row)
            return "\\addlinespace\n" + source, height + 0.4
        cells = (rf"\raggedright {_escape(cell, width)}" for cell, width in zip(row, widths, strict=True))
        return " & ".join(cells) + r" \tabularnewline", np.ceil(np.array(list(map(_length, row))) / widths).max()

    notes = [across(r"\footnotesize", note) for note in table.notes]
    pages, room = [list[str]()], _HEIGHT
    for source, height in (*map(line, table.rows), (r"\bottomrule", 0), *notes):
        if height and room < height + 2 * source.startswith(r"\addlinespace"):
            pages.append([])
            room = _HEIGHT
        pages[-1].append(source)
        room -= height
    layout = rf"@{{\hspace{{{_GAP}em}}}}".join(f"p{{{width:.2f}em}}" for width in widths)
    begin = rf"{{\small\begin{{tabular}}{{@{{}}{layout}@{{}}}}"
    top = [r"\toprule", line(table.header)[0], r"\midrule"]
    parts = ([begin, *top * (r"\footnotesize" not in page[0]), *page, "\\end{tabular}}\n"] for page in pages)
    return "\\par\\medskip\\noindent\n".join(map("\n".join, parts))
