"""Keep a corpus's documents on disk, cut a few long files into documents, and hold documents out by a hash."""

import hashlib
import os
import pickle
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from data_modules.segment import cut_text
from data_modules.segment.document import Document, Notes, Paragraph
from data_modules.segment.paragraphs import SEPARATOR
from data_modules.settings import SPLITS

HELD_OUT = 60  # the documents that each held-out split should have at least
_MOST_HELD_OUT = 1000
_ENOUGH_DOCUMENTS = 4 * HELD_OUT
_ENOUGH_SOURCES = 10
_SHORTEST_PIECE = 2_000  # characters
_LONGEST_PIECE = 20_000
_LONGEST_PARAGRAPH = 1_000_000


@dataclass(slots=True)
class Entry:
    """What splitting needs to know of a document in the spool."""

    offset: int
    size: int
    digest: bytes
    source_digest: bytes  # of the text that the document was cut from
    source: str
    split: str


@dataclass
class Spool:
    """A temporary file of documents, so that memory does not grow with the corpus. An `Entry` finds each again."""

    file: IO[bytes]

    def add(self, document: Document, source_digest: bytes | None = None) -> Entry:
        offset = self.file.seek(0, os.SEEK_END)
        pickle.dump(document, self.file)
        text = document.text
        digest = hashlib.sha256(text.encode()).digest()[:16]
        return Entry(offset, len(text), digest, source_digest or digest, document.source, document.split or "train")

    def get(self, entry: Entry) -> Document:
        self.file.seek(entry.offset)
        document: Document = pickle.load(self.file)
        return replace(document, split=entry.split, source=entry.source)


def cut_long_documents(entries: list[Entry], spool: Spool, notes: Notes) -> list[Entry]:
    """Where there are too few documents to hold out, cut the long ones at paragraph boundaries.

    A paragraph is cut too if it is a tenth of the corpus, as the one line of text8 is.
    """
    if len(entries) >= _ENOUGH_DOCUMENTS:
        return entries
    total = sum(entry.size for entry in entries)
    target = min(max(total // (2 * _ENOUGH_DOCUMENTS), _SHORTEST_PIECE), _LONGEST_PIECE)
    longest = min(total // _ENOUGH_SOURCES, _LONGEST_PARAGRAPH)
    result = []
    for entry in entries:
        pieces = _pieces(spool.get(entry), target, longest) if entry.size >= 3 * target else []
        if len(pieces) < 2:
            result.append(entry)
            continue
        notes.count("long documents cut at paragraph boundaries")
        notes.count("pieces made by cutting long documents", len(pieces))
        result += [spool.add(piece, entry.digest) for piece in pieces]
    return result


def _pieces(document: Document, target: int, longest: int) -> list[Document]:
    """Cut a document into pieces of about `target` characters. No piece ends in a heading.

    A paragraph of prose is cut only if it has more than `longest` characters. Each of its parts fills a piece.
    """
    paragraphs = []
    for whole in document.paragraphs:
        if whole.kind == "unsplit" and len(whole.sentences[0]) > max(longest, 3 * target):
            paragraphs += [
                replace(whole, sentences=[part.rstrip() + SEPARATOR]) for part in cut_text(whole.text, 2 * target)
            ]
        else:
            paragraphs.append(whole)
    groups: list[list[Paragraph]] = [[]]
    size = 0
    remaining = len(document.text)
    for paragraph in paragraphs:
        if size >= target and remaining >= target / 2 and groups[-1][-1].kind != "heading":
            groups.append([])
            size = 0
        groups[-1].append(paragraph)
        size += len(paragraph.text)
        remaining -= len(paragraph.text)
    return [
        replace(document, paragraphs=group, id=f"{document.id}, piece {number}")
        for number, group in enumerate(groups, start=1)
    ]


def assign_splits(entries: list[Entry], notes: Notes) -> dict[str, list[Entry]]:
    """Keep the splits that the corpus has, and carve those it lacks out of its training documents."""
    # Exact duplicates get one source, since they are no independent evidence.
    sources: dict[bytes, str] = {}
    for entry in sorted(entries, key=lambda entry: entry.source):
        entry.source = sources.setdefault(entry.source_digest, entry.source)
    splits = {name: [entry for entry in entries if entry.split == name] for name in SPLITS}
    missing = [name for name in ("test", "validation") if not splits[name]]
    if missing and splits["train"]:
        pool = sorted(splits["train"], key=lambda entry: (entry.digest, entry.source))
        _hold_out(pool, missing, notes)
        for name in ("train", *missing):
            splits[name] = [entry for entry in pool if entry.split == name]
    return splits


def _hold_out(pool: list[Entry], splits: list[str], notes: Notes) -> None:
    """Move the documents with the smallest hashes from `pool` to the `splits`. Exact duplicates stay together.

    So do the pieces of one source, if there are enough sources.
    """
    sources = {entry.source for entry in pool}
    has_pieces = len({entry.digest for entry in pool}) > len(sources)
    by_source = has_pieces and len(sources) >= _ENOUGH_SOURCES
    if has_pieces and not by_source:
        notes.warn(
            f"With only {len(sources)} source(s), pieces of one source fall into different splits. "
            "Held-out losses and intervals will be optimistic."
        )
    notes.count(f"documents split by a hash of their {'source' if by_source else 'text'}", len(pool))

    units: dict[str | bytes, list[Entry]] = defaultdict(list)  # in hash order, as `pool` is
    for entry in pool:
        units[entry.source if by_source else entry.digest].append(entry)
    # The smallest hash among many pieces would favour long sources.
    ordered = sorted(units.values(), key=lambda unit: unit[0].source_digest if by_source else unit[0].digest)
    wanted = max(HELD_OUT, min(len(pool) // 20, _MOST_HELD_OUT))
    most_units = max(len(ordered) // 4, 1 if len(ordered) > len(splits) else 0)
    split_of: dict[bytes, str] = {}
    remaining = iter(ordered)
    for split in splits:
        before = len(split_of)
        for unit in islice(remaining, most_units):
            for entry in unit:
                split_of.setdefault(entry.digest, split)
            if len(split_of) - before >= wanted:
                break
    for entry in pool:
        entry.split = split_of.get(entry.digest, "train")
