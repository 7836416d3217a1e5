"""Does any model-free statistic of the corpora give the order of their depths?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, islice

from hrope.analyses.corpus_stats import atlas
from hrope.analyses.corpus_stats.text import ParagraphStatistics, TokenRepeats, statistics_of
from hrope.analyses.well import AnalysisOfWells
from hrope.evaluation.findings import Answer, Findings, flag_of
from hrope.evaluation.groups import Group, Pair, partition
from hrope.evaluation.measurement import Measurement
from hrope.evaluation.plots import ReportFigure
from hrope.evaluation.rows import Flag, ResultRow
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table, estimate
from hrope.model.subject import Subject
from hrope.stats.intervals import estimate_sum

SEPARATES, DOES_NOT_SEPARATE = Flag("separates", "separates them"), Flag("does_not_separate", "does not separate them")
DEEPER = Flag("deeper", "larger where the well is deeper")
SHALLOWER = Flag("shallower", "larger where the well is shallower")
ORDER_UNKNOWN = Flag("order_unknown", "the order of the depths is not known")


class CorpusStats(AnalysisOfWells):
    name = "corpus_stats"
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
                order = ORDER_UNKNOWN
                if deeper is not None:
                    order = DEEPER if (difference.value > 0) == (deeper == a.corpus) else SHALLOWER
                flags = (SEPARATES, order) if difference.resolved else (DOES_NOT_SEPARATE,)
                yield ResultRow(Pair(a, b), f"{name}_difference", difference, flags=flags, axis="")
        values = {corpus.corpus: {name: r[0] for name, r in statistics.items()} for corpus, _, statistics in corpora}
        yield from atlas.rows(study, pairs, self.well.within, values)

    def answers(self, findings: Findings) -> Iterator[Answer]:
        if over_many := list(atlas.answers(findings)):  # a list of all their pairs would bury these
            yield from over_many
            return
        for quantity, pairs in findings.pooled().query("model == '' and control != ''").groupby("quantity", sort=False):
            orders, verdict = [flag_of(row, DEEPER, SHALLOWER) for row in pairs.itertuples()], "Unresolved."
            if DEEPER in orders and SHALLOWER in orders:
                verdict = "No: it orders some pairs of corpora one way and some the other."
            elif None not in orders:
                verdict = f"Yes, it is {orders[0]}{', but any two corpora have some order' * (len(orders) == 1)}."
            evidence = ". ".join(f"{r.corpus} less {r.control}: {estimate(r)}, {r.note}" for r in pairs.itertuples())
            question = "Does a statistic of the corpora give the order of their depths?"
            yield Answer(question, str(quantity).removesuffix("_difference"), verdict, evidence + ".")

    def summary(self, findings: Findings) -> Iterator[str]:
        return (f"Across corpora, for the {a.about}: {a.verdict}" for a in islice(atlas.answers(findings), 1))

    def tables(self, findings: Findings) -> Iterator[Table]:
        yield replace(findings, rows=findings.rows[findings.rows["model"] == ""]).listing()
        yield from atlas.tables(findings)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        return atlas.figures(findings)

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
