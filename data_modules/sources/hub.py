"""A data set of the Hugging Face Hub, streamed through `datasets` up to the token budget."""

import logging
from collections.abc import Iterator
from typing import Any

from data_modules.segment.document import Notes, RawDocument
from data_modules.settings import SPLIT_NAMES, CorpusSettings
from data_modules.sources import text
from data_modules.sources.columns import FileRow, PlacedText, select_column
from data_modules.sources.reading import Reading
from hrope.core.errors import HropeError
from hrope.core.hub_errors import explained, patiently

# The tokenizer may not exist yet, so the stream is cut by size, generously, and later by tokens.
_CHARS_PER_TOKEN = 7
_FEWEST_ROWS = 300
_MOST_HELD_OUT_ROWS = 1000
_ADVICE = "corpus.id, corpus.config and corpus.revision", "read local files with corpus.path=<file, folder or glob>"


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    if settings.path is not None:
        yield from text.read(settings, reading)
        return
    for split, rows in open_splits(settings, reading).items():
        limited = _within_budget(rows, split, settings.max_tokens, reading.notes)
        yield from text.documents(limited, f"{settings.id} ({split})", split, settings.layout, reading.notes)


def _within_budget(
    rows: Iterator[PlacedText], split: str, max_tokens: int | None, notes: Notes
) -> Iterator[PlacedText]:
    size = 0
    for count, row in enumerate(rows):
        if split == "train":
            full = max_tokens is not None and size > _CHARS_PER_TOKEN * max_tokens and count >= _FEWEST_ROWS
        else:
            full = count >= _MOST_HELD_OUT_ROWS
        if full:
            notes.count(f"rows read before the {split} stream was left", count)
            return
        size += len(row.text)
        yield row


def open_splits(settings: CorpusSettings, reading: Reading) -> dict[str, Iterator[PlacedText]]:
    """Per split, a lazy stream of its texts."""
    from datasets import load_dataset

    assert settings.id is not None
    logging.getLogger("hrope").info("Fetching %s (corpus.path= reads local files instead)", settings.id)
    with explained(f"the data set {settings.id}", *_ADVICE):
        # `datasets` repeats every request to a busy Hub but one, its look-up of the repository.
        streams = patiently(load_dataset, settings.id, settings.config, revision=settings.revision, streaming=True)
    named = {name: SPLIT_NAMES[name] for name in streams if name in SPLIT_NAMES}
    if not named and len(streams) == 1:
        named = dict.fromkeys(streams, "train")
    if not named:
        raise HropeError(
            f"{settings.id} has the splits {', '.join(streams)}, and none is train, validation or test. "
            "Download the one you want and name it with corpus.path=<path>."
        )
    for name in streams.keys() - named.keys():
        reading.notes.count(f"skipped splits ({name})")
    return {
        split: select_column(_rows(streams[name], name, settings.id), settings.id, reading)
        for name, split in named.items()
    }


def _rows(stream: Any, split: str, name: str) -> Iterator[FileRow]:
    with explained(f"the data set {name}", *_ADVICE):
        yield from ((f"{split} row {number}", row) for number, row in enumerate(stream, start=1))
