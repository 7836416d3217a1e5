"""The rows of JSON, CSV, TSV, parquet and Arrow files."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import IO, Any

from data_modules.segment.document import Notes, RawDocument
from data_modules.sources.columns import CHAT_COLUMNS, Rows, cell, is_chat, is_list_of, is_wanted, plain, select_column
from data_modules.sources.reading import File, Reading, read_lines
from hrope.core.errors import HropeError


def read_column(file: File, reading: Reading) -> Iterator[RawDocument]:
    """The text in each row of a table."""
    if file.format in (".parquet", ".arrow"):
        rows = _arrow_rows(file)
    elif file.format in (".csv", ".tsv"):
        rows = _csv_rows(file, reading)
    else:
        rows = json_rows(file, reading)
    return select_column(rows, reading)


# JSON

_JSON = json.JSONDecoder(parse_constant=lambda _: None)  # pandas writes a missing text as NaN
_TURN_KEYS = {"role", "content", "from", "value", "name", "tool_calls", "tool_call_id"}  # a table of turns has more


def json_rows(file: File, reading: Reading) -> Rows:
    """The rows of JSON Lines, or of a file that is one JSON value. Either may have the other's extension."""
    is_json_file = file.format == ".json"
    longest = file.room + 1 if is_json_file else None
    lines, ahead = tee(line.lstrip("\ufeff").rstrip() for line in read_lines(file, reading, longest))
    first = next(filter(None, ahead), "")
    has_more = any(ahead)
    del ahead  # or `tee` would keep all lines for it
    may_be_one_value = first and (is_json_file or first.lstrip().startswith("[") or first == "{")
    if may_be_one_value and not (has_more and _is_json(first)):
        value = _parse("\n".join(lines).rstrip(), file, 1)
        for number, row in enumerate(_rows_of_value(value, reading.column), start=1):
            yield f"{file.name}, row {number}", row
    else:
        for number, line in enumerate(lines, start=1):
            if line:
                yield f"{file.name}, line {number}", _parse(line, file, number)


def _is_json(line: str) -> bool:
    try:
        _JSON.decode(line)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, file: File, line: int) -> Any:
    """The value of JSON text that begins on that line of the file."""
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        cause = f"{error.msg}, column {error.colno}"
    except (ValueError, RecursionError, MemoryError):
        cause = "too large or too deeply nested"
    raise HropeError(f"{file.name}, line {line}: broken JSON ({cause}). Mend or remove that line.")


def _rows_of_value(value: Any, column: str | None) -> list:
    """The rows of a list, of `{"data": [rows]}`, or of a table as pandas writes it. Any other value is one row."""
    if isinstance(value, list):
        is_one_chat = is_list_of(value, dict) and _TURN_KEYS.issuperset(chain(*value)) and is_chat(value)
        return [value] if is_one_chat and not column else value
    if not isinstance(value, dict) or "paragraphs" in value:
        return [value]

    # An object with a text or a chat of its own is a row.
    wanted = [item for key, item in value.items() if is_wanted(key, column)]
    chats = wanted if column else [item for key, item in value.items() if plain(key) in CHAT_COLUMNS]
    if any(isinstance(item, str) for item in [*wanted, column and cell(value, column)]) or any(map(is_chat, chats)):
        return [value]

    match value:
        case {"columns": list(names), "data": rows} if is_list_of(rows, list):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    items = list(value.values())
    tables = [item for item in items if isinstance(item, list) and any(isinstance(row, dict) for row in item)]
    if len(tables) == 1:
        return tables[0]
    if items and isinstance(items[0], dict) and not wanted and not all(map(str.isdigit, items[0])):
        return items  # rows by their ids
    columns = [list(item.values()) if isinstance(item, dict) else item for item in items]
    if is_list_of(columns, list) and len(set(map(len, columns))) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


# CSV and TSV

