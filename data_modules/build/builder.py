"""Build a store: read, find paragraphs, split, fit Punkt and the tokenizer, encode, leave out repeats, write."""

import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from joblib import cpu_count
from rich.console import Console
from rich.progress import Progress
from tokenizers import Tokenizer

from data_modules import sources
from data_modules.build.splits import Entry, Spool, assign_splits, cut_long_documents
from data_modules.build.tokenizer import end_of_text, load_named, train_bpe
from data_modules.segment import find_paragraphs, sentences
from data_modules.segment.document import Document, Notes, RawDocument, arrange_headings, arrange_separators
from data_modules.settings import CODE_LAYOUTS, SPLITS, CorpusSettings, Layout
from data_modules.store import DOCUMENTS_FILE, INFO_FILE, SplitCounts, StoreInfo, array_types
from data_modules.store.checksums import ContentHash, fingerprint_of, with_checksum
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.shingles import SKETCH_FILE, HashedText, HeldOutIndex, SketchWriter
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError
from hrope.core.files import file_digest, write_json
from hrope.core.processes import Pool

_BATCH_CHARS = 500_000  # of the documents that a worker gets at once
_FEW_BATCHES = 6  # a smaller corpus is done before a worker would have started
_BPE_TRAINING_BYTES = 10_000_000
_LONG_SENTENCE = 300  # characters; few real sentences have more
_LAYOUT_WORDS = {
    "blank_lines": "prose with blank lines between paragraphs",
    "lines": "prose with one paragraph a line",
    "indented": "prose whose paragraphs begin with an indent",
    "markdown": "Markdown",
    "python": "Python",
    "wikitext": "WikiText",
    "code": "source code",
    "chat": "chats with a paragraph for each turn",
    "sentence_lines": "sentences that were already split",
}


def build_store(settings: CorpusSettings, folder: Path, dump: BinaryIO | None) -> None:
    """Fill the empty `folder`. With `dump`, also write each stored document's segments to that file."""
    # First, so that a mistyped name does not come to light after hours of reading.
    named = None if settings.tokenizer == "bpe" else load_named(settings.tokenizer)
    notes = Notes()
    console = Console(stderr=True)
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        spool = Spool(stack.enter_context(tempfile.TemporaryFile(dir=folder)))

        # Read the documents and find their paragraphs. Workers start only if there proves to be enough text.
        bar = progress.add_task("Reading", total=None)
        batches = _batches(sources.read(settings, notes))
        first = list(islice(batches, _FEW_BATCHES))
        workers = settings.workers or min(cpu_count(), 8)
        pool = stack.enter_context(Pool(workers if workers > 1 and len(first) == _FEW_BATCHES else 0))
        entries = []
        layouts: Counter[Layout] = Counter()
        axes: Counter[str] = Counter()
        for documents, batch_notes in pool.map(partial(_outline, settings.headings), chain(first, batches)):
            notes.counts += batch_notes.counts
            for document in documents:
                entries.append(spool.add(document))
                layouts[document.layout] += 1
                axes.update(document.axes)
            progress.update(bar, description=f"Reading ({len(entries):,} documents)")
        progress.update(bar, total=1, completed=1)
        _note_what_was_read(settings, notes, layouts, axes)

        # Split the documents, and fit Punkt and the tokenizer to the training split.
        if settings.source not in ("wikitext", "segmented"):  # these say what a document is
            entries = cut_long_documents(entries, spool, notes)
        splits = assign_splits(entries, notes)
        if not splits["train"]:
            notes.warn(
                "There is no training split: Punkt and any new tokenizer were fitted to the held-out "
                "documents, and no model can be trained on this store."
            )
        bar = progress.add_task("Fitting the tokenizer and Punkt", total=None)
        tokenizer = _fit(settings, splits["train"] or entries, spool, pool, named, folder)
        progress.update(bar, total=1, completed=1)

        # Encode and write. The training split comes first, to show which held-out documents repeat its text.
        bar = progress.add_task("Encoding", total=len(entries))
        held_out = splits["validation"] + splits["test"] if splits["train"] else []
        texts = (arrange_headings(spool.get(entry), settings.headings).text for entry in held_out)
        hashed = list(map(HashedText.of, texts))
        index = HeldOutIndex(hashed)
        sketch = SketchWriter()
        encode = partial(_encode, folder, settings.headings, settings.separators, dump is not None)
        prose: Counter[str] = Counter()
        writers = {}
        for name in SPLITS:
            writer = _SplitWriter(folder / name, sorted(axes), end_of_text(tokenizer))
            writers[name] = stack.enter_context(writer)
            encoded = chain.from_iterable(pool.map(encode, _batches(map(spool.get, splits[name]))))
            for done, item in enumerate(encoded):
                if name == "train" and settings.max_tokens and writer.counts.tokens >= settings.max_tokens:
                    notes.count("skipped training documents beyond corpus.max_tokens", len(splits[name]) - done)
                    break
                if not len(item.stream):
                    notes.count("skipped documents in which the tokenizer found no token")
                    continue
                writer.add(item)
                prose.update(item.prose)
                if dump:
                    dump.write(item.dump_line.encode(errors="backslashreplace"))
                if name == "train":
                    index.add_training_text(item.hashed)
                    sketch.add_training_text(item.hashed)
                progress.advance(bar)
            writer.sync()
            if name == "train":
                is_repeat = map(index.sketch().is_repeated_by, hashed)
                repeats = _leave_out(list(compress(held_out, is_repeat)), splits, notes)

    sketch.write(folder / SKETCH_FILE)
    if prose["long"] > 2 * prose["ordinary"]:
        notes.warn(
            "Most of this prose lies in long paragraphs with almost no sentence boundaries, so its sentence "
            "coordinate says little. If it has no sentence marks, as Thai and transcripts do not, split it with "
            "another tool and use corpus=segmented."
        )
    lengths = writers["train"].lengths or writers["validation"].lengths or writers["test"].lengths
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    info = StoreInfo(
        fingerprint=fingerprint_of(folder / TOKENIZER_FILE, (writer.hash for writer in writers.values())),
        settings=settings,
        layout=layouts.most_common(1)[0][0],
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        axes=sorted(axes),
        splits={name: writer.counts for name, writer in writers.items()},
        lengths={axis: dict(sorted(counts.items())) for axis, counts in lengths.items()},
        notes=dict(sorted(notes.counts.items())),
        warnings=notes.warnings,
        repeats=repeats,
        checksums={file.relative_to(folder).as_posix(): file_digest(file) for file in files},
    )
    write_json(folder / INFO_FILE, with_checksum(info.model_dump(mode="json")))


