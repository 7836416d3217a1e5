"""What a store holds, and whether a well could be measured on it."""

from itertools import islice

import numpy as np

from data_modules.settings import SPLITS
from data_modules.splits import HELD_OUT
from data_modules.store import Split, Store
from data_modules.windows import document_windows

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_MOST_DOCUMENTS = 500
_MIN_DOCUMENTS = 10
_DISPLACEMENTS = 3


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
    split, decode = _largest_split(store), store.encoder.tokenizer.decode
    index = len(split) // 2
    paragraphs = split.document(index, tokens).paragraphs()
    return split.origins[index]["id"], [
        [decode(s.tolist()) for s in np.split(p.tokens, p.sentence_starts[1:])] for p in paragraphs
    ]


def well_obstacles(store: Store, context: int, min_pairs: int, max_windows: int | None) -> list[str]:
    """Counts the pairs of the test split as the well would, without a model."""
    if not store.has("test"):
        return ["The corpus has no test documents, so it cannot support a well. Add text."]
    split, warnings = store.split("test"), []
    if len(split) < HELD_OUT:
        warnings.append(f"Only {len(split)} test documents ({HELD_OUT} are advised): intervals will be wide.")
    pairs, documents = np.zeros((2, _DISPLACEMENTS + 1, context))
    for index in range(min(len(split), _MOST_DOCUMENTS)):
        document, own = split.document(index, max_windows and max_windows * context), np.zeros_like(pairs)
        for start, stop in islice(document_windows(len(document), context), 100):
            own += pair_counts(document.coordinates(start, stop, "global")["paragraph"], context, _DISPLACEMENTS)
        pairs += own
        documents += own > 0
    enough = (pairs >= min_pairs) & (documents >= _MIN_DOCUMENTS)
    reached = int((enough[1:] & enough[0]).any(axis=1).sum())
    if reached < _DISPLACEMENTS:
        warnings.append(
            f"This corpus cannot support a well at this scale: only {reached} of the displacements 1 to 3 have "
            f"{min_pairs} pairs from {_MIN_DOCUMENTS} test documents at a distance where displacement 0 has too. "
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
