"""Does any model-free statistic of the corpora give the order of their depths?"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import torch

from data_modules.heldout import HeldOutDocument
from hrope.analyses.well import AnalysisOfWells
from hrope.core.errors import HropeError
from hrope.evaluation.findings import Answer, Findings, flag_of
from hrope.evaluation.groups import Group, Pair, partition
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument
from hrope.evaluation.rows import Flag, ResultRow
from hrope.evaluation.study import Study
from hrope.evaluation.tables import estimate
from hrope.model.subject import Subject
from hrope.stats import persistence
from hrope.stats.intervals import Resampling, estimate_sum

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SEPARATES, DOES_NOT_SEPARATE = Flag("separates", "separates them"), Flag("does_not_separate", "does not separate them")
DEEPER = Flag("deeper", "larger where the well is deeper")
SHALLOWER = Flag("shallower", "larger where the well is shallower")
ORDER_UNKNOWN = Flag("order_unknown", "the order of the depths is not known")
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


def _jaccard(texts: list[str]) -> np.ndarray:
    words = [set(_WORD.findall(text.lower())) - _FUNCTION_WORDS for text in texts]
    return np.array([[len(a & b) / max(1, len(a | b)) for b in words] for a in words])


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


class CorpusStats(AnalysisOfWells):
    name = "corpus_stats"
    changes_with_training = False

    embeddings: bool = False  # adds three statistics, which need the pretrained extra and a download

    def measurements(self, subject: Subject) -> list[Measurement]:
        """Only the wells. The text's own statistics need one subject per corpus, which `summarise` picks."""
        return [self.well.cells(subject)]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        corpora = []
        for peers in partition(groups, lambda group: group.corpus):
            corpus = replace(peers[0], label="")
            data = study.data(corpus.first, ParagraphStatistics(embeddings=self.embeddings))
            resampling = study.sampling(corpus).resample(data["moments"][:, 0] > 0)
            statistics = _statistics(data, resampling)
            corpora.append((corpus, resampling, statistics))
            for name, replicates in statistics.items():
                yield ResultRow(corpus, name, resampling.estimate(replicates[:, None]), axis="")
        for (a, sample_a, of_a), (b, sample_b, of_b) in combinations(corpora, 2):
            deeper = self._deeper(study, groups, a.corpus, b.corpus)
            for name in of_a:
                difference = estimate_sum([(sample_a, of_a[name][:, None]), (sample_b, -of_b[name][:, None])])
                order = ORDER_UNKNOWN
                if deeper is not None:
                    order = DEEPER if (difference.value > 0) == (deeper == a.corpus) else SHALLOWER
                flags = (SEPARATES, order) if difference.resolved else (DOES_NOT_SEPARATE,)
                yield ResultRow(Pair(a, b), f"{name}_difference", difference, flags=flags, axis="")

    def answers(self, findings: Findings) -> Iterator[Answer]:
        rows = findings.pooled()
        for quantity, pairs in rows[rows["control"] != ""].groupby("quantity", sort=False):
            orders, verdict = [flag_of(row, DEEPER, SHALLOWER) for row in pairs.itertuples()], "Unresolved."
            if DEEPER in orders and SHALLOWER in orders:
                verdict = "No: it orders some pairs of corpora one way and some the other."
            elif None not in orders:
                verdict = f"Yes, it is {orders[0]}{', but any two corpora have some order' * (len(orders) == 1)}."
            evidence = ". ".join(f"{r.corpus} less {r.control}: {estimate(r)}, {r.note}" for r in pairs.itertuples())
            question = "Does a statistic of the corpora give the order of their depths?"
            yield Answer(question, str(quantity).removesuffix("_difference"), verdict, evidence + ".")

    def _deeper(self, study: Study, groups: list[Group], a: str, b: str) -> str | None:
        """The corpus in which a model with real labels has the deeper well, if that is resolved."""
        real = [g for g in groups if g.first.description.settings.get(f"model.axes.{self.axis}.rule") == "real"]
        for family in partition((g for g in real if g.corpus in (a, b)), lambda group: group.label):
            if len(family) == 2 and len(seeds := family[0].seeds & family[1].seeds) > 1:
                first, second = (self.well.wells(study, group.at_seeds(seeds), bootstrap=False) for group in family)
                if first.status() != "ok" or second.status() != "ok":
                    return None
                depths = [wells.replicates(0, "u_star") for wells in (first, second)]
                difference = estimate_sum([(first.resampling, depths[0]), (second.resampling, -depths[1])])
                return family[difference.value > 0].corpus if difference.resolved else None
        return None


def _statistics(data: Arrays, resampling: Resampling) -> Arrays:
    totals = {key: np.tensordot(resampling.weights, values, axes=1) for key, values in data.items()}
    count, total, squares = totals["moments"].T
    with np.errstate(invalid="ignore"):
        mean = total / count
        variation = np.sqrt(np.maximum(squares / count - mean**2, 0)) / mean
    statistics = {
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
