"""The readers, by the name that `corpus.source` gives them."""

from collections.abc import Callable, Iterator
from itertools import groupby, starmap
from pathlib import Path

from data_modules import planted
from data_modules.segment.document import Document, Notes, RawDocument
from data_modules.settings import CorpusSettings
from data_modules.sources import hub, segmented, stdlib, text, wikitext
from data_modules.sources.columns import PlacedText
from data_modules.sources.reading import Reading
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.core.walk import find_files

Reader = Callable[[CorpusSettings, Reading], Iterator[RawDocument | Document]]

READERS: dict[str, Reader] = {
    "wikitext": wikitext.read,
    "hub": hub.read,
    "text": text.read,
    "stdlib": stdlib.read,
    "segmented": segmented.read,
    "planted": planted.documents,
}


def read(settings: CorpusSettings, notes: Notes) -> Iterator[RawDocument | Document]:
    if not isinstance(settings.source, Plugin):
        limit = int(settings.max_document_mb * 1e6)
        told = settings.model_dump(include={"encoding", "column", "header", "quoting", "layout"})
        reading = Reading(notes, limit, **told)
        yield from READERS[settings.source](settings, reading)
        return
    items = settings.source.load()(settings.path)
    rows = ((f"item {number}", item) for number, item in enumerate(items, start=1))
    for is_text, group in groupby(rows, key=lambda row: isinstance(row[1], str)):
        if is_text:
            yield from text.documents(starmap(PlacedText, group), settings.source.target, None, settings.layout, notes)
        else:
            yield from segmented.documents(group, settings.source.target, notes)


def input_files(settings: CorpusSettings) -> dict[str, Path]:
    """The local files whose content decides the store, by name. There are none for a Hub stream."""
    if settings.path is not None:
        return find_files(settings.path, "corpus.path")
    if settings.source == "stdlib":
        return stdlib.files()
    if settings.source in ("text", "segmented"):
        raise HropeError(f"corpus={settings.name} reads local files. Name them with corpus.path=<path>.")
    if settings.source in ("hub", "wikitext") and settings.id is None:
        raise HropeError("Name a data set with corpus.id=<owner/name>, or local files with corpus.path=<path>.")
    return find_files(settings.id, "corpus.id") if settings.id and Path(settings.id).is_dir() else {}
