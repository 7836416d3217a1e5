"""The benchmark as an analysis: three questions about the scores of other analyses, its tables and its figure."""

import json
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd
from pydantic import SkipValidation

from hrope.analyses.task import SOLVED
from hrope.benchmark.plan import LEARNING_RATE, Entry, as_overrides
from hrope.config.evaluation import Margins
from hrope.evaluation.analysis import Analysis, Findings
from hrope.evaluation.plots import ReportFigure
from hrope.evaluation.ranking import Ranking, Standing, ranked_figure, ranked_table
from hrope.evaluation.tables import Table, TableLine, estimate, sentence
from hrope.evaluation.verdicts import CORRECTED, Question
from hrope.runs.differences import partition


class Score(NamedTuple):
    title: str
    higher_is_better: bool


SCORES = {  # by their quantities in results.csv
    "mean_accuracy": Score("Accuracy on {}", True),
    "loss": Score("Loss on {}", False),
    "best_loss_beyond": Score("Loss on {} beyond the training length", False),
    "saved_near": Score("Loss saved on a repeated passage of {}", True),
}
_CAN_COPY = 0.5  # the nats that a model saves on a repeated passage, from which on it is said to copy
_LONGER = 1, 3, 8  # the multiples of the steps at which a win on text is checked


@dataclass(frozen=True)
class ArmQuestion(Question):
    """A question about some differences between arms. Each arm's scores are one family for Holm's correction."""

    differences: frozenset[tuple[str, ...]] = frozenset()  # each as its corpus, quantity, model and control

    def shown(self, rows: Iterable[TableLine]) -> list[TableLine]:
        return super().shown(row for row in rows if _difference(row) in self.differences)

    def families(self, rows: Iterable[TableLine]) -> list[list[TableLine]]:
        """So an arm's verdicts do not change when another arm joins the trial."""
        return partition(self.answers(rows), lambda row: row.model)


def _difference(row: TableLine) -> tuple[str, ...]:
    return row.corpus, row.quantity, row.model, row.control


def _lead(gap: TableLine) -> float:
    """How far the model is ahead of its opponent."""
    return gap.value if gap.quantity in _HIGHER_IS_BETTER else -gap.value


_GAPS = f"({'|'.join(SCORES)})_gap"
_HIGHER_IS_BETTER = tuple(f"{quantity}_gap" for quantity, score in SCORES.items() if score.higher_is_better)
QUESTIONS = [
    ArmQuestion(text, _GAPS, "below", opposite=_HIGHER_IS_BETTER)
    for text in (
        "Is the encoding better than the baseline?",
        "Is the encoding better than its random-label control?",
        "Is the random-label control better than the baseline?",
    )
]
AGAINST_BASELINE, AGAINST_CONTROL, CONTROL_AGAINST_BASELINE = QUESTIONS


def wins(rows: pd.DataFrame) -> pd.DataFrame:
    """The judged rows in which an encoding is better than the baseline."""
    return rows[(rows["question"] == AGAINST_BASELINE.text) & (rows["verdict"] == "yes")]


