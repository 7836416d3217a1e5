"""How accurately does each model solve its task, at the training size and beyond it?"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from data_modules.tasks.example import as_arrays
from data_modules.tasks.examples import SIZES
from hrope.analyses.well.flags import control_flags
from hrope.evaluation.analysis import Analysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.plots import ReportFigure, draw_curves, panels
from hrope.evaluation.reach import attempt, without_faulty
from hrope.evaluation.rows import ResultRow, gap_rows, mean_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Cell, Table, tabulate
from hrope.evaluation.verdicts import Question
from hrope.model.subject import Subject
from hrope.runs.task_run import TaskRun
from hrope.stats.intervals import Term, as_share

_TOKENS_AT_ONCE = 4096
_BY_SIZE = "accuracy", "exact_match", "accuracy_minus_chance", "chance"


class TaskAnswers(Measurement):
    """For each size and example, how many answer tokens the model gets right, given the true tokens before each."""

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        return [partial(self._measure, subject, sample, size) for size in SIZES]

    @torch.no_grad()
    def _measure(self, run: Subject, sample: Sample, size: int) -> Arrays:
        assert isinstance(run, TaskRun)
        named = [(run.corpus.example(d.name, size), (d.name, size)) for d in sample.documents(run)]
        at_once, guess, counts = max(1, _TOKENS_AT_ONCE // run.corpus.longest(size)), run.corpus.guess(size), []
        for first in range(0, len(named), at_once):
            tokens, coords, targets = map(torch.from_numpy, as_arrays(named[first : first + at_once], run.labeller))
            logits, fault = attempt(run, tokens.shape[1] if size > 1 else 0, partial(_logits, tokens, coords, targets))
            if fault:
                return {"counts": np.zeros((1, 3, len(named)), np.int64), "faults": np.array([fault])}
            counts.append(torch.stack([targets == logits.argmax(dim=-1), targets == guess, targets >= 0]).sum(dim=-1))
        return {"counts": torch.cat(counts, dim=1).numpy()[None], "faults": np.array([0])}


def _logits(tokens: Tensor, coords: Tensor, targets: Tensor, run: TaskRun) -> Tensor:
    """Those of the answers. The others are zero."""
    return run.model(tokens.to(run.device), coords.to(run.device)).cpu().where(targets[..., None] >= 0, 0)


def _questions(quantity: str, better: str, main: bool) -> Iterator[Question]:
    for where, sizes in (("At", SIZES[:1]), ("Beyond", SIZES[1:])):
        text = f"{where} the training size, does the model get more {better} right than its control?"
        yield Question(text, f"{quantity}_gap", "above", beside=quantity, more="split=both", main=main, at=sizes)


class TaskAccuracy(Analysis):
    name, reads, x_title = "task", ("a task",), "at size {:g}"
    title = "How well does each model solve its task?"
    questions = (
        *_questions("accuracy", "answer tokens", main=True),
        Question("Is the model more accurate than chance?", "accuracy_minus_chance", "above", main=False, at=SIZES),
        *_questions("exact_match", "whole answers", main=False),
    )
    titles = {"accuracy": "accuracy", "exact_match": "exact match", "accuracy_minus_chance": "accuracy less chance"}
    main, compared = ("accuracy",), "exact_match|.*_gap"
    terms = {
        "Size": "Training has examples of size 1. Those of size 2 and 4 are longer.",
        "Accuracy, exact match": "The share of answer tokens that are the model's likeliest token, given the true "
        "earlier ones; and the share of examples in which all are.",
        "Chance": "The accuracy of always giving the commonest answer token.",
    }

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [TaskAnswers()]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        def terms(size: int, quantity: str, subject: Subject) -> list[Term]:
            right, guessed, answers = study.data(subject, TaskAnswers())["counts"][SIZES.index(size)]
            return {
                "accuracy": [Term(right, answers)],
                "exact_match": [Term((right == answers) * np.sign(answers), np.sign(answers))],
                "chance": [Term(guessed, answers)],
                "accuracy_minus_chance": [Term(right - guessed, answers)],
            }[quantity]

        def mean_terms(subject: Subject) -> list[Term]:
            return [term._replace(factor=1 / len(SIZES)) for size in SIZES for term in terms(size, "accuracy", subject)]

        def fault(size: int | None, subject: Subject) -> int:
            faults = study.data(subject, TaskAnswers())["faults"]
            return int(faults.max() if size is None else faults[SIZES.index(size)])

        for size, quantity in (*product(SIZES, _BY_SIZE), (None, "mean_accuracy")):
            own = mean_terms if size is None else partial(terms, size, quantity)
            rows = list(mean_rows(study, groups, quantity, own))
            for pair in pairs if "chance" not in quantity else ():
                rows += gap_rows(study, [pair], f"{quantity}_gap", own, *control_flags(pair, "paragraph"))
            for row in without_faulty(study, rows, partial(fault, size)):
                is_difference = len(row.groups) > 1 or "_minus_" in quantity
                yield replace(row, x=size, estimate=as_share(row.estimate, is_difference))

    def contrast(self, study: Study, variant: ResultRow, baseline: ResultRow, arms: list[Group]) -> ResultRow:
        row = super().contrast(study, variant, baseline, arms)
        return replace(row, estimate=as_share(row.estimate, is_difference=True)) if len(arms) == 2 else row

    def tables(self, findings: Findings) -> Iterator[Table]:
        for name, rows in (("task", findings.pooled()), ("task_seeds", findings.rows.query("run != ''"))):
            lines: list[list[Cell] | str] = []
            seeds = {run.name: str(run.seed) for group in findings.groups for run in group.subjects}
            for quantity in ("accuracy", "exact_match", "chance")[: 3 if name == "task" else 1]:
                own = rows[rows["quantity"] == quantity].groupby(["corpus", "model", "run"], sort=False)
                lines += [[c, m, seeds.get(r, ""), self.title_of(quantity), *at.itertuples()] for (c, m, r), at in own]
            header = ["task", "model", "seed", "quantity", *(f"size {size}" for size in SIZES)]
            yield tabulate(name, "Each model's values" if name == "task" else "Each seed's accuracy", header, lines)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        rows, palette = findings.rows.query("status == 'ok' and control == ''"), findings.palette
        if not (cases := list(product(rows["corpus"].unique(), ("accuracy", "exact_match")))):
            return
        figure, axes = panels([task for task, _ in cases], columns=2)
        for ax, (task, quantity) in zip(axes, cases, strict=True):
            own, chance = (rows[(rows["corpus"] == task) & (rows["quantity"] == q)] for q in (quantity, "chance"))
            draw_curves(ax, own[own["run"] == ""], palette)
            for _, seed in own[own["run"] != ""].groupby("run"):
                draw_curves(ax, seed.assign(ci_low=np.nan), palette, markersize=2, linewidth=0.5, alpha=0.5)
            if quantity == "accuracy":
                ax.plot(chance.groupby("x")["value"].mean(), color="#888888", linestyle=":")
            ax.set(xlabel="size, where training has 1", ylabel=self.title_of(quantity), xticks=SIZES, ylim=(0, 1.03))
        palette.legend(figure, rows["model"])
        caption = "Each model's mean with its 95% interval, and each seed as a thin line. The dotted line is chance."
        yield ReportFigure("task", caption, figure)