def _batches(documents: Iterable[RawDocument | Document]) -> Iterator[list[RawDocument | Document]]:
    batch = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document.text) + 100  # an empty document takes time too
        if size >= _BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _outline(headings: str, batch: list[RawDocument | Document]) -> tuple[list[Document], Notes]:
    """In a worker: find the paragraphs of each document, and drop the documents that have none."""
    notes = Notes()
    found = [find_paragraphs(item, notes) if isinstance(item, RawDocument) else item for item in batch]
    documents = [document for document in found if arrange_headings(document, headings).paragraphs]
    notes.count("skipped empty rows and files", len(batch) - len(documents))
    return documents, notes


def _note_what_was_read(settings: CorpusSettings, notes: Notes, layouts: Counter[Layout], axes: Counter[str]) -> None:
    """`layouts` and `axes` count the documents that have each layout and each further axis."""
    if not layouts:
        raise HropeError(
            f"The corpus at {settings.path or settings.id} is empty: no file or row holds any "
            f"text ({notes}). Check corpus.path and corpus.column."
        )
    for axis, count in axes.items():
        notes.count(f"documents without {axis} labels, taken as one {axis}", layouts.total() - count)
    if settings.source not in ("segmented", "planted"):
        for layout, count in layouts.items():
            notes.count(f"documents read as {_LAYOUT_WORDS[layout]} (corpus.layout={layout})", count)


def _fit(
    settings: CorpusSettings, entries: list[Entry], spool: Spool, pool: Pool, named: Tokenizer | None, folder: Path
) -> Tokenizer:
    """Write punkt.json and tokenizer.json. A worker fits Punkt while this process trains the tokenizer."""
    punkt: Callable[[], sentences.Parameters] = sentences.pretrained_punkt
    if settings.sentences == "punkt":
        prose = (document for document in map(spool.get, entries) if document.layout not in CODE_LAYOUTS)
        paragraphs = chain.from_iterable(document.paragraphs for document in prose)
        sample = sentences.training_text(paragraph.text for paragraph in paragraphs if paragraph.kind != "heading")
        punkt = pool.submit(sentences.train_punkt, sample)
    tokenizer = named or train_bpe(_tokenizer_sample(settings, map(spool.get, entries)), settings.vocab_size)
    (folder / TOKENIZER_FILE).write_bytes(tokenizer.to_str().encode())
    write_json(folder / PUNKT_FILE, punkt())
    return tokenizer


def _tokenizer_sample(settings: CorpusSettings, documents: Iterable[Document]) -> Iterator[str]:
    # A token has at least one byte, so this sample lies within the documents that `max_tokens` keeps.
    room = min(_BPE_TRAINING_BYTES, settings.max_tokens or _BPE_TRAINING_BYTES)
    for document in documents:
        text = arrange_separators(arrange_headings(document, settings.headings), settings.separators).text[:room]
        yield text
        room -= len(text.encode()) + 1
        if room <= 0:
            return


