"""Statistics of a corpus that need no model, and the tests of whether one of them predicts a result across corpora."""

import math
from collections.abc import Iterable
from itertools import permutations

import numpy as np

from data_modules.store.stream import TokenStream
from data_modules.windows import document_windows
from hrope.core.seeds import derive_rng
from hrope.stats.intervals import divide

_DISPLACEMENT = 2  # at which the repeat well is taken
_MOST_WINDOWS = 16  # of a document, in the repeat well
_COMMON_SHARE = 0.5  # of the text, whose tokens the repeat well leaves out: function words recur anywhere
_HEAVIEST = 0.75  # the quantile of the documents' weights at which a repetitive document is capped
_LAGS = 16  # the most paragraphs between two whose similarity is counted
_MOST_ORDERS = 400_000  # every order of up to nine corpora; for more corpora, this many at random

# The repeat well: how much less often a token recurs two paragraphs back than in its own, at equal distance.


def _count_pairs(tokens: np.ndarray, paragraph: np.ndarray, places: np.ndarray, context: int) -> np.ndarray:
    """Count the pairs among some places of one window, by [unequal or equal tokens, within or across, distance]."""
    displacement = paragraph[places, None] - paragraph[places]
    counted = np.tril((displacement == 0) | (displacement == _DISPLACEMENT), -1)
    query, key = places[np.argwhere(counted).T]
    kind = 2 * (tokens[query] == tokens[key]) + (displacement[counted] > 0)
    return np.bincount(kind * context + query - key, minlength=4 * context).reshape(2, 2, context)


def repeat_sums(documents: Iterable[TokenStream], context: int) -> np.ndarray:
    """Mantel and Haenszel's sums as [documents, across or within], with a stratum for each document and distance."""
    texts = [document.span(0, min(len(document), _MOST_WINDOWS * context)) for document in documents]
    frequency = np.bincount(np.concatenate([text.tokens for text in texts]))
    commonest = np.argsort(-frequency, kind="stable")
    is_rare = np.zeros(len(frequency), bool)
    is_rare[commonest] = frequency[commonest].cumsum() > _COMMON_SHARE * frequency.sum()

    sums = np.zeros((len(texts), 2))
    weight = np.zeros((len(texts), 1))
    for number, text in enumerate(texts):
        counts = np.zeros((2, 2, context))
        for start, stop in document_windows(len(text), context):
            tokens = text.tokens[start:stop]
            paragraph = text.coordinates(start, stop, "global")["paragraph"]
            counts += _count_pairs(tokens, paragraph, np.flatnonzero(is_rare[tokens]), context)
        repeats_within, repeats_across = counts[1]
        share_within, share_across = divide(counts.sum(axis=0), counts.sum(axis=(0, 1)), 0)
        sums[number] = repeats_across @ share_within, repeats_within @ share_across
        # What both sums would be if boundaries did not matter. A cap on the sums themselves would bias their ratio.
        weight[number] = (repeats_within + repeats_across) @ (share_within * share_across)
    cap = np.quantile(weight[weight > 0], _HEAVIEST) if weight.any() else 0
    return sums * divide(np.minimum(weight, cap), weight, 0)


def repeat_well(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The repeat well of each replicate. It is NaN where either kind of pair has no repeat."""
    across, within = (weights @ sums).T
    return np.log(divide(np.where(across > 0, across, np.nan), within))


# Paragraphs: how their similarity falls with the lag between them, and their length.


def lag_sums(similarities: np.ndarray) -> np.ndarray:
    """Sum up one document's matrix as [3, lags]: the pairs, their similarity, and that of as many random pairs."""
    count = len(similarities)
    random_pair = similarities[np.triu_indices(count, 1)].mean() if count > 1 else 0.0
    lags = np.arange(1, _LAGS + 1)
    pairs = np.maximum(count - lags, 0)
    return np.array([pairs, [np.trace(similarities, lag) for lag in lags], pairs * random_pair])


def similarity(totals: np.ndarray) -> np.ndarray:
    """The mean similarity by lag, from the totals of `lag_sums` [replicates, 3, lags]."""
    return divide(totals[:, 1], totals[:, 0])


def excess(totals: np.ndarray) -> np.ndarray:
    """The mean similarity by lag, less that of random pairs from the same document."""
    return divide(totals[:, 1] - totals[:, 2], totals[:, 0])


def half_lag(totals: np.ndarray) -> np.ndarray:
    """The lag, interpolated, at which the excess first falls to half that of neighbours. NaN if it never does."""
    curve = excess(totals)
    above_half = curve - curve[:, :1] / 2
    first = np.argmax(above_half <= 0, axis=1)
    before, after = above_half[np.arange(len(curve)), [first - 1, first]]
    return np.where(first > 0, first + divide(before, before - after), np.nan)


def histogram_median(histograms: np.ndarray) -> np.ndarray:
    """The median of each histogram [replicates, values], interpolated, since the jackknife needs a smooth statistic."""
    cumulative = histograms.cumsum(axis=1)
    half = cumulative[:, -1] / 2
    middle = np.argmax(cumulative >= half[:, None], axis=1)
    rows = np.arange(len(histograms))
    return middle + 0.5 - divide(cumulative[rows, middle] - half, histograms[rows, middle])


# Across corpora: which statistic predicts an outcome?


def rank_test(statistics: np.ndarray, outcome: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spearman's correlation of each of the statistics [statistics, corpora] with the outcome [corpora], and its p.

    The p is two-sided and corrected for the number of statistics: it is the share of the outcome's orders in which
    any statistic does as well as this statistic does (Westfall and Young).
    """
    values = np.vstack((statistics, outcome))
    ranks = np.sign(values[:, :, None] - values[:, None]).sum(axis=2, dtype=float)  # about their mean, with ties shared
    ranks /= np.linalg.norm(ranks, axis=1, keepdims=True)
    of_statistics = ranks[:-1]
    of_outcome = ranks[-1]
    if math.factorial(len(outcome)) <= _MOST_ORDERS:
        orders = np.array(list(permutations(of_outcome.tolist())))
    else:
        drawn = derive_rng(0, "orders").permuted(np.tile(of_outcome, (_MOST_ORDERS, 1)), axis=1)
        orders = np.vstack((of_outcome, drawn))
    correlations = of_statistics @ of_outcome
    best = np.abs(orders @ of_statistics.T).max(axis=1)
    return correlations, (best >= np.abs(correlations)[:, None] - 1e-9).mean(axis=1)


def left_out_errors(statistic: np.ndarray | None, outcome: np.ndarray) -> np.ndarray:
    """Each corpus's outcome less its prediction from the other corpora.

    The prediction is a straight line in the statistic, or without a statistic the mean.
    """
    columns = np.ones((len(outcome), 1))
    if statistic is not None:
        columns = np.c_[columns, statistic]
    others = ~np.eye(len(outcome), dtype=bool)
    fits = [np.linalg.lstsq(columns[kept], outcome[kept], rcond=None)[0] for kept in others]
    return outcome - (columns * fits).sum(axis=1)
