"""How accurately does each model solve its task, at the training size and beyond it?"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from data_modules.tasks.examples import SIZES, as_arrays
from hrope.analyses.common import control_flags
from hrope.analyses.length import attempt, without_faulty
from hrope.config.evaluation import Margins
from hrope.evaluation.analysis import Analysis, Findings
from hrope.evaluation.groups import Group
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.plots import ReportFigure, curves_by_corpus, draw_curves
from hrope.evaluation.rows import ResultRow, gap_row, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, tabulate
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.runs.run import TaskRun
from hrope.stats.intervals import Estimate, Term, as_share

SOLVED = 0.95  # the accuracy at the training size with which a run has solved its task
_TOKENS_AT_ONCE = 4096
_SCORES = ("accuracy", "exact_match")
# Each table's name and title, whether it shows single runs, and its quantities.
_TABLES = (
    ("task", "Each model's values", False, (*_SCORES, "chance")),
    ("task_seeds", "Each seed's accuracy", True, ("accuracy",)),
)


class TaskAnswers(Measurement):
    """Counts of answer tokens as [size, 3, example], and each size's fault.

    The three counts are the tokens that the model gets right, given the true tokens before each; the tokens that the
    commonest answer gets right; and all answer tokens.
    """

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        return [partial(self._measure, subject, sample, size) for size in SIZES]

    @torch.no_grad()
    def _measure(self, run: Subject, sample: Sample, size: int) -> Arrays:
        assert isinstance(run, TaskRun)
        named = [(run.corpus.example(each.name, size), (each.name, size)) for each in sample.documents(run)]
        at_once = max(1, _TOKENS_AT_ONCE // run.corpus.longest(size))
        guess = run.corpus.guess(size)
        counts = []
        for first in range(0, len(named), at_once):
            tokens, coords, targets = map(torch.from_numpy, as_arrays(named[first : first + at_once], run.labeller))
            length = tokens.shape[1] if size > 1 else 0  # at the training size, an error is a bug and no fault
            logits, fault = attempt(run, length, partial(_answer_logits, tokens, coords, targets))
            if fault:
                return {"counts": np.zeros((1, 3, len(named)), int), "faults": np.array([fault])}
            counts.append(torch.stack([targets == logits.argmax(dim=-1), targets == guess, targets >= 0]).sum(dim=-1))
        return {"counts": torch.cat(counts, dim=1).numpy()[None], "faults": np.array([0])}


def accuracy_at_twice_the_size(run: Subject) -> float:
    """A run's accuracy on the validation examples of size 2, or 0 if the run has a fault there."""
    measure = TaskAnswers().parts(run, Sample("validation", None, None))[SIZES.index(2)]
    right, _, answers = measure()["counts"][0].sum(axis=1)
    return right / max(1, answers)


def _answer_logits(tokens: Tensor, coords: Tensor, targets: Tensor, run: TaskRun) -> Tensor:
    """Return the logits that predict answer tokens, with zeros in place of all others."""
    return run.model(tokens.to(run.device), coords.to(run.device)).cpu().where(targets[..., None] >= 0, 0)


def _term(quantity: str, right: np.ndarray, guessed: np.ndarray, answers: np.ndarray, factor: float) -> Term:
    """Make a quantity's mean over the examples of one size, from the three counts of `TaskAnswers`."""
    if quantity == "exact_match":
        has_answer = answers > 0
        return Term(has_answer & (right == answers), has_answer)
    sums = {"chance": guessed, "accuracy_minus_chance": right - guessed}
    return Term(sums.get(quantity, right), answers, factor)


def _questions(quantity: str, what: str, main: bool) -> Iterator[Question]:
    for where, sizes in (("At", SIZES[:1]), ("Beyond", SIZES[1:])):
        text = f"{where} the training size, does the model get more {what} right than its control?"
        yield Question(text, f"{quantity}_gap", "above", beside=quantity, more="split=both", main=main, at=sizes)


