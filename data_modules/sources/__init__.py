"""The readers, one for each value of `corpus.source`. Each turns its source into documents."""

import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, compress, groupby, islice, pairwise
from pathlib import Path
from typing import Any, get_args

from data_modules import planted
from data_modules.segment import clean_lines
from data_modules.segment.document import Document, Notes, Paragraph, RawDocument
from data_modules.segment.paragraphs import is_wikitext_title
from data_modules.segment.sentences import with_whitespace
from data_modules.settings import BUILT_IN_AXES, SPLIT_NAMES, CorpusSettings, Layout
from data_modules.sources import local, rows, text
from data_modules.sources.columns import Rows, is_list_of, select_column
from data_modules.sources.reading import File, Reading, read_lines
from hrope.core.errors import HropeError, explained, log, patiently
from hrope.core.files import find_files, walk
from hrope.core.plugins import Plugin


def read(settings: CorpusSettings, notes: Notes) -> Iterator[RawDocument | Document]:
    """The documents of a corpus, in order. With `corpus.path`, the Hub and the standard library give way to files."""
    reading = Reading(**dict(settings), notes=notes)
    if isinstance(settings.source, Plugin):
        yield from _read_plugin(settings.source, reading)
    elif settings.source == "planted":
        yield from planted.documents(settings)
    elif settings.source == "wikitext":
        yield from _read_wikitext(reading)
    elif settings.source == "segmented":
        for file in local.readable_files(local.JSON, reading):
            for place, row in rows.json_rows(file, reading):
                yield _parse_segmented(row, place, notes)
    elif settings.source == "text" or settings.path is not None:
        yield from text.read(reading)
    elif settings.source == "stdlib":
        for name, path in stdlib_files().items():
            lines = read_lines(File(name, path, reading.size_limit), reading)
            yield RawDocument("".join(lines), "python", name)
    else:
        for split, texts in _hub_splits(reading).items():
            wanted = _within_budget(texts, split, reading)
            yield from text.with_layouts(wanted, f"{settings.id} ({split})", split, reading)


def input_files(settings: CorpusSettings) -> dict[str, Path]:
    """The local files whose content decides the store, by name. There are none for a Hub stream."""
    if settings.path is not None:
        return find_files(settings.path, "corpus.path")
    if settings.source == "stdlib":
        return stdlib_files()
    if settings.source in ("text", "segmented"):
        raise HropeError(f"corpus={settings.name} reads local files. Name them with corpus.path=<path>.")
    if settings.source in ("hub", "wikitext") and settings.id is None:
        raise HropeError("Name a data set with corpus.id=<owner/name>, or local files with corpus.path=<path>.")
    return find_files(settings.id, "corpus.id") if settings.id and Path(settings.id).is_dir() else {}


def _read_plugin(source: Plugin, reading: Reading) -> Iterator[RawDocument | Document]:
    """A user's function yields texts, or documents that are already segmented."""
    items = enumerate(source.load()(reading.path), start=1)
    for is_text, group in groupby(items, key=lambda numbered: isinstance(numbered[1], str)):
        if is_text:
            texts = (RawDocument(item, None, f"item {number}") for number, item in group)
            yield from text.with_layouts(texts, source.target, None, reading)
        else:
            for number, item in group:
                yield _parse_segmented(item, f"{source.target}, item {number}", reading.notes)


# The standard library

# Installed packages, tests (which many builds omit) and generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def stdlib_files() -> dict[str, Path]:
    """The files of the running interpreter's own library, by name: real Python that needs no download."""
    root = Path(sysconfig.get_path("stdlib"))
    found = []
    for folder, subfolders, names in walk(root):
        subfolders[:] = [name for name in subfolders if name not in _LEFT_OUT and name.isidentifier()]
        found += [folder / name for name in names if name.endswith(".py") and not name.startswith("_sysconfigdata")]
    return {path.relative_to(root).as_posix(): path for path in sorted(found) if path.is_file()}


# The Hugging Face Hub

_CHARS_PER_TOKEN = 7  # generous, because the tokenizer may not exist yet; the builder cuts by tokens later
_FEWEST_ROWS = 300
_MOST_HELD_OUT_ROWS = 1000
_ADVICE = "corpus.id, corpus.config and corpus.revision", "read local files with corpus.path=<file, folder or glob>"


def _hub_splits(reading: Reading) -> dict[str, Iterator[RawDocument]]:
    """For each split of a data set on the Hub, a lazy stream of its texts."""
    from datasets import load_dataset

    log.info("Fetching %s (corpus.path= reads local files instead)", reading.id)
    with explained(f"the data set {reading.id}", *_ADVICE):
        # `datasets` repeats every request to a busy Hub but one, its look-up of the repository.
        streams = patiently(lambda: load_dataset(reading.id, reading.config, revision=reading.revision, streaming=True))

    def rows_of(name: str) -> Rows:
        with explained(f"the data set {reading.id}", *_ADVICE):
            for number, row in enumerate(streams[name], start=1):
                yield f"{reading.id}, {name} row {number}", row

    splits = {}
    for name in streams:
        if name in SPLIT_NAMES or len(streams) == 1:
            splits[SPLIT_NAMES.get(name, "train")] = select_column(rows_of(name), reading)
        else:
            reading.notes.count(f"skipped splits ({name})")
    if not splits:
        raise HropeError(
            f"{reading.id} has the splits {', '.join(streams)}, and none is train, validation or test. "
            "Download the one you want and name it with corpus.path=<path>."
        )
    return splits


