"""Does any model-free statistic of the corpora give the order of their depths?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from hrope.analyses.corpus_stats import atlas
from hrope.analyses.corpus_stats.text import TITLES, ParagraphStatistics, TokenRepeats, statistics_of
from hrope.analyses.well import AnalysisOfWells
from hrope.evaluation.analysis import LOG_ATTENTION
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.plots import ReportFigure
from hrope.evaluation.rows import ResultRow, caveat
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table, listing
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.runs.differences import partition
from hrope.stats.intervals import estimate_sum

ORDER = caveat("order", "larger in the corpus where the well is {}")


class CorpusStats(AnalysisOfWells):
    name = "corpus_stats"
    title = "What are the corpora like?"
    questions = atlas.QUESTION, Question("Do the corpora differ in this?", ".*_difference", "either side", main=False)
    titles = TITLES | atlas.TITLES
    units = {".*_(rho|p)$": "", "atlas|.*_error": LOG_ATTENTION, "length_me": "tokens", ".*half_lag": "paragraphs"}
    changes_with_training = False
    terms = {
        "Repeat well": "The log of how often a rare token recurs two paragraphs back, against inside its own paragraph "
        "at the same distance. It needs no model."
    }

    embeddings: bool = False  # adds three statistics, which need the pretrained extra and a download

    def measurements(self, subject: Subject) -> list[Measurement]:
        """Only the wells. The text's own statistics need one subject per corpus, which `summarise` picks."""
        return self.well.measurements(subject)

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        corpora = []
        for peers in partition(groups, lambda group: group.corpus):
            corpus = replace(peers[0], label="")
            data = study.data(corpus.first, ParagraphStatistics(embeddings=self.embeddings))
            data = data | study.data(corpus.first, TokenRepeats())
            resampling = study.sampling(corpus).resample(data["moments"][:, 0] > 0)
            statistics = statistics_of(data, resampling)
            corpora.append((corpus, resampling, statistics))
            for name, replicates in statistics.items():
                yield ResultRow(corpus, name, resampling.estimate(replicates[:, None]), axis="")
        for (a, sample_a, of_a), (b, sample_b, of_b) in combinations(corpora, 2):
            deeper = self._deeper(study, groups, a.corpus, b.corpus)
            for name in of_a:
                difference = estimate_sum([(sample_a, of_a[name][:, None]), (sample_b, -of_b[name][:, None])])
                order = ORDER("deeper" if (difference.value > 0) == (deeper == a.corpus) else "shallower")
                flags = (order,) * (difference.significant and deeper is not None)
                yield ResultRow(Pair(a, b), f"{name}_difference", difference, flags=flags, axis="")
        values = {corpus.corpus: {name: r[0] for name, r in statistics.items()} for corpus, _, statistics in corpora}
        yield from atlas.rows(study, pairs, self.well.within, values)

    def tables(self, findings: Findings) -> Iterator[Table]:
        yield listing(self.name, "Statistics of the held-out text", findings.pooled(*TITLES).itertuples())
        yield from atlas.tables(findings)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        return atlas.figures(findings)

    def _deeper(self, study: Study, groups: list[Group], a: str, b: str) -> str | None:
        """The corpus in which a model with real labels has the deeper well, if that is significant."""
        real = [g for g in groups if g.first.description.settings.get(f"model.axes.{self.axis}.rule") == "real"]
        for family in partition((g for g in real if g.corpus in (a, b)), lambda group: group.label):
            if len(family) == 2 and len(seeds := family[0].seeds & family[1].seeds) > 1:
                first, second = (self.well.wells(study, group.at_seeds(seeds), bootstrap=False) for group in family)
                if first.status() != "ok" or second.status() != "ok":
                    return None
                depths = [wells.replicates(0, "u_star") for wells in (first, second)]
                difference = estimate_sum([(first.resampling, depths[0]), (second.resampling, -depths[1])])
                return family[difference.value > 0].corpus if difference.significant else None
        return None
