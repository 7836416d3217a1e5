"""Cut a few long files into documents, and hold documents out by a hash of their text."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from data_modules.build.spool import Entry, Spool
from data_modules.segment.document import Document, Notes, Paragraph
from data_modules.settings import SPLITS

HELD_OUT = 60
_MOST_HELD_OUT = 1000
_ENOUGH_DOCUMENTS = 4 * HELD_OUT
_ENOUGH_SOURCES = 10
_PIECE_CHARS = (2_000, 20_000)


def cut_long_documents(entries: list[Entry], spool: Spool, notes: Notes) -> list[Entry]:
    """Where there are too few documents to hold out, cut the long ones at paragraph boundaries."""
    if len(entries) >= _ENOUGH_DOCUMENTS:
        return entries
    shortest, longest = _PIECE_CHARS
    target = min(max(sum(entry.size for entry in entries) // (2 * _ENOUGH_DOCUMENTS), shortest), longest)
    result = []
    for entry in entries:
        pieces = list(_pieces(spool.get(entry), target)) if entry.size >= 3 * target else []
        if len(pieces) < 2:
            result.append(entry)
            continue
        notes.count("long documents cut at paragraph boundaries")
        notes.count("documents made by that cutting", len(pieces))
        result += [spool.add(piece, entry.digest) for piece in pieces]
    return result


def _pieces(document: Document, target: int) -> Iterator[Document]:
    groups: list[list[Paragraph]] = [[]]
    size, remaining = 0, document.size
    for paragraph in document.paragraphs:
        if size >= target and remaining >= target / 2 and groups[-1][-1].kind != "heading":
            groups.append([])
            size = 0
        groups[-1].append(paragraph)
        length = len(paragraph.text)
        size, remaining = size + length, remaining - length
    for number, group in enumerate(groups, start=1):
        yield replace(document, paragraphs=group, id=f"{document.id}, piece {number}")


def assign_splits(entries: list[Entry], notes: Notes) -> dict[str, list[Entry]]:
    """Keep the splits that the corpus has, and carve those it lacks out of its training documents."""
    _share_sources(entries)
    given = {entry.split for entry in entries}
    pool = [entry for entry in entries if entry.split in (None, "train")]
    missing = [split for split in ("test", "validation") if split not in given]
    if missing and pool:
        pool.sort(key=lambda entry: (entry.digest, entry.source))
        _hold_out(pool, missing, notes)
        entries = pool + [entry for entry in entries if entry.split in given - {None, "train"}]
    splits = {name: [entry for entry in entries if (entry.split or "train") == name] for name in SPLITS}
    for entry in splits["train"]:
        entry.split = "train"
    return splits


def _share_sources(entries: list[Entry]) -> None:
    """Give exact duplicates one source, since they are no independent evidence."""
    names: dict[bytes, str] = {}
    for entry in entries:
        names[entry.source_digest] = min(entry.source, names.get(entry.source_digest, entry.source))
    for entry in entries:
        entry.source = names[entry.source_digest]


def _hold_out(pool: list[Entry], splits: list[str], notes: Notes) -> None:
    sources = {entry.source for entry in pool}
    pieces = len({entry.digest for entry in pool}) > len(sources)
    by_source = pieces and len(sources) >= _ENOUGH_SOURCES
    if pieces and not by_source:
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
        for _ in range(most_units):
            for entry in next(remaining):
                split_of.setdefault(entry.digest, split)
            if len(split_of) - before >= wanted:
                break
    for entry in pool:
        entry.split = split_of.get(entry.digest, "train")
