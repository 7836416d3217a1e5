"""Build a store: read, find paragraphs, split, fit Punkt and the tokenizer, encode, leave out repeats, write."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from rich.console import Console
from rich.progress import Progress
from tokenizers import Tokenizer

from data_modules import sources
from data_modules.build import tokenizer
from data_modules.build.dump import dump_line
from data_modules.build.splits import assign_splits, cut_long_documents
from data_modules.build.spool import Entry, Spool
from data_modules.build.workers import Pool
from data_modules.build.writer import SplitWriter
from data_modules.segment import find_paragraphs, sentences
from data_modules.segment.document import Document, Notes, RawDocument, arrange_headings, arrange_separators
from data_modules.settings import CODE_LAYOUTS, SPLITS, CorpusSettings, Layout
from data_modules.store import INFO_FILE, StoreInfo
from data_modules.store.checksums import file_checksums, fingerprint_of, with_checksum
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.shingles import SKETCH_FILE, HashedText, HeldOutIndex, SketchWriter
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError
from hrope.core.files import write_json

_BPE_TRAINING_BYTES = 10_000_000
_LONG_SENTENCE = 300  # characters; few real ones have more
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


class _Encoded(NamedTuple):
    stream: TokenStream
    id: str
    source: str
    dump_line: str
    prose: dict[bool, int]  # its part of `_Builder.prose`
    hashed: HashedText


def build_store(settings: CorpusSettings, folder: Path, dump: BinaryIO | None = None) -> None:
    """Fill the empty `folder`. With `dump`, also write each stored document's segments there."""
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with progress, tempfile.TemporaryFile(dir=folder) as file, Pool(settings.workers) as pool:
        _Builder(settings, folder, Spool(file), pool, progress).build(dump)


