"""The rows of CSV and TSV files: where the header is, what separates the cells, and whether quotes are text."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from statistics import mode
from typing import Literal

from data_modules.segment.document import Notes
from data_modules.sources.columns import FileRow, is_wanted
from data_modules.sources.reading import File, Reading, plain, read_lines
from hrope.core.errors import HropeError

_DELIMITERS = ",;\t|"
_SENTENCE = re.compile(r"\S+(\s+\S+){4}|.{4,}[.!?。！？।]$")
_QUOTED_CELL = re.compile(r'"([^"]|"")*+"')
_TABLE_SAMPLE = 20_000
_NAMES = re.compile(
    r'^"?(?:\w[\w .-]{0,30})?"?(?:([,;|])"?[^\W\d][\w .-]{0,30}"?)+$', re.M
)  # with no space after a comma
_LIST_MARK = re.compile(r"\W*|\S{1,8}[.)]|.*:")  # what an indent, a list or a transcript has before a tab


def format_of_table(text: str) -> str | None:
    """The format of a text whose lines nearly all have as many cells: between tabs, or below a line of names."""
    names, head = _NAMES.search(text, 0, 500), text[:_TABLE_SAMPLE]
    for delimiter, start in [("\t", 0)] * ("\t" in head[:500]) + ([(names[1], names.start())] if names else []):
        rows = [row for row in csv.reader(io.StringIO(head[start:]), delimiter=delimiter) if "".join(row).strip()]
        widths = [len(row) * (delimiter != "\t" or not _LIST_MARK.fullmatch(row[0])) for row in rows]
        width = mode(widths or [0]) if delimiter == "\t" else widths[0]
        below_title = widths[widths.index(width) :] if width in widths[:5] else []
        if width > 1 and below_title.count(width) >= max(2, 0.9 * len(below_title)):
            return ".tsv" if delimiter == "\t" else ".csv"
    return None


def csv_rows(file: File, reading: Reading) -> Iterator[FileRow]:
    csv.field_size_limit(min(reading.size_limit + 1, 2**31 - 1))
    lines, line, delimiter = read_lines(file, reading), 1, ","
    top = list(islice(lines, 20 + (reading.header or 0)))
    try:
        above, delimiter = _find_header(top, file, reading)
        reading.notes.count("skipped lines above a table's header", sum(bool(text.strip()) for text in top[:above]))
        unsure = reading.quoting == "auto" and delimiter == "\t"
        literal = reading.quoting == "none" or (unsure and _quotes_are_text(file, above, reading))
        quoting: Literal[0, 3] = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
        reader = csv.reader(chain(top[above:], lines), delimiter=delimiter, strict=True, quoting=quoting)
        header = [] if reading.header == 0 else next(reader, [])
        if len({*map(plain, header)} - {""}) < sum(bool(name.strip()) for name in header):
            raise HropeError(f"{file.name}, line {above + 1}: two columns have the same name. Rename one.")
        line = above + reader.line_num + 1
        for cells in reader:
            names = header or [str(number) for number in range(1, len(cells) + 1)]
            if "".join(cells[len(names) :]).strip():
                raise csv.Error(f"{len(cells)} cells under a header of {len(names)}")
            if unsure and above + reader.line_num > line and "\t" in "".join(cells):
                reading.notes.warn(f"{file.name}: quotes join rows. If they are text, give corpus.quoting=none.")
            if cells and cells == header:  # files that were joined repeat it
                reading.notes.count("skipped repeats of a table's header")
            else:
                yield f"line {line}", dict(zip(names, cells, strict=False)) if "".join(cells).strip() else None
            line = above + reader.line_num + 1
    except csv.Error as error:
        reading.check_size(reading.size_limit + ("field limit" in str(error)), f"{file.name}, line {line}")
        raise HropeError(
            f"{file.name}, line {line}: broken table ({error}). Put quotes around text that holds {delimiter!r} or a "
            "line break, and double those inside it; or see corpus.quoting=none and corpus.header=<its line>."
        ) from None


def _find_header(lines: list[str], file: File, reading: Reading) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter: the one that cuts the header into most cells."""
    delimiters = ("\t" if file.format == ".tsv" else ",") + _DELIMITERS
    cells, delimiter = {}, {}
    for index, line in enumerate(lines):
        if index + 1 >= (reading.header or 0) and line.strip(_DELIMITERS + " \r\n"):
            cuts = {each: next(csv.reader([line[:10_000]], delimiter=each)) for each in delimiters}
            delimiter[index] = max(cuts, key=lambda each: len(cuts[each]))
            cells[index] = [cell.strip() for cell in cuts[delimiter[index]] if cell.strip()]
    first = min(cells, default=len(lines))
    if reading.header is not None or not cells:
        return first, delimiter.get(first, ",")

    def is_data(index: int) -> bool:
        numbered = any(map(str.isdigit, cells[index])) and any(" " in cell for cell in cells[index])
        return numbered or any(map(_SENTENCE.match, cells[index]))

    # A title has fewer cells than the header, or spaces after its commas, or an empty line below it. Data has none.
    tight = {i for i in cells if len(cells[i]) > 1 and re.search(rf"[{delimiter[i]}]\S", lines[i])}
    tops = [i for i in cells if len(cells.get(i - 1, ())) < max(len(cells[i]), 2) or tight & {i - 1, i} == {i}]
    tops = [i for i in tops if i == first or not (is_data(i) or any(map(str.isdigit, cells[i])))]
    named, below = [i for i in tops if any(is_wanted(cell, reading.column) for cell in cells[i])], dict(pairwise(cells))
    wide = [i for i in tops if i in tight and delimiter[i] in lines[below.get(i, i)]]
    header = (named or [i for i in wide if not is_data(i)] or [first])[0]
    may_be_title = header in below and len(cells[header]) == 1 and lines[below[header]].strip().isidentifier()
    if not named and (is_data(header) or may_be_title):
        raise HropeError(
            f"{file.name}, line {header + 1}: this looks like text, not a header. Give the header's line with "
            "corpus.header=<number>. If there is none, give corpus.header=0: the columns are then 1, 2 and so on."
        )
    return header, delimiter[header]


def _quotes_are_text(file: File, above: int, reading: Reading) -> bool:
    """Many TSV files are not quoted: each line is a whole row, and some cell opens a quote as no writer would."""
    widths, stray = set(), False
    for line in islice(read_lines(file, replace(reading, notes=Notes())), above, None):
        if line.strip():
            cells = line.rstrip("\r\n").split("\t")
            widths.add(len(cells))
            opened = (cell for cell in cells if cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell))
            stray |= any(len(cells) > 1 or re.match('"[^"]+"[^"]', cell) for cell in opened)
    return stray and len(widths) == 1
