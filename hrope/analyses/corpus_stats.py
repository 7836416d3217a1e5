"""Statistics of a corpus's held-out text, which need no trained model. Does any of them predict the depth?

Each corpus gets its statistics, and each two corpora their differences. From five corpora on there is also the atlas,
which ranks the statistics by how well they predict the gap in depth, and each of the depth's two parts.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes

from data_modules.heldout import HeldOutDocument
from hrope.analyses.common import across_corpora, by_model_and_control, common_seeds, control_flags, is_graft, rule_of
from hrope.analyses.well.fits import AnalysisOfWells
from hrope.core.errors import HropeError
from hrope.evaluation.analysis import LOG_ATTENTION, Findings
from hrope.evaluation.groups import Pair
from hrope.evaluation.measurement import Arrays, Measurement, PerDocument, Sample
from hrope.evaluation.plots import ReportFigure, panels, wrap
from hrope.evaluation.rows import Flag, ResultRow, caveat
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, listing, tabulate
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.runs.differences import partition
from hrope.stats.corpora import (
    excess,
    half_lag,
    histogram_median,
    lag_sums,
    left_out_errors,
    rank_test,
    repeat_sums,
    repeat_well,
    similarity,
)
from hrope.stats.intervals import Estimate, difference, divide, estimate_sum

ORDER = caveat("order", "larger in the corpus where the well is {}")
LEFT_OUT = caveat("left_out", "without {}, where it could not be measured")
BEST = caveat("best", "the best statistic is the {}, and p allows for that choice")
NOT_RANKED = Flag("not_ranked", "some corpus has no value, or all have the same")

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FEWEST_CORPORA = 5  # that an atlas needs
STATISTICS = {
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
OUTCOMES = {"gap": "gap in depth", "text": "shared part", "coordinate": "coordinate's part"}
# For each outcome, the labels that its curves go by, and the factors of the model's depth and of the control's.
_DEPTHS = {"gap": ("within", [1, -1]), "text": ("true", [0, 1]), "coordinate": ("true", [1, -1])}
_MEASURES = {"rho": "rank correlation", "p": "corrected p", "error": "error, left out"}
_MOST_PARAGRAPHS = 200  # of a document, that are compared with one another
_LONGEST = 4096  # tokens; longer paragraphs share the histogram's last bin
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_]{3,}")
_FUNCTION_WORDS = frozenset(
    """about after all also and any are because been before being between both but can could did does each for
    from had has have her here him his how into its may more most not now off one only other our out over own said
    same she should some such than that the their them then there these they this those through too under unk upon
    very was were what when where which while who why will with would you your""".split()  # noqa: SIM905
)


class ParagraphStatistics(PerDocument):
    """The lengths of a document's paragraphs, and how alike its paragraphs are at each lag."""

    embeddings: bool

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        whole = document.load_whole()
        lengths = np.diff(whole.paragraph_starts, append=len(whole))
        paragraphs = np.split(whole.tokens, whole.paragraph_starts[1:])[:_MOST_PARAGRAPHS]
        texts = [subject.decode(torch.from_numpy(tokens)) for tokens in paragraphs]
        arrays = {
            "lexical": lag_sums(_jaccard(texts)),
            "moments": np.array([len(lengths), lengths.sum(), lengths @ lengths], float),
            "histogram": np.bincount(lengths.clip(max=_LONGEST), minlength=_LONGEST + 1),
        }
        if self.embeddings:
            vectors = _embedder(subject.device).encode(texts, normalize_embeddings=True, show_progress_bar=False)
            arrays["embedding"] = lag_sums(vectors @ vectors.T)
        return arrays


class TokenRepeats(Measurement):
    """The sums of the repeat well. All documents are one part, since they decide together which tokens are common."""

    def measure_whole(self, subject: Subject, sample: Sample) -> Arrays:
        texts = (document.load_whole() for document in sample.documents(subject))
        return {"repeats": repeat_sums(texts, subject.context)}


def _jaccard(texts: list[str]) -> np.ndarray:
    """For each two texts, the share of all their content words that both have."""
    words = [set(_WORD.findall(text.lower())) - _FUNCTION_WORDS for text in texts]
    columns = {word: column for column, word in enumerate(set().union(*words))}
    holds = np.zeros((len(words), len(columns)), np.float32)
    for row, own in enumerate(words):
        holds[row, [columns[word] for word in own]] = 1
    shared = (holds @ holds.T).astype(float)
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


