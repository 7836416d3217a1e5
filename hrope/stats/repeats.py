"""The repeat well: how much less often a token recurs two paragraphs back than in its own, at equal distance."""

from collections.abc import Iterable

import numpy as np

from data_modules.store.stream import TokenStream
from data_modules.windows import document_windows
from hrope.stats.intervals import divide

DISPLACEMENT = 2
_MOST_WINDOWS = 16  # of a document
_COMMON_SHARE = 0.5  # of the text, whose tokens are left out: function words recur anywhere
_HEAVIEST = 0.75  # the quantile of the documents' weights at which a repetitive one is capped


def _count_pairs(tokens: np.ndarray, paragraph: np.ndarray, places: np.ndarray, context: int) -> np.ndarray:
    """[unequal or equal, within or across, distance]: the pairs among these places of one window."""
    displacement = paragraph[places, None] - paragraph[places]
    counted = np.tril((displacement == 0) | (displacement == DISPLACEMENT), -1)
    query, key = (places[index] for index in np.nonzero(counted))
    kind = 2 * (tokens[query] == tokens[key]) + (displacement[counted] > 0)
    return np.bincount(kind * context + query - key, minlength=4 * context).reshape(2, 2, context)


def repeat_sums(documents: Iterable[TokenStream], context: int) -> np.ndarray:
    """[documents, 2]: Mantel and Haenszel's sums across and within, with a stratum for each document and distance."""
    texts = [document.span(0, min(len(document), _MOST_WINDOWS * context)) for document in documents]
    frequency = np.bincount(np.concatenate([text.tokens for text in texts]))
    commonest = np.argsort(-frequency, kind="stable")
    is_rare = np.zeros(len(frequency), bool)
    is_rare[commonest] = frequency[commonest].cumsum() > _COMMON_SHARE * frequency.sum()

    sums, weight = np.zeros((len(texts), 2)), np.zeros((len(texts), 1))
    for number, text in enumerate(texts):
        counts = np.zeros((2, 2, context))
        for start, stop in document_windows(len(text), context):
            tokens, paragraph = text.tokens[start:stop], text.coordinates(start, stop, "global")["paragraph"]
            counts += _count_pairs(tokens, paragraph, np.flatnonzero(is_rare[tokens]), context)
        repeats, (share_within, share_across) = counts[1], divide(counts.sum(axis=0), counts.sum(axis=(0, 1)), 0)
        sums[number] = repeats[1] @ share_within, repeats[0] @ share_across
        # What both sums would be if boundaries did not matter. A cap on the sums themselves would bias their ratio.
        weight[number] = repeats.sum(axis=0) @ (share_within * share_across)
    cap = np.quantile(weight[weight > 0], _HEAVIEST) if weight.any() else 0
    return sums * divide(np.minimum(weight, cap), weight, 0)


def repeat_well(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[replicates]. It is NaN where either kind of pair has no repeat."""
    across, within = (weights @ sums).T
    return np.log(divide(np.where(across > 0, across, np.nan), within))
