"""The rows of JSON Lines, JSON and parquet files, and the text of any file with rows."""

import io
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from data_modules.sources.columns import FileRow, is_wanted, select_column
from data_modules.sources.reading import File, Reading, read_lines
from data_modules.sources.tables import csv_rows
from hrope.core.errors import HropeError

_JSON = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes a missing text as NaN


def read_column(file: File, reading: Reading) -> Iterator[tuple[str, str]]:
    reader = {".parquet": _parquet_rows, ".csv": csv_rows, ".tsv": csv_rows}.get(file.format, json_rows)
    return select_column(reader(file, reading), file.name, reading)


def json_rows(file: File, reading: Reading) -> Iterator[FileRow]:
    """The rows of JSON Lines, or of one JSON value that is a list or wraps one."""
    lines = enumerate(read_lines(file, reading, file.room + 1 if file.format == ".json" else None), start=1)
    filled = ((number, text) for number, line in lines if (text := line.lstrip("\ufeff").rstrip()))
    head = list(islice(filled, 2))
    may_be_whole = head and (file.format == ".json" or head[0][1].lstrip()[:1] == "[" or head[0][1] == "{")
    if may_be_whole and not (len(head) == 2 and _is_json(head[0][1])):
        numbered = dict(chain(head, filled))
        whole = "\n".join(numbered.get(number, "") for number in range(1, max(numbered) + 1))
        rows = _unwrap(_parse(whole, file, 1), reading.column)
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    else:
        yield from ((f"line {number}", _parse(line, file, number)) for number, line in chain(head, filled))


def _is_json(line: str) -> bool:
    try:
        _JSON.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, file: File, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        line, cause = line + error.lineno - 1, f"{error.msg}, column {error.colno}"
    except (ValueError, RecursionError, MemoryError):
        cause = "too large or too deeply nested"
    raise HropeError(f"{file.name}, line {line}: broken JSON ({cause}). Mend or remove that line.")


def _unwrap(value: Any, column: str | None) -> list[Any]:
    """Rows from a list, from `{"data": [rows]}`, or from a table in any of the forms that pandas writes."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or "paragraphs" in value:
        return [value]
    wanted = [item for key, item in value.items() if is_wanted(key, column)]
    if any(isinstance(item, str) for item in wanted):
        return [value]
    match value:
        case {"columns": list(names), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    tables = [v for v in value.values() if isinstance(v, list) and any(isinstance(row, dict) for row in v)]
    if len(tables) == 1:
        return tables[0]
    inner = next(iter(value.values()), None)
    if isinstance(inner, dict) and not wanted and not all(map(str.isdigit, inner)):
        return list(value.values())  # rows by their ids
    columns = [list(v.values()) if isinstance(v, dict) else v for v in value.values()]
    if all(isinstance(c, list) for c in columns) and len({len(c) for c in columns}) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def _parquet_rows(file: File, reading: Reading) -> Iterator[FileRow]:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    with file.open() as stream:
        try:
            table = ParquetFile(stream if type(stream) is io.BufferedReader else io.BytesIO(file.head(file.room)))
            groups = [table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups)]
            file.check_expansion(sum(groups) + 10 * table.metadata.num_rows)
            number = size = 0
            # Parquet stores a repeated text once, so each row may be as large as its whole group.
            for batch in table.iter_batches(batch_size=min(256, 1 + file.room // max([1, *groups]))):
                file.check_expansion(size := size + batch.nbytes)
                for row in batch.to_pylist():
                    yield f"row {(number := number + 1)}", row
        except (ArrowException, OSError, ValueError, OverflowError) as error:
            raise HropeError(f"{file.name} is not a readable parquet file ({error}). Leave it out.") from error