def _statistics(data: Arrays, weights: np.ndarray) -> Arrays:
    """Return each statistic's replicates, from both measurements' arrays and the weights [replicates, documents]."""
    totals = {key: np.tensordot(weights, values, axes=1) for key, values in data.items()}
    count, total, squares = totals["moments"].T
    mean = divide(total, count)
    statistics = {
        "repeat_well": repeat_well(data["repeats"], weights),
        "lexical_excess": excess(totals["lexical"])[:, 0],
        "lexical_half_lag": half_lag(totals["lexical"]),
        "length_mean": mean,
        "length_median": histogram_median(totals["histogram"]),
        "length_cv": divide(np.sqrt(np.maximum(divide(squares, count) - mean**2, 0)), mean),
    }
    if "embedding" in totals:
        statistics["embedding_cosine"] = similarity(totals["embedding"])[:, 0]
        statistics["embedding_excess"] = excess(totals["embedding"])[:, 0]
        statistics["embedding_half_lag"] = half_lag(totals["embedding"])
    return statistics


class CorpusStats(AnalysisOfWells):
    name = "corpus_stats"
    title = "What are the corpora like?"
    questions = (
        Question("Does a statistic of the text predict the depth across corpora?", ".*_best_rho", "either side"),
        Question("Do the corpora differ in this?", ".*_difference", "either side", main=False),
    )
    titles = STATISTICS | {
        f"{name}_best_rho": f"best rank correlation with the {title}" for name, title in OUTCOMES.items()
    }
    units = {".*_(rho|p)$": "", "atlas|.*_error": LOG_ATTENTION, "length_me": "tokens", ".*half_lag": "paragraphs"}
    changes_with_training = False
    terms = {
        "Repeat well": "The log of how often a rare token recurs two paragraphs back, against inside its own paragraph "
        "at the same distance. It needs no model."
    }

    embeddings: bool = False  # adds three statistics, which need the pretrained extra and a download

    def measurements(self, subject: Subject) -> list[Measurement]:
        """Only the wells. The text's own statistics need one subject for each corpus, which `summarise` picks."""
        return self.well.measurements(subject)

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        resamplings = {}  # by the group that stands for a corpus
        statistics = {}  # each statistic's replicates, by corpus and name
        for peers in partition(study.groups, lambda group: group.corpus):
            group = replace(peers[0], label="")
            data = study.data(group.first, ParagraphStatistics(embeddings=self.embeddings))
            resampling = study.sampling(group).resample(data["moments"][:, 0] > 0)
            resamplings[group] = resampling
            statistics[group.corpus] = _statistics(data | study.data(group.first, TokenRepeats()), resampling.weights)
            for name, replicates in statistics[group.corpus].items():
                yield ResultRow(group, name, resampling.estimate(replicates[:, None]), axis="")

        for first, second in combinations(resamplings, 2):
            deeper = self._deeper(study, first.corpus, second.corpus)
            for name, replicates in statistics[first.corpus].items():
                subtracted = -statistics[second.corpus][name]
                gap = estimate_sum(
                    [(resamplings[first], replicates[:, None]), (resamplings[second], subtracted[:, None])]
                )
                row = ResultRow(Pair(first, second), f"{name}_difference", gap, axis="")
                if deeper and gap.significant:
                    larger = first if gap.value > 0 else second
                    row = replace(row, flags=(ORDER("deeper" if larger.corpus == deeper else "shallower"),))
                yield row

        for series in by_model_and_control(study.pairs):
            if len(series) >= FEWEST_CORPORA:
                yield from self._atlas_rows(study, series, statistics)

    def _deeper(self, study: Study, *corpora: str) -> str | None:
        """Return the one of two corpora where a model with real labels has a significantly deeper well, if any."""
        real = [
            group for group in study.groups if group.corpus in corpora and rule_of(group.first, self.axis) == "real"
        ]
        for series in partition(real, lambda group: group.label):
            seeds = common_seeds(series)
            if len(seeds) > 1:
                fits = (self.well.wells(study, group.at_seeds(seeds), bootstrap=False) for group in series)
                (first, _), (second, _) = (fit.contrast("u_star") for fit in fits)  # blank without a well
                every_seed = [True] * len(seeds)
                gap = difference(first, second, every_seed, every_seed)
                return series[gap.value > 0].corpus if gap.significant else None
        return None

    def _atlas_rows(self, study: Study, series: list[Pair], statistics: dict[str, Arrays]) -> Iterator[ResultRow]:
        """For one model and control, give each outcome on each corpus, and how well each statistic predicts it."""
        for outcome, (binning, factors) in _DEPTHS.items():
            if outcome == "gap" and is_graft(series[0]):
                continue
            values = {}
            lacking = []
            for pair in series:
                estimate = self.well.curves(study, binning, pair.model, pair.control, bootstrap=False).depth(factors)
                yield ResultRow(pair, f"atlas_{outcome}", estimate)
                if np.isfinite(estimate.value):
                    values[pair] = estimate.value
                else:
                    lacking.append(pair.model.corpus)
            flags = control_flags(series[0], self.axis)
            if lacking:
                flags += (LEFT_OUT(", ".join(lacking)),)
            if len(values) >= FEWEST_CORPORA:
                yield from _ranking_rows(outcome, values, statistics, flags)

    def tables(self, findings: Findings) -> Iterator[Table]:
        yield listing(self.name, "Statistics of the held-out text", findings.pooled(*STATISTICS).itertuples())
        lines: list[list[Cell] | str] = []
        for found, outcome in product(findings.by_subject(), OUTCOMES):
            if base := found.get(f"{outcome}_by_nothing_error"):
                lines.append(f"The {OUTCOMES[outcome]}, {base.model} against {base.control} on {base.corpus}")
                for name, title in (STATISTICS | {"nothing": "none: the others' mean"}).items():
                    cells = [found.get(f"{outcome}_by_{name}_{measure}") for measure in _MEASURES]
                    if any(cells):
                        lines.append([title, *cells])
        note = "Each p is corrected for the number of statistics. The error is a root mean square over the corpora."
        yield tabulate("atlas", "What predicts the depth", ["statistic", *_MEASURES.values()], lines, note)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        statistics = findings.plotted(*STATISTICS)
        cases = list(product(statistics["quantity"].unique(), OUTCOMES))
        outcomes = findings.pooled(*(f"atlas_{outcome}" for outcome in OUTCOMES))
        for number, ((model, control), own) in enumerate(outcomes.groupby(["model", "control"], sort=False), start=1):
            figure, axes = panels([""] * len(cases), size=(3.6, 2.7))
            for ax, (name, outcome) in zip(axes, cases, strict=True):
                scatter(ax, statistics[statistics["quantity"] == name], own[own["quantity"] == f"atlas_{outcome}"])
                ax.set(xlabel=STATISTICS[name], ylabel=OUTCOMES[outcome])
            caption = f"Each statistic of the text against the depth of {model} and {control}, with 95% intervals."
            yield ReportFigure("atlas" if number == 1 else f"atlas_{number}", caption, figure)


