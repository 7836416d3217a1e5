"""The benchmark as an analysis: three questions about the scores of three other analyses, a table and a figure.

The engine measures and judges, and the report writes the files.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hrope.analyses import choose_analyses
from hrope.analyses.task import SOLVED
from hrope.benchmark.plan import Arm, Entry, apart, speeds
from hrope.config import EvaluateSettings
from hrope.core.errors import HropeError
from hrope.evaluation.analysis import Analysis, Findings
from hrope.evaluation.cost import parameter_count
from hrope.evaluation.engine import Results, evaluate_study
from hrope.evaluation.groups import form_pairs
from hrope.evaluation.plots import ReportFigure, panels, wrap
from hrope.evaluation.rows import OF_THE_SEARCH, as_frame
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table, TableLine, estimate, p_value, sentence
from hrope.evaluation.tuning import tune
from hrope.evaluation.verdicts import CORRECTED, Question
from hrope.runs.differences import partition
from hrope.runs.folder import read_manifest
from hrope.runs.run import find_runs

SCORES = {  # the quantities of results.csv that are judged, with their titles
    "mean_accuracy": "Accuracy on {}",
    "loss": "Loss on {}",
    "loss_beyond": "Loss on {} beyond the training length",
}
_WORDS = {"yes": "better", "no": "worse"}  # for these verdicts; the others stay as they are
_MARKS: dict[str, dict[str, Any]] = {  # by the verdict against RoPE
    "yes": {"label": "better than RoPE", "color": "#0072B2", "marker": "^"},
    "no": {"label": "worse than RoPE", "color": "#D55E00", "marker": "v"},
    "equivalent": {"label": "equivalent to RoPE", "color": "#009E73", "marker": "D"},
    "not significant": {"label": "no significant difference", "color": "#777777", "marker": "o"},
}
_PLAIN_MARK: dict[str, Any] = {"color": "#000000", "marker": "s"}
_PANELS_IN_A_ROW = 4
_SPEED = "Training speed over RoPE's"


@dataclass(frozen=True)
class ArmQuestion(Question):
    """A question about some pairs of arms. Each arm's scores are one family for Holm's correction."""

    pairs: tuple[tuple[str, str], ...] = ()

    def shown(self, rows: Iterable[TableLine]) -> list[TableLine]:
        return super().shown(row for row in rows if (row.model, row.control) in self.pairs)

    def families(self, rows: Iterable[TableLine]) -> list[list[TableLine]]:
        """So an arm's verdicts do not change when another arm joins the trial."""
        return partition(self.answers(rows), lambda row: row.model)


QUESTIONS = [
    ArmQuestion(text, f"({'|'.join(SCORES)})_gap", "below", opposite="mean_accuracy_gap")
    for text in (
        "Is the encoding better than RoPE?",
        "Is the encoding better than its random-label control?",
        "Is the random-label control better than RoPE?",
    )
]
AGAINST_ROPE, AGAINST_CONTROL, CONTROL_AGAINST_ROPE = QUESTIONS


def needed_controls(entries: list[Entry], settings: EvaluateSettings) -> list[Entry]:
    """The entries of controls whose encoding is better than RoPE on their task or corpus. A control explains a win."""
    on_trial = [entry for entry in entries if not entry.arm.is_control]
    if len(on_trial) == len(entries):
        return []
    control_of = {entry.arm.name: entry.arm.control for entry in on_trial}
    rows = score(on_trial, settings).rows
    wins = rows[(rows["question"] == AGAINST_ROPE.text) & (rows["verdict"] == "yes")]
    needed = {(control_of[row.model], row.corpus) for row in wins.itertuples()}
    return [entry for entry in entries if entry.arm.is_control and (entry.arm.name, entry.corpus) in needed]


def score(entries: list[Entry], settings: EvaluateSettings, timed: Sequence[Entry] = ()) -> Results:
    """Measure and judge the runs of some entries. The `timed` entries give each arm's parameters and speed."""
    costs = as_frame(_cost_records(list(timed))) if timed else None
    arms = {entry.arm.name: entry.arm for entry in entries}
    summary = Benchmark(arms=list(arms.values()))
    return evaluate_study(_study(entries, settings), choose_analyses(settings.analysis), summary, costs)


