"""The statistics of a corpus's held-out text. None needs a trained model."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from data_modules.heldout import HeldOutDocument
from hrope.core.errors import HropeError
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument, Sample
from hrope.model.subject import Subject
from hrope.stats import persistence
from hrope.stats.intervals import Resampling
from hrope.stats.repeats import repeat_sums, repeat_well

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TITLES = {
    "repeat_well": "repeat well",
    "length_mean": "mean paragraph length",
    "length_median": "median paragraph length",
    "length_cv": "variation of paragraph length",
    "lexical_excess": "excess of words shared by neighbours",
    "lexical_half_lag": "lag at which shared words halve",
    "embedding_cosine": "similarity of neighbours",
    "embedding_excess": "excess similarity of neighbours",
    "embedding_half_lag": "lag at which similarity halves",
}
_MOST_PARAGRAPHS, _LONGEST = 200, 4096
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_]{3,}")
_FUNCTION_WORDS = frozenset(
    """about after all also and any are because been before being between both but can could did does each for
    from had has have her here him his how into its may more most not now off one only other our out over own said
    same she should some such than that the their them then there these they this those through too under unk upon
    very was were what when where which while who why will with would you your""".split()  # noqa: SIM905
)


class ParagraphStatistics(PerDocument):
    embeddings: bool

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        whole = document.load_whole()
        lengths = np.diff(whole.paragraph_starts, append=len(whole))
        parts = np.split(whole.tokens, whole.paragraph_starts[1:])[:_MOST_PARAGRAPHS]
        texts = [subject.decode(torch.from_numpy(part)) for part in parts]
        arrays = {
            "lexical": persistence.lag_sums(_jaccard(texts)),
            "moments": np.array([len(lengths), lengths.sum(), lengths @ lengths], dtype=np.float64),
            "histogram": np.bincount(np.minimum(lengths, _LONGEST), minlength=_LONGEST + 1),
        }
        if self.embeddings:
            vectors = _embedder(subject.device).encode(texts, normalize_embeddings=True, show_progress_bar=False)
            arrays["embedding"] = persistence.lag_sums(vectors @ vectors.T)
        return arrays


class TokenRepeats(Measurement):
    """One part for all documents, since they decide together which tokens are common."""

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        return [lambda: {"repeats": repeat_sums((d.load_whole() for d in sample.documents(subject)), subject.context)}]


def _jaccard(texts: list[str]) -> np.ndarray:
    words = [set(_WORD.findall(text.lower())) - _FUNCTION_WORDS for text in texts]
    columns = {word: column for column, word in enumerate(set().union(*words))}
    holds = np.zeros((len(words), len(columns)), np.float32)
    for row, own in enumerate(words):
        holds[row, [columns[word] for word in own]] = 1
    shared = (holds @ holds.T).astype(np.float64)
    return shared / np.maximum(1, shared.diagonal() + shared.diagonal()[:, None] - shared)


@cache
def _embedder(device: str) -> Any:
    try:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(EMBEDDING_MODEL, device=device)
    except (ImportError, OSError) as error:
        raise HropeError(
            f"The embedding statistics need the `pretrained` extra and a download of {EMBEDDING_MODEL} "
            f"({error}). Install it, or set analysis.corpus_stats.embeddings=false."
        ) from error


def statistics_of(data: Arrays, resampling: Resampling) -> Arrays:
    """The replicates of each statistic, from the arrays of both measurements."""
    totals = {key: np.tensordot(resampling.weights, values, axes=1) for key, values in data.items()}
    count, total, squares = totals["moments"].T
    with np.errstate(invalid="ignore"):
        mean = total / count
        variation = np.sqrt(np.maximum(squares / count - mean**2, 0)) / mean
    statistics = {
        "repeat_well": repeat_well(data["repeats"], resampling.weights),
        "lexical_excess": persistence.excess(totals["lexical"])[:, 0],
        "lexical_half_lag": persistence.half_lag(totals["lexical"]),
        "length_mean": mean,
        "length_median": persistence.histogram_median(totals["histogram"]),
        "length_cv": variation,
    }
    if "embedding" in totals:
        statistics["embedding_cosine"] = persistence.similarity(totals["embedding"])[:, 0]
        statistics["embedding_excess"] = persistence.excess(totals["embedding"])[:, 0]
        statistics["embedding_half_lag"] = persistence.half_lag(totals["embedding"])
    return statistics
