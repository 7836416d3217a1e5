"""What hrope-prepare shows of a store: its counts, a sample, and whether a well could be measured on it."""

import math
from itertools import islice

import numpy as np
from rich.console import Console
from rich.text import Text

from data_modules.build.splits import HELD_OUT
from data_modules.heldout import held_out_documents
from data_modules.settings import SPLITS
from data_modules.store import Split, Store
from data_modules.store.decoding import token_texts
from data_modules.windows import document_windows
from hrope.core.console import print_table, printable
from hrope.stats.curves import supported_cells
from hrope.stats.intervals import Sampling, resampling_units
from hrope.stats.repeats import repeat_sums, repeat_well
from hrope.stats.well import FEWEST_DISPLACEMENTS, MIN_DOCUMENTS

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_MOST_DOCUMENTS = 500
_SAMPLE_COLOURS = ("cyan", "yellow")
_SAMPLE_TOKENS = 400


def _largest_split(store: Store) -> Split:
    return store.split(max(SPLITS, key=lambda name: store.info.splits[name].tokens))


def length_quantiles(store: Store, context: int) -> dict[str, np.ndarray]:
    stream = _largest_split(store).stream
    starts = {
        "document": stream.document_starts,
        "paragraph": stream.paragraph_starts,
        "sentence": stream.sentence_starts,
    }
    lengths = {f"tokens a {name}": np.diff(offsets, append=len(stream)) for name, offsets in starts.items()}
    edges = np.arange(0, max(len(stream), context) + 1, context)
    inside = np.searchsorted(stream.paragraph_starts, edges[1:]) - np.searchsorted(
        stream.paragraph_starts, edges[:-1], "right"
    )
    lengths[f"paragraphs a window of {context}"] = inside + 1
    return {name: np.quantile(values, QUANTILES) for name, values in lengths.items()}


def sample_segments(store: Store, tokens: int) -> tuple[str, list[list[str]]]:
    """The start of one document, decoded from the store: what a model would be told."""
    split, tokenizer = _largest_split(store), store.encoder.tokenizer
    index = len(split) // 2
    paragraphs = split.document(index, tokens).paragraphs()
    texts = (np.array(token_texts(tokenizer, p.tokens.tolist()), object) for p in paragraphs)
    return split.origins[index]["id"], [
        ["".join(s) for s in np.split(own, p.sentence_starts[1:])] for own, p in zip(texts, paragraphs, strict=True)
    ]


def warnings_about_well(store: Store, context: int, min_pairs: int, max_windows: int | None) -> list[str]:
    """Warnings if the test split is too small for a well. It counts pairs as the well would, but needs no model."""
    if not store.has("test"):
        return ["The corpus has no test documents, so it cannot support a well. Add text."]
    split, warnings = store.split("test"), []
    if len(split) < HELD_OUT:
        warnings.append(f"Only {len(split)} test documents ({HELD_OUT} are advised): intervals will be wide.")
    pairs, documents = np.zeros((2, FEWEST_DISPLACEMENTS + 1, context))
    for index in range(min(len(split), _MOST_DOCUMENTS)):
        document, own = split.document(index, max_windows and max_windows * context), np.zeros_like(pairs)
        for start, stop in islice(document_windows(len(document), context), 100):
            own += pair_counts(document.coordinates(start, stop, "global")["paragraph"], context, FEWEST_DISPLACEMENTS)
        pairs += own
        documents += own > 0
    reached = int(supported_cells(pairs.T, documents.T, min_pairs, MIN_DOCUMENTS).any(axis=0).sum())
    if reached < FEWEST_DISPLACEMENTS:
        warnings.append(
            f"This corpus cannot support a well at this scale: only {reached} of the displacements 1 to 3 have "
            f"{min_pairs} pairs from {MIN_DOCUMENTS} test documents at a distance where displacement 0 has too. "
            "It needs more documents with several paragraphs of varied length. Check corpus.layout, or lower "
            "analysis.well.min_pairs when you evaluate."
        )
    return warnings


def pair_counts(paragraph: np.ndarray, context: int, displacements: int) -> np.ndarray:
    """[displacement, distance]: how many pairs of tokens one window has."""
    # The keys of a query at one displacement are a range of distances: mark its ends, then add up.
    position, counts = np.arange(len(paragraph)), np.zeros((displacements + 1, context + 1))
    for k, row in enumerate(counts):
        first, stop = (
            np.minimum(np.searchsorted(paragraph, paragraph - k, side), position) for side in ("left", "right")
        )
        row += np.bincount(position - stop + 1, minlength=context + 1) - np.bincount(
            position - first + 1, minlength=context + 1
        )
    return counts.cumsum(axis=1)[:, :context]


def describe_repeat_well(store: Store, context: int, max_documents: int | None) -> str:
    """The text's own well, on the documents that `corpus_stats` would take."""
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
    counts = store.info.splits.items()
    print_table(
        "Counts",
        ["split", *columns],
        ((name, *(f"{getattr(c, key):,}" for key in columns)) for name, c in counts),
    )
    print_table(
        "Lengths",
        ["", *(f"{q:.0%}" for q in QUANTILES)],
        ((name, *(f"{value:,.0f}" for value in values)) for name, values in length_quantiles(store, context).items()),
    )
    print_table("What was done", ["", "count"], ((what, f"{count:,}") for what, count in store.info.notes.items()))


def print_sample(store: Store) -> None:
    origin, paragraphs = sample_segments(store, _SAMPLE_TOKENS)
    text = Text(f"Sample from {printable(origin)} (¶ opens a paragraph, | ends a sentence)\n", "bold")
    sample = Text()
    for paragraph in paragraphs:
        sample.append("¶ ", "bold red")
        for index, sentence in enumerate(paragraph):
            sample.append(printable(sentence.rstrip()), _SAMPLE_COLOURS[index % 2])
            sample.append("|" + (sentence[len(sentence.rstrip()) :] if index < len(paragraph) - 1 else "\n"), "dim")
    Console().print(text, sample, sep="")
