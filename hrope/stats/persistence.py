"""How the similarity of two paragraphs of one document falls with the lag between them."""

import numpy as np

from hrope.stats.intervals import divide

LAGS = 16


def lag_sums(similarities: np.ndarray) -> np.ndarray:
    """[3, lags] from one document's matrix: pairs, their similarity, and what random pairs would have."""
    count = len(similarities)
    random_pair = similarities[np.triu_indices(count, 1)].mean() if count > 1 else 0.0
    pairs = np.maximum(count - np.arange(1, LAGS + 1), 0)
    return np.array([pairs, [np.trace(similarities, lag) for lag in range(1, LAGS + 1)], pairs * random_pair])


def similarity(totals: np.ndarray) -> np.ndarray:
    """totals: [replicates, 3, lags]"""
    return divide(totals[:, 1], totals[:, 0])


def excess(totals: np.ndarray) -> np.ndarray:
    return divide(totals[:, 1] - totals[:, 2], totals[:, 0])


def half_lag(totals: np.ndarray) -> np.ndarray:
    """The lag, interpolated, at which the excess is first half that of neighbours. NaN if it never is."""
    curve = excess(totals)
    above = curve - curve[:, :1] / 2
    first, rows = np.argmax(above <= 0, axis=1), np.arange(len(curve))
    before, after = above[rows, first - 1], above[rows, first]
    return np.where(first > 0, first + divide(before, before - after), np.nan)


def histogram_median(histograms: np.ndarray) -> np.ndarray:
    """[replicates, values]. Interpolated within its unit bin, since the jackknife needs a smooth statistic."""
    cumulative, rows = histograms.cumsum(axis=1), np.arange(len(histograms))
    half = cumulative[:, -1] / 2
    middle = np.argmax(cumulative >= half[:, None], axis=1)
    return middle + 0.5 - divide(cumulative[rows, middle] - half, histograms[rows, middle])
