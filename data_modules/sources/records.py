"""Files with rows: JSON Lines, JSON, CSV, TSV and parquet."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

from data_modules.sources.decoding import Reading, open_text
from data_modules.sources.local import file_format, open_binary
from hrope.core.errors import HropeError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_USUAL_COLUMNS = ("text", "content", "body", "document", "article", "code")
_DELIMITERS = ",;\t|"

FileRow = tuple[str, Any]  # where it is in its file, and its value


def read_column(path: Path, reading: Reading) -> Iterator[tuple[str, str]]:
    """Each row's place and text. Empty and null rows give an empty text."""
    kind = file_format(path)
    if kind == ".parquet":
        rows = _parquet_rows(path)
    elif kind in (".csv", ".tsv"):
        rows = _csv_rows(path, reading)
    else:
        rows = json_rows(path, reading)
    return select_column(rows, str(path), reading)


def select_column(rows: Iterator[FileRow], origin: str, reading: Reading) -> Iterator[tuple[str, str]]:
    first = list(islice(rows, 100))
    tables = [row for _, row in first if isinstance(row, Mapping) and row]
    column = _find_column(tables, f"{origin}, {first[0][0]}", reading.column) if tables else None
    if column is not None:
        reading.notes.count(f"inputs read from the column '{column}'")
    for place, row in chain(first, rows):
        value = row
        if isinstance(row, Mapping):
            matches = [row[key] for key in row if key == column] or [
                row[key] for key in row if column and _plain(key) == _plain(column)
            ]
            if row and not matches:
                raise HropeError(
                    f"{origin}, {place}: the column '{column}' is missing. This row has: {', '.join(row)}."
                )
            value = matches[0] if matches else None
        if value is not None and not isinstance(value, str):
            raise HropeError(
                f"{origin}, {place}: expected text but found {type(value).__name__}. "
                "Mend the row, or name the column of text with corpus.column=<name>."
            )
        reading.check_size(value or "", f"{origin}, {place}")
        yield place, value or ""


def _plain(name: str) -> str:
    return name.strip().casefold()


def _has_words(value: Any) -> bool:
    """In a CSV file, a column of ids or dates is made of strings too."""
    return isinstance(value, str) and any(map(str.isalpha, value))


def _find_column(rows: list[Mapping[str, Any]], where: str, told: str | None) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    if told in names:
        return told
    wanted = [_plain(told)] if told else _USUAL_COLUMNS
    usual = [name for name in names if _plain(name) in wanted]
    textual = [name for name in names if any(_has_words(row.get(name)) for row in rows)]
    for candidates in ([name for name in usual if _plain(name) == "text"], usual, [] if told else textual):
        if len(candidates) == 1:
            return candidates[0]
    problem = f"there is no column '{told}'" if told else "it is not clear which column holds the text"
    listed = ", ".join(name[:40] for name in textual or names)
    raise HropeError(f"{where}: {problem}. Choose one with corpus.column=<name>. Candidates: {listed}.")


def json_rows(path: Path, reading: Reading) -> Iterator[FileRow]:
    """The rows of JSON Lines, or of a .json file that is a list or wraps one."""
    with open_text(path, reading) as stream:
        longest = 6 * reading.size_limit + 1000  # a character may be written as an escape of six
        lines = enumerate(iter(lambda: stream.readline(longest), ""), start=1)
        filled = ((number, line) for number, line in lines if line.strip())
        head = list(islice(filled, 2))
        if file_format(path) == ".json" and head and not (len(head) == 2 and _is_json(head[0][1])):
            numbered = dict(chain(head, filled))
            whole = "".join(numbered.get(number, "\n") for number in range(1, max(numbered) + 1))
            for number, row in enumerate(_unwrap(_parse(whole, path, 1)), start=1):
                yield f"row {number}", row
            return
        for number, line in chain(head, filled):
            if len(line) >= longest:
                reading.check_size(line, f"{path}, line {number}")
            yield f"line {number}", _parse(line.lstrip("\ufeff").rstrip(), path, number)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise HropeError(
            f"{path}, line {first_line + error.lineno - 1}: broken JSON ({error.msg}, column {error.colno}). "
            "Mend or remove that line."
        ) from None


def _unwrap(value: Any) -> list[Any]:
    """Rows from a list, from `{"data": [rows]}`, or from columns as pandas and datasets write them."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or "paragraphs" in value:
        return [value]
    if any(_plain(key) in _USUAL_COLUMNS and isinstance(item, str) for key, item in value.items()):
        return [value]
    tables = [v for v in value.values() if isinstance(v, list) and any(isinstance(row, dict) for row in v)]
    if len(tables) == 1:
        return tables[0]
    columns = [list(v.values()) if isinstance(v, dict) else v for v in value.values()]
    if all(isinstance(c, list) for c in columns) and len({len(c) for c in columns}) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def _csv_rows(path: Path, reading: Reading) -> Iterator[FileRow]:
    csv.field_size_limit(2**31 - 1)  # check_size enforces our limit, with a better message
    with open_text(path, reading) as stream:
        top = list(islice(stream, 20))
        skipped, delimiter = _find_header(top, file_format(path), reading.column)
        reading.notes.count("skipped lines above a table's header", sum(bool(line.strip()) for line in top[:skipped]))
        reader = csv.reader(chain(top[skipped:], stream), delimiter=delimiter, strict=True)
        line = skipped + 1
        try:
            header = next(reader, [])
            _check_header(header, f"{path}, line {line}")
            line = skipped + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                if cells != header:  # files that were joined repeat it
                    filled = any(cell.strip() for cell in cells)
                    yield f"line {line}", dict(zip(header, cells, strict=False)) if filled else None
                else:
                    reading.notes.count("skipped repeats of a table's header")
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise HropeError(
                f"{path}, line {line}: broken table ({error}). Put quotes around text that holds "
                f"{delimiter!r} or a line break, and double the quotes inside it."
            ) from None


def _check_header(header: list[str], where: str) -> None:
    names = [_plain(name) for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise HropeError(f"{where}: two columns have the same name. Rename one.")
    if len(names) == 1 and len(names[0].split()) > 4:
        raise HropeError(f"{where}: this looks like text, not a header. Add a first line that says `text`.")


def _find_header(lines: list[str], kind: str, column: str | None) -> tuple[int, str]:
    """The header's line and the delimiter. The header is the first line that names the text column."""
    default = "\t" if kind == ".tsv" else ","
    wanted = {_plain(column)} if column else set(_USUAL_COLUMNS)
    filled = [index for index, line in enumerate(lines) if line.strip(_DELIMITERS + " \n")]

    def cells(index: int, delimiter: str) -> list[str]:
        return next(csv.reader([lines[index]], delimiter=delimiter))

    def widest(index: int) -> str:
        return max(default + _DELIMITERS, key=lambda delimiter: len(cells(index, delimiter)))

    for index in filled:
        if wanted & {_plain(cell) for cell in cells(index, widest(index))}:
            return index, widest(index)
    return (filled[0], widest(filled[0])) if filled else (0, default)


def _parquet_rows(path: Path) -> Iterator[FileRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_binary(path) as file:
            table = pyarrow.parquet.ParquetFile(file if file.seekable() else io.BytesIO(file.read()))
            rows = (row for batch in table.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise HropeError(f"{path} is not a readable parquet file ({error}). Replace it or leave it out.") from error