def _within_budget(texts: Iterator[RawDocument], split: str, reading: Reading) -> Iterator[RawDocument]:
    """Leave the training stream once it can fill `corpus.max_tokens`, and a held-out stream after enough rows."""
    size = 0
    for count, raw in enumerate(texts):
        if split == "train":
            is_full = reading.max_tokens and size > _CHARS_PER_TOKEN * reading.max_tokens and count >= _FEWEST_ROWS
        else:
            is_full = count >= _MOST_HELD_OUT_ROWS
        if is_full:
            reading.notes.count(f"rows read before the {split} stream was left", count)
            return
        size += len(raw.text)
        raw.id = raw.id.removeprefix(f"{reading.id}, ")  # only messages name the data set
        yield raw


# WikiText


def _read_wikitext(reading: Reading) -> Iterator[RawDocument]:
    """The articles of WikiText, from the Hub's rows or from local files."""
    if reading.path is None:
        for name, texts in _hub_splits(reading).items():
            yield from _articles(_lines_of_rows(texts), f"{reading.id} ({name})", name)
        return
    files = defaultdict(list)
    for file in local.readable_files((".tokens", ".raw", ".txt", *local.TABLES), reading):
        files[local.split_of(file)].append(file)
    if len(files) > 1:
        reading.notes.count("skipped files that are named after no split", len(files.pop(None, ())))
    for split, shards in files.items():
        lines = []  # the Hub cuts large splits into shards in mid-article, so a split's files are read as one
        for file in shards:
            if file.format in local.TABLES:
                lines += _lines_of_rows(rows.read_column(file, reading))
            else:
                lines += clean_lines("".join(read_lines(file, reading)))
        yield from _articles(lines, shards[0].name, split)


def _lines_of_rows(texts: Iterator[RawDocument]) -> list[str]:
    return [line for raw in texts for line in clean_lines(raw.text.rstrip())]


def _articles(lines: list[str], origin: str, split: str | None) -> Iterator[RawDocument]:
    """A document from each title to the next, and one for any text above the first title."""
    starts = [index for index in range(len(lines)) if is_wikitext_title(lines, index)]
    if not starts:
        raise HropeError(
            f"{origin} has no WikiText title (a line ` = Title = ` between blank lines). "
            "For other prose use corpus=text."
        )
    if any(lines[: starts[0]]):
        starts.insert(0, 0)
    for start, end in pairwise([*starts, len(lines)]):
        yield RawDocument("\n".join(lines[start:end]), "wikitext", f"{origin}, line {start + 1}", split)


# Documents that are already segmented, as `dump=` writes them


def _parse_segmented(row: Any, place: str, notes: Notes) -> Document:
    """The document that a row describes. A null or empty row gives a document without paragraphs."""
    if row in (None, {}):
        row = {"paragraphs": []}
    if not isinstance(row, dict):
        raise HropeError(f'{place}: expected an object such as {{"paragraphs": [["A sentence.", "Another."]]}}.')
    row = {key.strip().lower(): value for key, value in row.items()}
    given = row.get("paragraphs")
    if not (is_list_of(given, list) and all(is_list_of(sentences, str) for sentences in given)):
        raise HropeError(f'{place}: "paragraphs" must be a list of paragraphs, each a list of sentences.')
    split = str(row.get("split") or "").strip().lower()
    if split and split not in SPLIT_NAMES:
        raise HropeError(f"{place}: the split is '{split}', but must be train, validation, test or left out.")
    layout: Any = row.get("layout") or "blank_lines"
    if layout not in get_args(Layout):
        raise HropeError(f"{place}: the layout is '{layout}', but must be one of {', '.join(get_args(Layout))}.")
    labels = row.get("labels") or {}
    if not isinstance(labels, dict):
        raise HropeError(f'{place}: "labels" must map the name of each axis to its labels.')
    labels = {axis: _sentence_labels(axis, values, given, place) for axis, values in labels.items()}

    paragraphs = []
    for sentences in given:
        stripped = list(map(str.strip, sentences))
        notes.count("skipped empty sentences", stripped.count(""))
        own_labels = {axis: list(compress(islice(values, len(sentences)), stripped)) for axis, values in labels.items()}
        if kept := list(compress(sentences, stripped)):
            paragraphs.append(Paragraph(with_whitespace(kept), labels=own_labels))
    name = str(row.get("id") or place)
    return Document(paragraphs, layout, name, str(row.get("source") or name), SPLIT_NAMES.get(split))


def _sentence_labels(axis: str, values: Any, paragraphs: list[list[str]], place: str) -> Iterator[int]:
    """A label for each sentence of a document. Integers are coordinates; names count up whenever they change."""
    if axis in BUILT_IN_AXES or not (axis.isascii() and axis.isidentifier()):
        raise HropeError(
            f"{place}: '{axis}' cannot name labels; use a plain word other than paragraph, sentence, token."
        )
    if not isinstance(values, list) or len(values) != len(paragraphs):
        raise HropeError(f"{place}: the labels '{axis}' need one entry for each of the {len(paragraphs)} paragraphs.")
    labels = []
    for value, sentences in zip(values, paragraphs, strict=True):
        if not isinstance(value, list):
            value = [value] * len(sentences)
        if len(value) != len(sentences):
            raise HropeError(
                f"{place}: a list in the labels '{axis}' needs one entry for each sentence of its paragraph."
            )
        labels += value
    if is_list_of(labels, str):
        return accumulate((last != label for last, label in pairwise(labels)), initial=0)
    if not all(type(label) is int and abs(label) < 2**31 for label in labels):
        raise HropeError(f"{place}: the labels '{axis}' must be all integers or all strings.")
    return iter(labels)