def _study(entries: list[Entry], settings: EvaluateSettings) -> Study:
    """The benchmark's own runs under the names of their arms, whatever else lies in their folder."""
    entry_of = {job.folder.resolve(): entry for entry in entries for job in entry.search + entry.fresh()}
    usable, left_out = find_runs(list(map(str, entry_of)), "last", allow_code=True)
    for folder, why in left_out.items():
        if not read_manifest(Path(folder)).has_diverged:
            raise HropeError(f"{folder} cannot be measured. {why} If you delete that folder, it is trained again.")
    runs, searches = tune(usable, left_out, settings)
    for run in runs:
        arm = entry_of[run.folder.resolve()].arm
        controls = tuple(name for name in (entries[0].arm.name, arm.control) if name not in ("", arm.name))
        run.description = replace(run.description, model=arm.name, role=arm.name, controls=controls)
        run.use_corpus(run.corpus, settings.cache_dir)

    # An arm keeps its name on every task and corpus, although its scale differs between them.
    study = Study(list(runs), settings, searches)
    study.groups = [
        replace(group, corpus=entries[0].labels(group.corpus), label=group.first.description.model)
        for group in study.groups
    ]
    for search in searches:
        entry = entry_of[search.candidates[0].folders[0].resolve()]
        search.model = entry.arm.name
        search.corpus = entry.corpus
    # The arms share the model's shape, so whatever else differs in the model is the encoding on trial.
    study.pairs = [
        replace(pair, mismatches=tuple(key for key in pair.mismatches if not key.startswith("model.")))
        for pair in form_pairs(study.groups)[0]
    ]
    study.notices = []  # these were about the earlier names and pairs, and the table has the caveats
    return study


def _cost_records(entries: list[Entry]) -> Iterator[dict[str, Any]]:
    """The rows of results.csv with each arm's parameters and speed. They need no run, so a diverged arm has them."""
    for entry, speed in zip(entries, apart(speeds, entries), strict=True):
        job = entry.search[0]
        parameters = parameter_count(job.settings.model, job.store.info.vocab_size)
        record: dict[str, Any] = {"analysis": "cost", "corpus": entry.corpus, "model": entry.arm.name, "status": "ok"}
        yield record | {"quantity": "parameters", "value": parameters}
        if entry is not entries[0]:
            record |= {"ci_low": speed.low, "ci_high": speed.high, "interval": "timed rounds"}
        yield record | {"quantity": "speed", "value": speed.value, "unit": "steps a second over RoPE's"}


class Benchmark(Analysis):
    """The summary of a benchmark. It measures nothing, and is given the rows of the other analyses."""

    name = "benchmark"
    title = "Is each encoding better than RoPE?"

    arms: list[Arm]  # RoPE first

    def asks(self, rows: pd.DataFrame) -> list[Question]:
        rope = self.arms[0].name
        # The wins choose where a control is trained, so its p is corrected for all the scores that could have won.
        judged = rows[(rows["run"] == "") & rows["quantity"].str.fullmatch(AGAINST_ROPE.quantities)]
        scores = len(judged.drop_duplicates(["corpus", "quantity"]))
        with_control = tuple((arm.name, arm.control) for arm in self.arms)
        of_control = tuple((arm.name, rope) for arm in self.arms if arm.is_control)
        return [
            replace(AGAINST_ROPE, pairs=tuple((arm.name, rope) for arm in self.arms if not arm.is_control)),
            replace(AGAINST_CONTROL, pairs=with_control, least_tests=scores),
            replace(CONTROL_AGAINST_ROPE, pairs=of_control, least_tests=scores),
        ]

    def tables(self, findings: Findings) -> list[Table]:
        scores = Scores(findings.rows)
        search_caveats = (caveat for search in findings.study.searches for caveat in search.caveats(of_edges=False))
        notes = [
            "Accuracy is the mean over 1, 2 and 4 times the training size. Losses are in nats a token.",
            "Intervals cover held-out examples or documents, and the fresh seeds. They are not corrected, but p and "
            "the verdicts are, for the number of each encoding's scores.",
            findings.study.settings.margin.in_words(),
            f"A seed has solved a task if its accuracy at the training size is at least {SOLVED:g}.",
            "* This is the lowest or highest learning rate that was tried, so a better one may lie beyond it.",
            *scores.caveats(),
            *map(sentence, dict.fromkeys(search_caveats)),
        ]
        if any(arm.control for arm in self.arms):
            notes.append("A control is trained only where its encoding is better than RoPE.")
        header = ["", "learning rate", "solved", "estimate [95% interval]", "p", "verdict"]
        return [Table(self.name, "Each encoding against RoPE", header, list(scores.lines()), notes)]

    def figures(self, findings: Findings) -> list[ReportFigure]:
        caption = "Each encoding's scores with their 95% intervals. The vertical lines mark RoPE's."
        return [ReportFigure(self.name, caption, draw(Scores(findings.rows)))]


