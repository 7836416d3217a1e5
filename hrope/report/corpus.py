"""What hrope-prepare shows of a store: its counts, a sample, and whether a well could be measured on it."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from rich.console import Console
from rich.text import Text

from data_modules.build.splits import HELD_OUT
from data_modules.heldout import held_out_documents
from data_modules.settings import SPLITS
from data_modules.store import Split, Store
from data_modules.store.tokens import token_texts
from data_modules.windows import document_windows
from hrope.core.console import print_table, printable
from hrope.stats.corpora import repeat_sums, repeat_well
from hrope.stats.intervals import Sampling, resampling_units
from hrope.stats.well import FEWEST_DISPLACEMENTS, MIN_DOCUMENTS, supported_cells

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_MOST_DOCUMENTS = 500
_SAMPLE_TOKENS = 400


def _largest_split(store: Store) -> Split:
    return store.split(max(SPLITS, key=lambda name: store.info.splits[name].tokens))


def _length_quantiles(store: Store, context: int) -> dict[str, np.ndarray]:
    stream = _largest_split(store).stream
    starts = stream.paragraph_starts
    edges = np.arange(0, max(len(stream), context) + 1, context)
    boundaries = np.searchsorted(starts, edges[1:]) - np.searchsorted(starts, edges[:-1], "right")
    lengths = {
        "tokens a document": np.diff(stream.document_starts, append=len(stream)),
        "tokens a paragraph": np.diff(starts, append=len(stream)),
        "tokens a sentence": np.diff(stream.sentence_starts, append=len(stream)),
        f"paragraphs a window of {context}": boundaries + 1,
    }
    return {name: np.quantile(values, QUANTILES) for name, values in lengths.items()}


def warnings_about_well(store: Store, context: int, min_pairs: int, max_windows: int | None) -> Iterator[str]:
    """Warn if the test split is too small for a well. This counts pairs as the well would, but needs no model."""
    if not store.has("test"):
        yield "The corpus has no test documents, so it cannot support a well. Add text."
        return
    split = store.split("test")
    if len(split) < HELD_OUT:
        yield f"Only {len(split)} test documents ({HELD_OUT} are advised): intervals will be wide."
    pairs, documents = np.zeros((2, FEWEST_DISPLACEMENTS + 1, context))
    for index in range(min(len(split), _MOST_DOCUMENTS)):
        document = split.document(index, max_windows and max_windows * context)
        counts = sum(
            pair_counts(document.coordinates(start, stop, "global")["paragraph"], context, FEWEST_DISPLACEMENTS)
            for start, stop in islice(document_windows(len(document), context), 100)
        )
        pairs += counts
        documents += counts > 0
    reached = supported_cells(pairs.T, documents.T, min_pairs, MIN_DOCUMENTS).any(axis=0).sum()
    if reached < FEWEST_DISPLACEMENTS:
        yield (
            f"This corpus cannot support a well at this scale: only {reached} of the displacements 1 to 3 have "
            f"{min_pairs} pairs from {MIN_DOCUMENTS} test documents at a distance where displacement 0 has too. "
            "It needs more documents with several paragraphs of varied length. Check corpus.layout, or lower "
            "analysis.well.min_pairs when you evaluate."
        )


def pair_counts(paragraph: np.ndarray, context: int, displacements: int) -> np.ndarray:
    """Count the pairs of tokens in one window, as [displacement, distance]."""
    # The keys of a query at one displacement are a range of distances: mark the range's ends, then add up.
    position = np.arange(len(paragraph))
    marks = np.zeros((displacements + 1, context + 1))
    for displacement, row in enumerate(marks):
        nearest = np.searchsorted(paragraph, paragraph - displacement, "right").clip(max=position)
        farthest = np.searchsorted(paragraph, paragraph - displacement).clip(max=position)
        np.add.at(row, position - nearest + 1, 1)
        np.add.at(row, position - farthest + 1, -1)
    return marks.cumsum(axis=1)[:, :context]


def describe_repeat_well(store: Store, context: int, max_documents: int | None) -> str:
    """Describe the text's own well, on the documents that `corpus_stats` would take."""
    if not store.has("test"):
        return "Repeat well: there are no test documents."
    documents = held_out_documents(store, "test", context, None, max_documents)
    sums = repeat_sums((document.load_whole() for document in documents), context)
    resampling = Sampling(resampling_units([d.source for d in documents])[0], draws=0).resample(sums.sum(axis=1) > 0)
    found = resampling.estimate(repeat_well(sums, resampling.weights)[:, None])
    if math.isnan(found.low):
        return "Repeat well: too few test documents have three paragraphs in a window, and tokens that recur."
    return (
        f"Repeat well: {found.value:+.3f} [{found.low:+.3f}, {found.high:+.3f}]. At equal distance, a rare "
        f"token recurs {abs(math.expm1(found.value)):.0%} {'less' if found.value < 0 else 'more'} often two "
        "paragraphs back than in its own paragraph. docs/results.md sets this against the wells of trained models."
    )


def print_summary(store: Store, context: int) -> None:
    columns = ("documents", "paragraphs", "sentences", "tokens", "bytes")
    counts = [(name, *(f"{getattr(split, key):,}" for key in columns)) for name, split in store.info.splits.items()]
    print_table("Counts", ["split", *columns], counts)
    lengths = [(name, *map("{:,.0f}".format, values)) for name, values in _length_quantiles(store, context).items()]
    print_table("Lengths", ["", *map("{:.0%}".format, QUANTILES)], lengths)
    print_table("What was done", ["", "count"], [(what, f"{count:,}") for what, count in store.info.notes.items()])


def print_sample(store: Store) -> None:
    """Print the start of one document, decoded from the store, with the boundaries that a model would be told."""
    split = _largest_split(store)
    index = len(split) // 2
    origin = printable(split.origins[index]["id"])
    sample = Text()
    sample.append(f"Sample from {origin} (¶ opens a paragraph, | ends a sentence)\n", "bold")
    for paragraph in split.document(index, _SAMPLE_TOKENS).paragraphs():
        texts = np.array(token_texts(store.encoder.tokenizer, paragraph.tokens.tolist()), object)
        sentences = list(map("".join, np.split(texts, paragraph.sentence_starts[1:])))
        sample.append("¶ ", "bold red")
        for number, sentence in enumerate(sentences, 1):
            words = sentence.rstrip()
            space = sentence[len(words) :] if number < len(sentences) else "\n"
            sample.append(printable(words), "cyan" if number % 2 else "yellow")
            sample.append("|" + space, "dim")
    start, stop = split.extent(index)
    if stop - start > _SAMPLE_TOKENS:
        sample.right_crop(len("|\n"))  # The sample ends here, but its last sentence need not.
        sample.append("...\n", "dim")
    Console().print(sample)