class _Builder:
    def __init__(self, settings: CorpusSettings, folder: Path, spool: Spool, pool: Pool, progress: Progress) -> None:
        self.settings, self.folder = settings, folder
        self.spool, self.pool, self.progress = spool, pool, progress
        self.notes = Notes()
        self.layouts: Counter[Layout] = Counter()
        self.axes: Counter[str] = Counter()
        self.prose: Counter[bool] = Counter()  # characters, by whether their paragraph's sentences are that long
        self.repeats: dict[str, int] = {}

    def build(self, dump: BinaryIO | None) -> None:
        # First, so that a mistyped name does not come to light after hours of reading.
        named = None if self.settings.tokenizer == "bpe" else tokenizer.load_named(self.settings.tokenizer)
        entries = self._read()
        if self.settings.source not in ("wikitext", "segmented"):  # these say what a document is
            entries = cut_long_documents(entries, self.spool, self.notes)
        splits = assign_splits(entries, self.notes)
        if not splits["train"]:
            self.notes.warn(
                "There is no training split: Punkt and any new tokenizer were fitted to the held-out "
                "documents, and no model can be trained on this store."
            )
        fitted = self._fit(splits["train"] or entries, named)

        task = self.progress.add_task("Encoding", total=len(entries))
        held_out = [entry for name in SPLITS[1:] for entry in splits[name] if splits["train"]]
        arranged = (arrange_headings(self.spool.get(entry), self.settings.headings) for entry in held_out)
        index = HeldOutIndex([HashedText.of(document.text) for document in arranged])
        writers, sketch = {}, SketchWriter()
        for name in SPLITS:
            with SplitWriter(self.folder / name, sorted(self.axes), tokenizer.end_of_text(fitted)) as writer:
                budget = self.settings.max_tokens if name == "train" else None
                for text in self._encode(splits[name], writer, budget, dump):
                    if name == "train":
                        index.add_training_text(text)
                        sketch.add_training_text(text)
                    self.progress.advance(task)
                writer.sync()
            writers[name] = writer
            if name == "train":  # only now is it known how much of that split the budget keeps
                self._leave_out(list(compress(held_out, index.repeats())), splits)
        sketch.write(self.folder / SKETCH_FILE)
        if self.prose[True] > 2 * self.prose[False]:
            self.notes.warn(
                "Most of this prose lies in long paragraphs with almost no sentence boundaries, so its sentence "
                "coordinate says little. If it has no sentence marks, as Thai and transcripts do not, split it with "
                "another tool and use corpus=segmented."
            )

        lengths = writers["train"].lengths or writers["validation"].lengths or writers["test"].lengths
        info = StoreInfo(
            fingerprint=fingerprint_of(self.folder / TOKENIZER_FILE, (writer.hash for writer in writers.values())),
            settings=self.settings,
            layout=self.layouts.most_common(1)[0][0],
            vocab_size=max(fitted.get_vocab().values()) + 1,
            axes=sorted(self.axes),
            splits={name: writer.counts for name, writer in writers.items()},
            lengths={axis: dict(sorted(counts.items())) for axis, counts in lengths.items()},
            notes=dict(sorted(self.notes.counts.items())),
            warnings=self.notes.warnings,
            repeats=self.repeats,
            checksums=file_checksums(self.folder),
        )
        write_json(self.folder / INFO_FILE, with_checksum(info.model_dump(mode="json")))

    def _leave_out(self, repeats: list[Entry], splits: dict[str, list[Entry]]) -> None:
        """Take the held-out documents that repeat training text out of their splits."""
        offsets = {entry.offset for entry in repeats}
        for name, count in Counter(str(entry.split) for entry in repeats).items():
            self.repeats[name] = count
            self.notes.count(f"{name} documents left out because they repeat training text", count)
            splits[name] = [entry for entry in splits[name] if entry.offset not in offsets]
            if not splits[name]:
                self.notes.warn(f"Every {name} document repeats training text, so that split is empty.")

    def _read(self) -> list[Entry]:
        task = self.progress.add_task("Reading", total=None)
        raw = sources.read(self.settings, self.notes)
        entries = []
        for documents, notes in self.pool.map(_outline, raw):
            self.notes.counts += notes.counts
            for document in documents:
                if not arrange_headings(document, self.settings.headings).paragraphs:
                    self.notes.count("skipped empty rows and files")
                    continue
                entries.append(self.spool.add(document))
                self.layouts[document.layout] += 1
                self.axes.update(document.axes)
            self.progress.update(task, description=f"Reading ({len(entries):,} documents)")
        self.progress.update(task, total=1, completed=1)
        if not entries:
            raise HropeError(
                f"The corpus at {self.settings.path or self.settings.id} is empty: no file or row holds any "
                f"text ({self.notes}). Check corpus.path and corpus.column."
            )
        for axis, count in self.axes.items():
            self.notes.count(f"documents without {axis} labels, taken as one {axis}", len(entries) - count)
        if self.settings.source not in ("segmented", "planted"):
            for layout, count in self.layouts.items():
                self.notes.count(f"documents read as {_LAYOUT_WORDS[layout]} (corpus.layout={layout})", count)
        return entries

    def _fit(self, entries: list[Entry], named: Tokenizer | None) -> Tokenizer:
        task = self.progress.add_task("Fitting the tokenizer and Punkt", total=None)
        punkt: Callable[[], sentences.Parameters]
        if self.settings.sentences == "punkt_tab":
            punkt = sentences.pretrained_punkt
        else:
            prose = (d for d in map(self.spool.get, entries) if d.layout not in CODE_LAYOUTS)
            sample = sentences.training_text(p.text for d in prose for p in d.paragraphs if p.kind != "heading")
            punkt = self.pool.begin(sentences.train_punkt, sample)
        fitted = named or tokenizer.train_bpe(self._tokenizer_sample(entries), self.settings.vocab_size)
        (self.folder / TOKENIZER_FILE).write_bytes(fitted.to_str().encode())
        write_json(self.folder / PUNKT_FILE, sentences.for_store(punkt()))
        self.progress.update(task, total=1, completed=1)
        return fitted

    def _tokenizer_sample(self, entries: list[Entry]) -> Iterator[str]:
        # A token has at least one byte, so this sample lies within the documents that the budget keeps.
        room = min(_BPE_TRAINING_BYTES, self.settings.max_tokens or _BPE_TRAINING_BYTES)
        for document in map(self.spool.get, entries):
            document = arrange_headings(document, self.settings.headings)
            text = arrange_separators(document, self.settings.separators).text[:room]
            yield text
            room -= len(text.encode()) + 1
            if room <= 0:
                return

    def _encode(
        self, entries: list[Entry], writer: SplitWriter, budget: int | None, dump: BinaryIO | None
    ) -> Iterator[HashedText]:
        """Write documents until the budget is reached, and yield the hashes of each."""
        encode = partial(_encode_batch, self.folder, self.settings.headings, self.settings.separators, dump is not None)
        batches = self.pool.map(encode, map(self.spool.get, entries))
        for done, document in enumerate(item for batch in batches for item in batch):
            if budget is not None and writer.counts.tokens >= budget:
                self.notes.count("skipped training documents beyond corpus.max_tokens", len(entries) - done)
                return
            if not len(document.stream):
                self.notes.count("skipped documents in which the tokenizer found no token")
                continue
            writer.add(document.stream, document.id, document.source)
            self.prose.update(document.prose)
            if dump is not None:
                dump.write(document.dump_line.encode(errors="backslashreplace"))
            yield document.hashed


def _outline(batch: list[RawDocument | Document]) -> tuple[list[Document], Notes]:
    notes = Notes()
    return [find_paragraphs(d, notes) if isinstance(d, RawDocument) else d for d in batch], notes


_worker_encoder = lru_cache(maxsize=1)(Encoder)


def _encode_batch(folder: Path, headings: str, separators: str, dump: bool, batch: list[Document]) -> list[_Encoded]:
    encoder, results = _worker_encoder(folder, headings, separators), []
    for outline in batch:
        document, prose = encoder.segment(outline), {False: 0, True: 0}
        if any(paragraph.kind == "unsplit" for paragraph in outline.paragraphs):
            for paragraph in document.paragraphs:
                lengths = list(map(len, paragraph.sentences))
                prose[sum(lengths) / len(lengths) > _LONG_SENTENCE] += sum(lengths)
        if document.paragraphs:
            line = dump_line(document) if dump else ""
            hashed = HashedText.of(document.text)
            results.append(_Encoded(encoder.encode(document), document.id, document.source, line, prose, hashed))
    return results