class Scores:
    """The pooled rows of a benchmark's results, by arm and score. Only `caveats` needs more than results.csv has."""

    def __init__(self, results: pd.DataFrame) -> None:
        by_position = (results["analysis"] == "length") & results["x"].notna()  # their quantity is "loss" too
        self.rows = results[(results["run"] == "") & ~by_position]
        self.arms = list(self.where(quantity="parameters")["model"])
        self.rope = self.arms[0]
        self.cost_corpus = self.where(quantity="parameters")["corpus"].iloc[0]
        tasks = set(self.where(analysis="task")["corpus"])
        corpora = sorted(self.where(analysis="tune")["corpus"].unique(), key=lambda corpus: corpus not in tasks)
        self.titles = {
            (corpus, quantity): title.format(corpus)
            for corpus in corpora
            for quantity, title in SCORES.items()
            if self.one(corpus=corpus, quantity=quantity)
        }

    def where(self, **values: object) -> pd.DataFrame:
        return self.rows[(self.rows[list(values)] == pd.Series(values)).all(axis=1)]

    def one(self, **values: object) -> TableLine | None:
        return next(self.where(**values).itertuples(), None)

    def was_trained(self, arm: str, corpus: str) -> bool:
        return bool(self.one(analysis="tune", model=arm, corpus=corpus))

    def gaps(self, arm: str, corpus: str, quantity: str) -> list[TableLine]:
        """The arm's score less RoPE's, then less its control's."""
        rows = self.where(model=arm, corpus=corpus, quantity=f"{quantity}_gap").itertuples()
        return sorted(rows, key=lambda row: row.control != self.rope)

    def learning_rate(self, arm: str, corpus: str) -> str:
        """The best learning rate, with a star if it is the lowest or the highest that was tried."""
        best = self.one(model=arm, corpus=corpus, quantity="best_validation_loss")
        if best is None:
            return ""
        tried = self.where(model=arm, corpus=corpus, quantity="validation_loss")["x"]
        return f"{best.x:g}" if tried.min() < best.x < tried.max() else f"{best.x:g}*"

    def lines(self) -> Iterator[list[str] | str]:
        """The headings and lines of the table."""
        for (corpus, quantity), title in self.titles.items():
            yield title
            for arm in filter(partial(self.was_trained, corpus=corpus), self.arms):
                row = self.one(model=arm, corpus=corpus, quantity=quantity)
                solved = self.one(model=arm, corpus=corpus, quantity="seeds_solved")
                seeds = f"{solved.value:g} of {solved.n_seeds}" if solved else ""
                yield [arm, self.learning_rate(arm, corpus), seeds, estimate(row, False) if row else "diverged", "", ""]
                for gap in self.gaps(arm, corpus, quantity):
                    against = f"  less {self.rope if gap.control == self.rope else 'its control'}"
                    yield [against, "", "", estimate(gap), p_value(gap.p_holm), _WORDS.get(gap.verdict, gap.verdict)]
        yield f"Parameters on {self.cost_corpus}"
        for row in self.where(quantity="parameters").itertuples():
            yield [row.model, "", "", f"{row.value:,.0f}", "", ""]
        yield f"{_SPEED}, timed in turns"
        for row in self.where(quantity="speed").itertuples():
            yield [row.model, "", "", estimate(row, False), "", ""]

    def caveats(self) -> list[str]:
        """Each caveat of a score, with where it holds. The table marks the edge of the grid and the correction."""
        places: dict[str, dict[str, None]] = {}
        for row in self.rows[self.rows["quantity"].str.removesuffix("_gap").isin(SCORES)].itertuples():
            flags = [flag for flag in row.flags if flag not in (OF_THE_SEARCH, CORRECTED)]
            caveats = [str(flag) for flag in flags if flag.is_caveat or row.status != "ok"]
            if row.interval_caveat:
                caveats.append(f"the interval covers {row.interval}")
            for caveat in caveats:
                places.setdefault(caveat, {})[f"{row.model} on {row.corpus}"] = None
        return [sentence(f"{caveat} ({'; '.join(where)})") for caveat, where in places.items()]