class Benchmark(Analysis):
    """The summary of a benchmark. It measures nothing, and is given the rows of the other analyses."""

    model_config = {"arbitrary_types_allowed": True}
    name = "benchmark"
    title = "Is each encoding better than the baseline?"

    entries: SkipValidation[list[Entry]]

    def asks(self, rows: pd.DataFrame) -> list[Question]:
        arms = {entry.arm.name: entry.arm for entry in self.entries}
        gaps = rows[(rows["run"] == "") & rows["quantity"].str.fullmatch(_GAPS)]
        against_baseline: list[TableLine] = []
        against_control: list[TableLine] = []
        of_control: list[TableLine] = []
        for (model, _, _), own in gaps.groupby(["model", "corpus", "quantity"]):
            is_against_control = own["control"] == arms[model].control
            against_control += own[is_against_control].itertuples()
            # A twin is RoPE too, so the harder of the two opponents stands for the baseline.
            hardest = sorted(own[~is_against_control].itertuples(), key=_lead)[:1]
            (of_control if arms[model].is_control else against_baseline).extend(hardest)
        # The wins choose where a control is trained, so its p is corrected for all the scores that could have won.
        scores = len(gaps.drop_duplicates(["corpus", "quantity"]))
        return [
            replace(question, differences=frozenset(map(_difference, asked)), least_tests=least)
            for question, asked, least in (
                (AGAINST_BASELINE, against_baseline, 0),
                (AGAINST_CONTROL, against_control, scores),
                (CONTROL_AGAINST_BASELINE, of_control, scores),
            )
        ]

    def _scores(self, rows: pd.DataFrame) -> Iterator[tuple[list[Entry], str, pd.DataFrame, Ranking]]:
        """For each task or corpus and each of its scores: the entries, the quantity, its rows, and the ranking."""
        rows = rows[(rows["run"] == "") & rows["x"].isna()]
        for entries in partition(self.entries, lambda entry: entry.corpus):
            here = rows[rows["corpus"] == entries[0].corpus]
            for quantity, (title, higher_is_better) in SCORES.items():
                own = here[here["quantity"].isin([quantity, f"{quantity}_gap", "seeds_solved"])]
                if quantity not in set(own["quantity"]):
                    continue
                standings = [_standing(entry, own[own["model"] == entry.arm.name], quantity) for entry in entries]
                published = _published(entries[0], standings[0], quantity)["value"]
                elsewhere = published.drop([entry.arm.built_in for entry in entries], errors="ignore").to_dict()
                title = title.format(entries[0].corpus)
                is_relative = not higher_is_better  # the losses
                ranking = Ranking(title, standings[0].model, higher_is_better, standings, is_relative, elsewhere)
                yield entries, quantity, own, ranking

    def rank_records(self, rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
        """The rows of results.csv with each arm's rank. Their `variant` names the score."""
        for entries, quantity, _, ranking in self._scores(rows):
            record = {"analysis": self.name, "corpus": entries[0].corpus, "quantity": "rank", "variant": quantity}
            note = f"of {len(ranking.scores)}; the best is {next(iter(ranking.scores))}"
            for standing in ranking.standings:
                yield record | {"model": standing.model, "value": ranking.rank(standing), "status": "ok", "note": note}

    def tables(self, findings: Findings) -> list[Table]:
        rows = findings.rows
        scores = list(self._scores(rows))
        margins = findings.study.settings.margin
        notes = [
            "Accuracy is the mean over 1, 2 and 4 times the training size. Losses are in nats a token.",
            "Intervals cover held-out examples or documents, and the fresh seeds. They are not corrected, but p and "
            "the verdicts are, for the number of each encoding's scores. Ranks go by the means alone.",
            margins.in_words(),
            f"A seed has solved a task if its accuracy at the training size is at least {SOLVED:g}.",
            "A control is trained only where its encoding is better than the baseline.",
        ]
        notes += _caveats(pd.concat([own for _, _, own, _ in scores]))
        for entries, quantity, _, ranking in scores:
            notes += _disagreement(entries[0], ranking, quantity, margins)
            if quantity == "saved_near" and ranking.standings[0].value < _CAN_COPY:
                notes.append(
                    f"{ranking.baseline} hardly copies from its context yet, so an encoding may lead on "
                    f"{entries[0].corpus} only because it learns that sooner."
                )

        settings: list[list[str] | str] = []
        for corpus, own in rows[rows["quantity"] == "setting"].groupby("corpus", sort=False):
            settings.append(str(corpus))
            for row in own.itertuples():
                values = as_overrides(json.loads(row.variant))
                settings.append([row.model, " ".join(values) or "diverged at every value"])
                if row.note:
                    settings.append(["", row.note])
        parameters, speeds = (rows[rows["quantity"] == quantity].itertuples() for quantity in ("parameters", "speed"))
        costs: list[list[str] | str] = [
            [count.model, f"{count.value:,.0f}", estimate(speed, False)]
            for count, speed in zip(parameters, speeds, strict=True)
        ]
        speed = f"steps a second over {self.entries[0].arm.name}'s"
        return [
            ranked_table(self.name, [ranking for *_, ranking in scores], notes),
            Table("settings", "The settings that validation chose", ["model", "setting"], settings),
            Table("cost", "The size and the training speed", ["model", "parameters", speed], costs),
        ]

    def figures(self, findings: Findings) -> list[ReportFigure]:
        caption = "Each encoding's scores with their 95% intervals. The vertical lines mark the baseline's."
        rankings = [ranking for *_, ranking in self._scores(findings.rows)]
        return [ReportFigure(self.name, caption, ranked_figure(rankings))]

    def checks_of_wins(self, rows: pd.DataFrame) -> Iterator[str]:
        """For each encoding that wins on text, the commands that show whether its lead lasts in longer training."""
        winners = {(row.model, row.corpus) for row in wins(rows).itertuples()}
        for baseline, *others in partition(self.entries, lambda entry: entry.corpus):
            for winner in others:
                if winner.settings.task or (winner.arm.name, winner.corpus) not in winners:
                    continue
                yield f"To see whether the lead of {winner.arm.name} on {winner.corpus} lasts in longer training:"
                root = f"{winner.settings.run_root}_trend"
                steps = ",".join(str(multiple * winner.settings.steps) for multiple in _LONGER)
                # Both arms get one learning rate, so that their runs are matched. Each keeps its own best base.
                shared = {LEARNING_RATE: winner.chosen[LEARNING_RATE]}
                for entry in (winner, baseline):
                    values = [f"++{text}" for text in as_overrides(entry.chosen | shared)]
                    overrides = [*entry.overrides, *values, f"steps={steps}", "seed=0,1,2", f"run_root={root}"]
                    last = {override.lstrip("+").partition("=")[0]: override for override in overrides}
                    yield "  " + shlex.join(["hrope-train", "-m", *last.values()])
                against = f"baseline={baseline.first_job.settings.model.title}"
                trend = ["trend=steps", against, "analysis=[loss,retrieval]", "allow_code=true"]
                yield "  " + shlex.join(["hrope-evaluate", f"runs={root}", *trend])


def _standing(entry: Entry, rows: pd.DataFrame, quantity: str) -> Standing:
    """An entry's standing, from its own pooled rows. The difference from the baseline comes first."""
    by_quantity = {row.quantity: row for row in rows.itertuples()}
    gaps = rows[rows["quantity"] == f"{quantity}_gap"].itertuples()
    gaps = sorted(gaps, key=lambda gap: (gap.control == entry.arm.control, not gap.verdict))
    solved = by_quantity.get("seeds_solved")
    seeds = f"{solved.value:g} of {solved.n_seeds}" if solved else ""
    differences = {gap.control: gap for gap in gaps}
    return Standing(entry.arm.name, by_quantity.get(quantity), differences, seeds, entry.arm.is_control)


def _published(baseline: Entry, standing: Standing, quantity: str) -> pd.DataFrame:
    """The leaderboard's lines for one score, by model.

    Python's library differs between versions of Python, so scores on text are shifted until the baseline's agree.
    """
    lines = baseline.published[baseline.published["quantity"] == quantity].set_index("model")
    if baseline.settings.task or baseline.arm.built_in not in lines.index:
        return lines
    return lines.assign(value=lines["value"] + standing.value - lines["value"][baseline.arm.built_in])


def _disagreement(baseline: Entry, ranking: Ranking, quantity: str, margins: Margins) -> Iterator[str]:
    """Say if the baseline's score is outside the range of the leaderboard's seeds, and not equivalent to their mean."""
    value = ranking.standings[0].value
    margin = margins.accuracy if baseline.settings.task else margins.loss
    for line in baseline.published.itertuples():
        is_own = line.model == baseline.arm.built_in and line.quantity == quantity
        if is_own and abs(value - line.value) > margin and not line.lowest <= value <= line.highest:
            yield (
                f"{ranking.title} disagrees with the leaderboard: {ranking.baseline} has {value:.3f} here, and "
                f"{line.value:.3f} there. The verdicts rest on the runs here, but the ranks are less sure."
            )


def _caveats(rows: pd.DataFrame) -> list[str]:
    """Each caveat of a score, with where it holds. The notes already say that the intervals are not corrected."""
    places: dict[str, dict[str, None]] = {}
    for row in rows.itertuples():
        caveats = [str(flag) for flag in row.flags if flag != CORRECTED and (flag.is_caveat or row.status != "ok")]
        if row.interval_caveat:
            caveats.append(f"the interval covers {row.interval}")
        for caveat in caveats:
            places.setdefault(caveat, {})[f"{row.model} on {row.corpus}"] = None
    return [sentence(f"{caveat} ({'; '.join(where)})") for caveat, where in places.items()]
