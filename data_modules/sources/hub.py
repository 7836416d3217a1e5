"""A data set of the Hugging Face Hub, streamed through `datasets` up to the token budget."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from data_modules.segment.document import Notes, RawDocument
from data_modules.settings import CorpusSettings
from data_modules.sources import records, text
from data_modules.sources.decoding import Reading
from data_modules.sources.hub_errors import explain_hub_error, is_busy
from data_modules.sources.local import SPLIT_NAMES
from hrope.core.errors import HropeError

# The tokenizer may not exist yet, so the stream is cut by size, generously, and later by tokens.
_CHARS_PER_TOKEN = 7
_FEWEST_ROWS = 300
_MOST_HELD_OUT_ROWS = 1000


def read(settings: CorpusSettings, reading: Reading) -> Iterator[RawDocument]:
    if settings.path is not None:
        yield from text.read(settings, reading)
        return
    for split, rows in open_splits(settings, reading).items():
        limited = _within_budget(rows, split, settings.max_tokens, reading.notes)
        yield from text.documents(limited, f"{settings.id} ({split})", split, settings.layout, reading.notes)


def _within_budget(
    rows: Iterator[tuple[str, str]], split: str, max_tokens: int | None, notes: Notes
) -> Iterator[tuple[str, str]]:
    size = 0
    for count, row in enumerate(rows):
        if split == "train":
            full = max_tokens is not None and size > _CHARS_PER_TOKEN * max_tokens and count >= _FEWEST_ROWS
        else:
            full = count >= _MOST_HELD_OUT_ROWS
        if full:
            notes.count(f"rows read before the {split} stream was left", count)
            return
        size += len(row[1])
        yield row


def open_splits(settings: CorpusSettings, reading: Reading) -> dict[str, Iterator[tuple[str, str]]]:
    """Per split, a lazy stream of (id, text)."""
    assert settings.id is not None
    logging.getLogger("hrope").info("Fetching %s (corpus.path= reads local files instead)", settings.id)
    streams = _load(settings.id, settings.config, settings.revision)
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
        split: records.select_column(_rows(streams[name], name, settings.id), settings.id, reading)
        for name, split in named.items()
    }


def _load(name: str, config: str | None, revision: str | None, pauses: tuple[int, ...] = (2, 20)) -> Any:
    """`datasets` repeats every request to a busy Hub but one, its look-up of the repository. `pauses` cover that."""
    import datasets

    try:
        return datasets.load_dataset(name, config, revision=revision, streaming=True)
    except Exception as error:  # datasets, the Hub client and the network each raise their own
        if not (pauses and is_busy(error)):
            raise _unavailable(name, error) from error
    time.sleep(pauses[0])
    return _load(name, config, revision, pauses[1:])


def _rows(stream: Any, split: str, name: str) -> Iterator[records.FileRow]:
    try:
        for number, row in enumerate(stream, start=1):
            yield f"{split} row {number}", row
    except Exception as error:
        raise _unavailable(name, error) from error


def _unavailable(name: str, error: Exception) -> HropeError:
    instead = "read local files with corpus.path=<file, folder or glob>"
    return explain_hub_error(error, f"the data set {name}", "corpus.id, corpus.config and corpus.revision", instead)
