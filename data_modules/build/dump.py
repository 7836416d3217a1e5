"""The lines that `dump=` writes, and the check that it overwrites no input."""

import json
import os
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from data_modules import sources
from data_modules.build import tokenizer
from data_modules.segment.document import Document
from data_modules.settings import CorpusSettings
from hrope.core.errors import HropeError
from hrope.core.walk import expand


def check_dump(dump: Path, settings: CorpusSettings) -> None:
    """Refuse a dump that would replace an input, or be taken for one the next time."""
    inputs = [*sources.input_files(settings).values(), tokenizer.local_file(settings.tokenizer)]
    if os.path.exists(dump) and any(file and file.samefile(dump) for file in inputs):  # noqa: PTH110
        raise HropeError(f"dump={dump} is one of the corpus's own files, and would be overwritten. Name another.")
    if settings.path is not None:
        target, pattern = dump.resolve(), str(Path(settings.path).expanduser().resolve())
        matched = fnmatch(str(target), pattern.replace("**/", "")) if "**" in pattern else target.match(pattern)
        if matched or any(folder.resolve() in target.parents for folder in expand(settings.path)):
            raise HropeError(
                f"dump={dump} lies within corpus.path={settings.path}, so it would be read as a part of the corpus. "
                "Name a file outside."
            )


def dump_line(document: Document) -> str:
    row: dict[str, Any] = {
        "split": document.split,
        "paragraphs": [paragraph.sentences for paragraph in document.paragraphs],
        "id": document.id,
        "source": document.source,
        "layout": document.layout,
    }
    if document.axes:
        row["labels"] = {
            axis: [_shortest(p.sentence_labels(axis)) for p in document.paragraphs] for axis in document.axes
        }
    line = json.dumps(row, ensure_ascii=False)
    # Editors and str.splitlines() break lines at these, and JSON does not escape them.
    return line.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029") + "\n"


def _shortest(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values