_DELIMITERS = ",;\t|"
_SENTENCE = re.compile(r"\S+(\s+\S+){4}|.{4,}[.!?。！？।]$")
_QUOTED_CELL = re.compile(r'"([^"]|"")*+"')


def _csv_rows(file: File, reading: Reading) -> Rows:
    """Each row as a dict by the header's names. Without a header, the columns are named 1, 2 and so on."""
    notes = reading.notes
    csv.field_size_limit(min(reading.size_limit + 1, 2**31 - 1))
    lines = read_lines(file, reading)
    top = list(islice(lines, 20 + (reading.header or 0)))
    line = 1  # where the next row begins
    delimiter = ","
    try:
        above, delimiter = _find_header(top, file, reading)
        notes.count("skipped lines above a table's header", above - sum(map(str.isspace, top[:above])))
        is_unsure = reading.quoting == "auto" and delimiter == "\t"
        is_unquoted = reading.quoting == "none" or (is_unsure and _quotes_are_text(file, above, reading))
        reader = csv.reader(
            chain(top[above:], lines), delimiter=delimiter, strict=True, quotechar=None if is_unquoted else '"'
        )
        header = [] if reading.header == 0 else next(reader, [])
        plain_names = list(filter(None, map(plain, header)))
        if len(set(plain_names)) < len(plain_names):
            raise HropeError(f"{file.name}, line {above + 1}: two columns have the same name. Rename one.")
        line = above + reader.line_num + 1
        for cells in reader:
            last_line = above + reader.line_num
            names = header or [str(number + 1) for number in range(len(cells))]
            text = "".join(cells)
            if "".join(cells[len(names) :]).strip():
                raise csv.Error(f"{len(cells)} cells under a header of {len(names)}")
            if is_unsure and last_line > line and "\t" in text:
                notes.warn(f"{file.name}: quotes join rows. If they are text, give corpus.quoting=none.")
            if cells and cells == header:  # files that were joined repeat the header
                notes.count("skipped repeats of a table's header")
            else:
                yield f"{file.name}, line {line}", dict(zip(names, cells, strict=False)) if text.strip() else None
            line = last_line + 1
    except csv.Error as error:
        if "field limit" in str(error):
            reading.check_size(csv.field_size_limit(), f"{file.name}, line {line}")
        raise HropeError(
            f"{file.name}, line {line}: broken table ({error}). Put quotes around text that holds {delimiter!r} or a "
            "line break, and double those inside it; or see corpus.quoting=none and corpus.header=<its line>."
        ) from None


class _TopLine:
    """One of the first lines of a table, cut by the delimiter that gives it the most cells."""

    def __init__(self, index: int, text: str, file: File) -> None:
        self.index = index
        self.text = text
        usual = "\t" if file.format == ".tsv" else ","  # it wins a tie
        cuts = {delimiter: next(csv.reader([text[:10_000]], delimiter=delimiter)) for delimiter in usual + _DELIMITERS}
        self.delimiter = max(cuts, key=lambda delimiter: len(cuts[delimiter]))
        self.cells = list(filter(None, map(str.strip, cuts[self.delimiter])))
        self.has_number = any(map(str.isdigit, self.cells))
        is_numbered_text = self.has_number and " " in "".join(self.cells)
        self.is_data = is_numbered_text or any(map(_SENTENCE.match, self.cells))
        # Unlike a title, a row has no space after its delimiters.
        self.is_tight = len(self.cells) > 1 and re.search(rf"[{self.delimiter}]\S", text)