def draw(scores: Scores) -> Figure:
    """A panel for each score, and one for the speed. Each arm has a line in every panel.

    A loss is shown less RoPE's, since its own interval mostly says how much the documents differ.
    """
    shown = scores.titles | {(scores.cost_corpus, "speed"): _SPEED}
    titles = [f"{title}, less RoPE's" if "loss" in quantity else title for (_, quantity), title in shown.items()]
    labels = [wrap(arm, 28) for arm in scores.arms]
    height = 1 + len(labels) * (0.06 + 0.12 * max(label.count("\n") + 1 for label in labels))
    figure, axes = panels(titles, columns=_PANELS_IN_A_ROW, size=(2.9, height))
    for number, (ax, (corpus, quantity)) in enumerate(zip(axes, shown, strict=True)):
        for y, arm in enumerate(scores.arms):
            _draw_arm(ax, scores, y, arm, corpus, quantity)
        ax.set_yticks(range(len(labels)), labels)
        ax.tick_params(labelleft=number % _PANELS_IN_A_ROW == 0)
        ax.set(ylim=(len(labels) - 0.4, -0.6), axisbelow=True)
        ax.grid(axis="y", color="#f0f0f0")
        ax.locator_params(axis="x", nbins=5)
        if quantity == "mean_accuracy":
            ax.set_xlim(0, 1.04)
    if marks := [Line2D([], [], markersize=5, **mark) for key, mark in _MARKS.items() if scores.one(verdict=key)]:
        figure.legend(handles=marks, loc="outside lower center", ncols=len(marks), frameon=False)
    return figure


def _draw_arm(ax: Axes, scores: Scores, y: int, arm: str, corpus: str, quantity: str) -> None:
    row = scores.one(model=arm, corpus=corpus, quantity=quantity)
    gap = scores.one(model=arm, corpus=corpus, quantity=f"{quantity}_gap", control=scores.rope)
    why_missing = "RoPE diverged" if row else "diverged"
    if not scores.was_trained(arm, corpus):
        why_missing = "not needed"
    if row and "loss" in quantity:
        row = row._replace(value=0, ci_low=0, ci_high=0) if arm == scores.rope else gap
    if row is None or math.isnan(row.value):
        text = estimate(row) if row else why_missing
        ax.text(0.5, y, text, color="#777777", transform=ax.get_yaxis_transform(), ha="center", va="center")
        return
    mark = _MARKS.get(gap.verdict if gap else "", _PLAIN_MARK)
    ax.plot([row.ci_low, row.ci_high], [y, y], color=mark["color"])
    ax.plot(row.value, y, markersize=5, **mark)
    if arm == scores.rope:
        ax.axvline(row.value, color="#bbbbbb", linewidth=0.8, zorder=0)