class _Encoded(NamedTuple):
    """What a worker makes of one document."""

    stream: TokenStream
    id: str
    source: str
    dump_line: str
    prose: Counter[str]  # the characters in paragraphs of "long" sentences, and in paragraphs of "ordinary" ones
    hashed: HashedText


_worker_encoder = lru_cache(maxsize=1)(Encoder)


def _encode(folder: Path, headings: str, separators: str, with_dump: bool, batch: list[Document]) -> list[_Encoded]:
    """In a worker: find the sentences of each document, tokenise it, and hash its words."""
    encoder = _worker_encoder(folder, headings, separators)
    results = []
    for outline in batch:
        document = encoder.segment(outline)
        if not document.paragraphs:
            continue
        prose: Counter[str] = Counter()
        if any(paragraph.kind == "unsplit" for paragraph in outline.paragraphs):
            for paragraph in document.paragraphs:
                size = len(paragraph.text)
                prose["long" if size > _LONG_SENTENCE * len(paragraph.sentences) else "ordinary"] += size
        line = dump_line(document) if with_dump else ""
        hashed = HashedText.of(document.text)
        results.append(_Encoded(encoder.encode(document), document.id, document.source, line, prose, hashed))
    return results


def dump_line(document: Document) -> str:
    """The line that `dump=` writes for a document, and that `corpus=segmented` reads."""
    row: dict[str, Any] = {
        "split": document.split,
        "paragraphs": [paragraph.sentences for paragraph in document.paragraphs],
        "id": document.id,
        "source": document.source,
        "layout": document.layout,
    }
    for axis in document.axes:
        labels = [paragraph.sentence_labels(axis) for paragraph in document.paragraphs]
        row.setdefault("labels", {})[axis] = [values[0] if len(set(values)) == 1 else values for values in labels]
    line = json.dumps(row, ensure_ascii=False)
    # Editors and str.splitlines() break lines at these, and JSON does not escape them.
    return line.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029") + "\n"


def _leave_out(repeats: list[Entry], splits: dict[str, list[Entry]], notes: Notes) -> Counter[str]:
    """Take the held-out documents that repeat training text out of `splits`, and return their number in each split."""
    offsets = {entry.offset for entry in repeats}
    counts = Counter(entry.split for entry in repeats)
    for name, count in counts.items():
        notes.count(f"{name} documents left out because they repeat training text", count)
        splits[name] = [entry for entry in splits[name] if entry.offset not in offsets]
        if not splits[name]:
            notes.warn(f"Every {name} document repeats training text, so that split is empty.")
    return counts


class _SplitWriter(ExitStack):
    """Appends documents to the files of one split, and gathers the split's counts, segment lengths and hash."""

    def __init__(self, folder: Path, axes: list[str], end_of_text: int) -> None:
        super().__init__()
        folder.mkdir()
        self._axes = axes
        self._end_of_text = end_of_text
        self._types = array_types(axes)
        self._files = [self.enter_context((folder / f"{name}.bin").open("wb")) for name in self._types]
        self._origins = self.enter_context((folder / DOCUMENTS_FILE).open("wb"))
        self.hash = ContentHash()
        self.counts = SplitCounts()
        self.lengths: dict[str, Counter[int]] = defaultdict(Counter)

    def add(self, item: _Encoded) -> None:
        document = item.stream
        counts = self.counts
        paragraphs = document.paragraph_starts
        sentences = document.sentence_starts
        labels = {axis: document.labels.get(axis, np.zeros_like(sentences)) for axis in self._axes}
        columns = [  # in the order of `array_types`
            np.append(document.tokens, self._end_of_text),
            np.append(document.sizes, 0),
            document.document_starts + counts.tokens,
            paragraphs + counts.tokens,
            sentences + counts.tokens,
            *labels.values(),
        ]
        arrays = list(map(np.ndarray.astype, columns, self._types.values()))
        for file, array in zip(self._files, arrays, strict=True):
            file.write(array.data)
        self._origins.write(json.dumps({"id": item.id, "source": item.source}).encode() + b"\n")
        self.hash.add_document(arrays, item.source)

        length = len(document) + 1
        segment_starts = {"paragraph": paragraphs, "sentence": sentences}
        for axis, values in labels.items():
            segment_starts[axis] = sentences[np.append(True, np.diff(values) != 0)]
        for axis, starts in segment_starts.items():
            self.lengths[axis].update(np.diff(starts, append=length).tolist())
        counts.documents += 1
        counts.paragraphs += len(paragraphs)
        counts.sentences += len(sentences)
        counts.tokens += length
        counts.bytes += int(document.sizes.sum())

    def sync(self) -> None:
        for file in (*self._files, self._origins):
            file.flush()
            os.fsync(file.fileno())