def _find_header(top: list[str], file: File, reading: Reading) -> tuple[int, str]:
    """How many lines stand above the header, and the header's delimiter."""
    lines = [
        _TopLine(index, text, file)
        for index, text in enumerate(top)
        if index + 1 >= (reading.header or 0) and text.strip(_DELIMITERS + " \r\n")
    ]
    if not lines:
        return len(top), ","
    first = lines[0]
    if reading.header is not None:
        return first.index, first.delimiter

    # The header is the first line, or a line without data below a title. A title has an empty line below it, or fewer
    # cells than the header, or spaces after its commas.
    wide = []
    for above, line, below in zip([first, *lines], lines, [*lines[1:], lines[-1]], strict=False):
        is_below_title = (
            above.index < line.index - 1
            or len(above.cells) < max(len(line.cells), 2)
            or (line.is_tight and not above.is_tight)
        )
        if line is first or (is_below_title and not line.is_data and not line.has_number):
            if any(is_wanted(name, reading.column) for name in line.cells):
                return line.index, line.delimiter
            if line.is_tight and not line.is_data and line.delimiter in below.text:
                wide.append(line)
    header = wide[0] if wide else first
    may_be_title = len(header.cells) == 1 and len(lines) > 1 and lines[1].text.strip().isidentifier()
    if header.is_data or may_be_title:
        raise HropeError(
            f"{file.name}, line {header.index + 1}: this looks like text, not a header. Give the header's line with "
            "corpus.header=<number>. If there is none, give corpus.header=0: the columns are then 1, 2 and so on."
        )
    return header.index, header.delimiter


def _quotes_are_text(file: File, above: int, reading: Reading) -> bool:
    """Many TSV files are not quoted: each line is a whole row, and some cell opens a quote as no writer would."""
    widths = set()
    has_stray_quote = False
    for line in islice(read_lines(file, reading.model_copy(update={"notes": Notes()})), above, None):
        if line.strip():
            cells = line.rstrip("\r\n").split("\t")
            widths.add(len(cells))
            for text in cells:
                is_open = text.startswith('"') and not _QUOTED_CELL.fullmatch(text)
                if is_open and (len(cells) > 1 or re.match('"[^"]+"[^"]', text)):
                    has_stray_quote = True
    return has_stray_quote and len(widths) == 1


# Parquet and Arrow


def _arrow_rows(file: File) -> Rows:
    """The rows of a parquet or Arrow file."""
    from pyarrow import ArrowException

    size = 0
    number = 0
    with file.open() as stream:
        try:
            for batch in _batches(stream, file):
                size += batch.nbytes
                file.check_expansion(size)
                has_json = "arrow.json" in str(batch.schema.types)
                for row in batch.to_pylist():
                    number += 1
                    yield f"{file.name}, row {number}", _decode_json(row, batch.schema) if has_json else row
        except (ArrowException, OSError, ValueError, OverflowError, RecursionError, MemoryError) as error:
            raise HropeError(
                f"{file.name} is not a readable {file.format[1:]} file ({error}). Leave it out."
            ) from error


def _batches(stream: IO[bytes], file: File) -> Iterator:
    """The rows of a parquet or Arrow file, as Arrow's batches of at most 256."""
    from pyarrow import ipc, parquet

    if type(stream) is not io.BufferedReader:  # both formats need to seek, so a compressed file goes into memory
        stream = io.BytesIO(file.head(file.room))
    if file.format == ".parquet":
        table = parquet.ParquetFile(stream)
        group_sizes = [table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups)]
        file.check_expansion(sum(group_sizes) + 10 * table.metadata.num_rows)
        # Parquet stores a repeated text once, so each row may be as large as its whole group.
        yield from table.iter_batches(min(256, 1 + file.room // max([1, *group_sizes])))
        return
    is_feather = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_feather:
        reader = ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:  # as `datasets` saves them
        batches = ipc.open_stream(stream)
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts the offsets in a file, so a damaged one could crash it
        for start in range(0, len(batch), 256):
            yield batch.slice(start, 256)


def _decode_json(value: Any, kind: Any) -> Any:
    """A value of an Arrow type, with any JSON in it decoded. `datasets` saves turns of several shapes as JSON."""
    if isinstance(value, dict):
        fields = getattr(kind, "storage_type", kind)
        return {field.name: _decode_json(value[field.name], field.type) for field in fields}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode_json(item, kind.value_type) for item in value]
    return _JSON.decode(value) if value and str(kind) == "extension<arrow.json>" else value