class TaskAccuracy(Analysis):
    name = "task"
    reads = ("a task",)
    x_title = "at size {:g}"
    title = "How well does each model solve its task?"
    questions = (
        *_questions("accuracy", "answer tokens", main=True),
        Question("Is the model more accurate than chance?", "accuracy_minus_chance", "above", main=False, at=SIZES),
        *_questions("exact_match", "whole answers", main=False),
    )
    titles = {"accuracy": "accuracy", "exact_match": "exact match", "accuracy_minus_chance": "accuracy less chance"}
    main = ("accuracy",)
    compared = "exact_match|.*_gap"
    terms = {
        "Size": "Training has examples of size 1. Those of size 2 and 4 are longer.",
        "Accuracy, exact match": "The share of answer tokens that are the model's likeliest token, given the true "
        "earlier ones; and the share of examples in which all are.",
        "Chance": "The accuracy of always giving the commonest answer token.",
    }

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [TaskAnswers()]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        for size, quantity in product(SIZES, (*_SCORES, "accuracy_minus_chance", "chance")):
            yield from self._rows(study, quantity, size)
        yield from self._rows(study, "mean_accuracy", None)
        for group in study.groups:
            counts = [study.data(run, TaskAnswers())["counts"][0].sum(axis=1) for run in group.subjects]
            solved = sum(right >= SOLVED * answers > 0 for right, _, answers in counts)
            yield ResultRow(group, "seeds_solved", Estimate(solved, n_seeds=len(counts)))

    def _rows(self, study: Study, quantity: str, size: int | None) -> Iterator[ResultRow]:
        """Give a quantity and its gaps at one size, or with None its mean over all sizes."""
        chosen = [size in (own, None) for own in SIZES]

        def terms(subject: Subject) -> list[Term]:
            counts = study.data(subject, TaskAnswers())["counts"][chosen]
            return [_term(quantity, right, guessed, answers, 1 / len(counts)) for right, guessed, answers in counts]

        rows = list(mean_rows(study, quantity, terms))
        if "chance" not in quantity:
            rows += [gap_row(study, pair, quantity, terms, *control_flags(pair)) for pair in study.pairs]
        for row in without_faulty(study, rows, lambda run: study.data(run, TaskAnswers())["faults"][chosen].max()):
            is_difference = len(row.groups) > 1 or "_minus_" in quantity
            yield replace(row, x=size, estimate=as_share(row.estimate, is_difference))

    def margin_of(self, quantity: str, margins: Margins) -> float:
        return margins.accuracy

    def contrast(self, study: Study, variant: ResultRow, baseline: ResultRow, arms: list[Group]) -> ResultRow:
        row = super().contrast(study, variant, baseline, arms)
        return replace(row, estimate=as_share(row.estimate, is_difference=True)) if len(arms) == 2 else row

    def tables(self, findings: Findings) -> Iterator[Table]:
        seeds = {run.name: str(run.seed) for group in findings.groups for run in group.subjects}
        header = ["task", "model", "seed", "quantity", *(f"size {size}" for size in SIZES)]
        for name, title, single, quantities in _TABLES:
            lines: list[list[Cell] | str] = []
            for quantity in quantities:
                rows = findings.rows[findings.rows["quantity"] == quantity]
                for (task, model, run), by_size in rows.groupby(["corpus", "model", "run"], sort=False):
                    if bool(run) == single:
                        lines.append([task, model, seeds.get(run), self.title_of(quantity), *by_size.itertuples()])
            yield tabulate(name, title, header, lines)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        rows = findings.rows.query("status == 'ok' and control == ''")
        if rows.empty:
            return
        labels = {score: ("size, where training has 1", self.titles[score]) for score in _SCORES}
        figure, axes = curves_by_corpus(rows, findings.palette, labels, baseline=None)
        for (task, quantity, run), curve in rows.assign(ci_low=np.nan).groupby(["corpus", "quantity", "run"]):
            if run and quantity in _SCORES:
                draw_curves(axes[task, quantity], curve, findings.palette, markersize=2, linewidth=0.5, alpha=0.5)
        for task, chance in rows[rows["quantity"] == "chance"].groupby("corpus"):
            axes[task, "accuracy"].plot(chance.groupby("x")["value"].mean(), color="#888888", linestyle=":")
        for ax in figure.axes:
            ax.set(xticks=SIZES, ylim=(0, 1.03))
        caption = "Each model's mean with its 95% interval, and each seed as a thin line. The dotted line is chance."
        yield ReportFigure("task", caption, figure)
