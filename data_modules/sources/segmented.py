"""Documents that are already segmented: a JSON line for each, as `dump=` writes them."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, get_args

from data_modules.segment.document import Document, Notes, Paragraph
from data_modules.segment.sentences import with_whitespace
from data_modules.settings import BUILT_IN_AXES, SPLIT_NAMES, CorpusSettings, Layout
from data_modules.sources.columns import FileRow
from data_modules.sources.local import readable_files
from data_modules.sources.reading import Reading
from data_modules.sources.records import json_rows
from hrope.core.errors import HropeError


def read(settings: CorpusSettings, reading: Reading) -> Iterator[Document]:
    for file in readable_files(settings, (".jsonl", ".ndjson", ".json"), reading):
        yield from documents(json_rows(file, reading), file.name, reading.notes)


def documents(rows: Iterator[FileRow], origin: str, notes: Notes) -> Iterator[Document]:
    for place, row in rows:
        try:
            yield _parse({} if row is None else row, f"{origin}, {place}", notes)
        except (ValueError, RecursionError) as error:
            raise HropeError(f"{origin}, {place}: {error}.") from None


def _parse(row: Any, place: str, notes: Notes) -> Document:
    if not isinstance(row, dict):
        raise ValueError('expected an object such as {"paragraphs": [["A sentence.", "Another."]]}')
    row = {key.strip().lower(): value for key, value in row.items()}
    given = row.get("paragraphs") if row else []
    if not isinstance(given, list) or not all(
        isinstance(paragraph, list) and all(isinstance(s, str) for s in paragraph) for paragraph in given
    ):
        raise ValueError('"paragraphs" must be a list of paragraphs, each a list of sentences')
    split = str(row.get("split") or "").strip().lower()
    if split and split not in SPLIT_NAMES:
        raise ValueError(f"the split is '{split}', but must be train, validation, test or left out")
    layout: Any = row.get("layout") or "blank_lines"
    if layout not in get_args(Layout):
        raise ValueError(f"the layout is '{layout}', but must be one of {', '.join(get_args(Layout))}")
    if not isinstance(row.get("labels") or {}, dict):
        raise ValueError('"labels" must map the name of each axis to its labels')
    labels = {axis: _labels(axis, values, given) for axis, values in (row.get("labels") or {}).items()}

    paragraphs = []
    for index, sentences in enumerate(given):
        kept = [i for i, sentence in enumerate(sentences) if sentence.strip()]
        notes.count("skipped empty sentences", len(sentences) - len(kept))
        if kept:
            own = {axis: [values[index][i] for i in kept] for axis, values in labels.items()}
            paragraphs.append(Paragraph(with_whitespace([sentences[i] for i in kept]), labels=own))
    name = str(row.get("id") or place)
    return Document(paragraphs, layout, name, str(row.get("source") or name), SPLIT_NAMES.get(split))


def _labels(axis: str, values: Any, paragraphs: list[list[str]]) -> list[list[int]]:
    """A label per sentence. Integers are coordinates; names count up whenever they change."""
    if axis in BUILT_IN_AXES or not (axis.isascii() and axis.isidentifier()):
        raise ValueError(f"'{axis}' cannot name labels; use a plain word other than paragraph, sentence, token")
    if not isinstance(values, list) or len(values) != len(paragraphs):
        raise ValueError(f"the labels '{axis}' need one entry for each of the {len(paragraphs)} paragraphs")
    nested = [v if isinstance(v, list) else [v] * len(p) for v, p in zip(values, paragraphs, strict=True)]
    if [len(v) for v in nested] != [len(p) for p in paragraphs]:
        raise ValueError(f"a list in the labels '{axis}' needs one entry for each sentence of its paragraph")
    flat = [value for paragraph in nested for value in paragraph]
    if all(isinstance(value, str) for value in flat):
        flat = list(accumulate((a != b for a, b in pairwise(flat)), initial=0))
    elif not all(type(value) is int and abs(value) < 2**31 for value in flat):
        raise ValueError(f"the labels '{axis}' must be all integers or all strings")
    remaining = iter(flat)
    return [[next(remaining) for _ in paragraph] for paragraph in paragraphs]