def _ranking_rows(
    outcome: str, by_pair: dict[Pair, float], statistics: dict[str, Arrays], flags: tuple[Flag, ...]
) -> Iterator[ResultRow]:
    """Give each statistic's rank correlation with an outcome over the corpora, its p, and its error of prediction."""
    pairs = list(by_pair)
    values = np.array(list(by_pair.values()))
    # A line for each corpus. A statistic's first replicate is its value on the whole sample.
    table = pd.DataFrame([pd.DataFrame(statistics[pair.model.corpus]).iloc[0] for pair in pairs])
    ranked = table.loc[:, np.isfinite(table).all() & (table.nunique() > 1)]
    about = across_corpora(pairs, f"{len(pairs)} corpora")
    seeds = min(len(pair.model.subjects) for pair in pairs)

    def row(ending: str, value: float, *own_flags: Flag, p: float = np.nan) -> ResultRow:
        return ResultRow(about, f"{outcome}_{ending}", Estimate(value, n_seeds=seeds, p=p), flags=flags + own_flags)

    def error(statistic: np.ndarray | None) -> float:
        return np.sqrt(np.mean(left_out_errors(statistic, values) ** 2))

    yield row("by_nothing_error", error(None))
    if not ranked.empty:
        correlations, p_values = rank_test(ranked.to_numpy().T, values)
        best = p_values.argmin()
        yield row("best_rho", correlations[best], BEST(STATISTICS[ranked.columns[best]]), p=p_values[best])
        for name, correlation, p in zip(ranked, correlations, p_values, strict=True):
            yield row(f"by_{name}_rho", correlation)
            yield row(f"by_{name}_p", p)
            yield row(f"by_{name}_error", error(ranked[name].to_numpy()))
    for name in table.columns.difference(ranked.columns):
        yield row(f"by_{name}_rho", np.nan, NOT_RANKED)


def scatter(ax: Axes, statistic: pd.DataFrame, outcome: pd.DataFrame) -> None:
    """Draw a named point for each corpus, with the intervals of both its rows of results."""
    plot = partial(ax.plot, color="#0072B2")
    for row in statistic.merge(outcome, on="corpus").itertuples():
        x = row.value_x
        y = row.value_y
        plot([row.ci_low_x, row.ci_high_x], [y, y], [x, x], [row.ci_low_y, row.ci_high_y], alpha=0.35, linewidth=1)
        plot(x, y, "o")
        ax.annotate(wrap(row.corpus, 24), (x, y), (3, 3), textcoords="offset points", fontsize=7)
    ax.axhline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
