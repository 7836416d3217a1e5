"""The rows of JSON Lines, JSON, parquet and Arrow files, and the text of any file with rows."""

import io
import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from data_modules.sources.columns import FileRow, PlacedText, cell, is_wanted, select_column
from data_modules.sources.lists import CHAT_COLUMNS, is_chat
from data_modules.sources.reading import File, Reading, plain, read_lines
from data_modules.sources.tables import csv_rows
from hrope.core.errors import HropeError

_JSON = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes a missing text as NaN
_TURN_KEYS = {"role", "content", "from", "value", "name", "tool_calls", "tool_call_id"}  # a table of turns has more


def read_column(file: File, reading: Reading) -> Iterator[PlacedText]:
    readers = {".parquet": _binary_rows, ".arrow": _binary_rows, ".csv": csv_rows, ".tsv": csv_rows}
    return select_column(readers.get(file.format, json_rows)(file, reading), file.name, reading)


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
        is_one_chat = not column and is_chat(value) and all(isinstance(t, dict) and {*t} <= _TURN_KEYS for t in value)
        return [value] if is_one_chat else value
    if not isinstance(value, dict) or "paragraphs" in value:
        return [value]
    wanted = [item for key, item in value.items() if is_wanted(key, column)]
    chats = [item for key, item in value.items() if plain(key) in ([plain(column)] if column else CHAT_COLUMNS)]
    if any(isinstance(item, str) for item in [*wanted, column and cell(value, column)]) or any(map(is_chat, chats)):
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


def _binary_rows(file: File, reading: Reading) -> Iterator[FileRow]:
    from pyarrow import ArrowException

    with file.open() as stream:
        try:
            source = stream if type(stream) is io.BufferedReader else io.BytesIO(file.head(file.room))
            number = size = 0
            for batch in _parquet_batches(source, file) if file.format == ".parquet" else _arrow_batches(source):
                file.check_expansion(size := size + batch.nbytes)
                has_json = "arrow.json" in str(batch.schema.types)
                for row in batch.to_pylist():
                    yield f"row {(number := number + 1)}", _decode_json(row, batch.schema) if has_json else row
        except (ArrowException, OSError, ValueError, OverflowError, RecursionError, MemoryError) as error:
            raise HropeError(
                f"{file.name} is not a readable {file.format[1:]} file ({error}). Leave it out."
            ) from error


def _parquet_batches(source: IO[bytes], file: File) -> Any:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(source)
    groups = [table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups)]
    file.check_expansion(sum(groups) + 10 * table.metadata.num_rows)
    # Parquet stores a repeated text once, so each row may be as large as its whole group.
    return table.iter_batches(batch_size=min(256, 1 + file.room // max([1, *groups])))


def _arrow_batches(source: IO[bytes]) -> Iterator[Any]:
    from pyarrow.ipc import open_file, open_stream

    is_stream = source.read(6) != b"ARROW1"  # `datasets` saves streams, and Feather has this mark
    source.seek(0)
    reader = open_stream(source) if is_stream else open_file(source)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        batch.validate(full=True)  # Arrow trusts the offsets in a file, so a damaged one could crash it
        yield from (batch.slice(start, 256) for start in range(0, len(batch), 256))


def _decode_json(value: Any, kind: Any) -> Any:
    """A value of that Arrow type, with its JSON decoded. `datasets` saves turns of several shapes in that way."""
    if isinstance(value, dict):
        return {
            field.name: _decode_json(value[field.name], field.type) for field in getattr(kind, "storage_type", kind)
        }
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode_json(item, kind.value_type) for item in value]
    return _JSON.decode(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value
