"""A data set of the Hugging Face Hub, streamed through `datasets` up to the token budget."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from data_modules.base import HropeError
from data_modules.document import Notes, RawDocument
from data_modules.hub_errors import explain_hub_error, is_busy
from data_modules.settings import CorpusSettings
from data_modules.sources import records, text
from data_modules.sources.local import SPLIT_NAMES

# The tokenizer may not exist yet, so the stream is cut by size, generously, and later by tokens.
_CHARS_PER_TOKEN = 7
_FEWEST_ROWS = 300
_MOST_HELD_OUT_ROWS = 1000


def read(settings: CorpusSettings, notes: Notes) -> Iterator[RawDocument]:
    if settings.path is not None:
        yield from text.read(settings, notes)
        return
    for split, rows in open_splits(settings, notes).items():
        limited = _within_budget(rows, split, settings.max_tokens, notes)
        yield from text.documents(limited, f"{settings.id} ({split})", split, settings, notes)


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


def open_splits(settings: CorpusSettings, notes: Notes) -> dict[str, Iterator[tuple[str, str]]]:
    """Per split, a lazy stream of (id, text)."""
    assert settings.id is not None
    logging.getLogger("hrope").info("Fetching %s (corpus.path= reads local files instead)", settings.id)
    streams = _load(settings)
    named = {name: SPLIT_NAMES[name] for name in streams if name in SPLIT_NAMES}
    if not named and len(streams) == 1:
        named = dict.fromkeys(streams, "train")
    if not named:
        raise HropeError(
            f"{settings.id} has the splits {', '.join(streams)}, and none is train, validation or test. "
            "Download the one you want and name it with corpus.path=<path>."
        )
    for name in streams.keys() - named.keys():
        notes.count(f"skipped splits ({name})")
    return {
        split: records.select_column(_rows(streams[name], name, settings), settings.id, settings, notes)
        for name, split in named.items()
    }


def _load(settings: CorpusSettings, pauses: tuple[int, ...] = (2, 20)) -> Any:
    """`datasets` repeats every request to a busy Hub but one, its look-up of the repository. `pauses` cover that."""
    import datasets

    try:
        return datasets.load_dataset(settings.id, settings.config, revision=settings.revision, streaming=True)
    except Exception as error:  # datasets, the Hub client and the network each raise their own
        if not (pauses and is_busy(error)):
            raise _unavailable(settings, error) from error
    time.sleep(pauses[0])
    return _load(settings, pauses[1:])


def _rows(stream: Any, split: str, settings: CorpusSettings) -> Iterator[records.Row]:
    try:
        for number, row in enumerate(stream, start=1):
            yield f"{split} row {number}", row
    except Exception as error:
        raise _unavailable(settings, error) from error


def _unavailable(settings: CorpusSettings, error: Exception) -> HropeError:
    return explain_hub_error(
        error,
        f"the data set {settings.id}",
        "corpus.id, corpus.config and corpus.revision",
        "read local files with corpus.path=<file, folder or glob>",
    )
