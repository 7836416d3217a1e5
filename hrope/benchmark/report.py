"""The benchmark's one table and one figure. Both are made from the columns of results.csv alone."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hrope.benchmark.plan import BASELINE
from hrope.benchmark.scores import QUESTIONS, SCORES
from hrope.evaluation.plots import RC, panels, wrap
from hrope.evaluation.tables import Table, TableLine, estimate, p_value
from hrope.report.folder import replace_files
from hrope.report.latex import latex
from hrope.report.outputs import csv_text, figure_files

WORDS = {"yes": "better", "no": "worse"}  # for the verdicts; the others stay as they are
_MARKS: dict[str, tuple[str, dict[str, Any]]] = {  # by the verdict against RoPE, its name in the legend and its mark
    "yes": ("better than RoPE", {"color": "#0072B2", "marker": "^"}),
    "no": ("worse than RoPE", {"color": "#D55E00", "marker": "v"}),
    "not significant": ("no significant difference", {"color": "#777777", "marker": "o"}),
    "": ("", {"color": "#000000", "marker": "s"}),
}
_COLUMNS = 4
_SPEED = "Training speed over RoPE's"


class Scores:
    """The pooled rows of a benchmark's results, by arm and score."""

    def __init__(self, results: pd.DataFrame) -> None:
        by_position = (results["analysis"] == "length") & results["x"].notna()  # their quantity is "loss" too
        self.rows = results[(results["run"] == "") & ~by_position]
        self.arms = list(self.where(quantity="parameters")["model"])
        tasks = set(self.where(analysis="task")["corpus"])
        corpora = sorted(self.where(analysis="tune")["corpus"].unique(), key=lambda corpus: corpus not in tasks)
        measured = set(zip(self.rows["corpus"], self.rows["quantity"], strict=True))
        self.titles = {(c, q): title.format(c) for c in corpora for q, title in SCORES.items() if (c, q) in measured}

    def where(self, **values: object) -> pd.DataFrame:
        return self.rows[(self.rows[list(values)] == pd.Series(values)).all(axis=1)]

    def one(self, **values: object) -> TableLine | None:
        return next(self.where(**values).itertuples(), None)

    def gaps(self, arm: str, corpus: str, quantity: str) -> list[TableLine]:
        """The arm's score less RoPE's, then less its control's."""
        rows = self.where(model=arm, corpus=corpus, quantity=f"{quantity}_gap").itertuples()
        return sorted(rows, key=lambda row: row.control != BASELINE)

    def learning_rate(self, arm: str, corpus: str) -> str:
        """The best one, with a star if it is the lowest or the highest that was tried."""
        best = self.one(model=arm, corpus=corpus, quantity="best_validation_loss")
        tried = self.where(model=arm, corpus=corpus, quantity="validation_loss")["x"]
        return f"{best.x:g}" + "*" * (best.x in (tried.min(), tried.max())) if best else ""


def table(scores: Scores, caveats: Sequence[str] = ()) -> Table:
    header = ["", "learning rate", "estimate [95% interval]", "p", "verdict"]
    tests = (scores.where(question=question.text)["p_value"].count() for question in QUESTIONS)
    kinds = "with RoPE", "with a control", "of a control with RoPE"
    families = ", ".join(f"{count} {kind}" for count, kind in zip(tests, kinds, strict=True) if count)
    notes = [
        "Accuracy is the mean over 1, 2 and 4 times the training size. Losses are in nats a token.",
        "Intervals cover held-out examples or documents, and the fresh seeds. They are not corrected, but p and the "
        f"verdicts are, for the number of comparisons of their kind: {families}.",
        "* This is the lowest or highest learning rate that was tried, so a better one may lie beyond it.",
    ]
    return Table("benchmark", "Each encoding against RoPE", header, list(_lines(scores)), [*notes, *caveats])


def _lines(scores: Scores) -> Iterator[list[str] | str]:
    for (corpus, quantity), title in scores.titles.items():
        yield title
        for arm in scores.arms:
            row = scores.one(model=arm, corpus=corpus, quantity=quantity)
            yield [arm, scores.learning_rate(arm, corpus), estimate(row, False) if row else "diverged", "", ""]
            for gap in scores.gaps(arm, corpus, quantity):
                against = f"  less {BASELINE if gap.control == BASELINE else 'its control'}"
                yield [against, "", estimate(gap), p_value(gap.p_holm), WORDS.get(gap.verdict, gap.verdict)]
    yield f"Parameters on {scores.where(quantity='parameters')['corpus'].iloc[0]}"
    yield from (
        [row.model, "", f"{row.value:,.0f}", "", ""] for row in scores.where(quantity="parameters").itertuples()
    )
    yield f"{_SPEED}, timed in turns"
    yield from ([row.model, "", estimate(row, False), "", ""] for row in scores.where(quantity="speed").itertuples())


@matplotlib.rc_context(RC)
def figure(scores: Scores) -> Figure:
    """A panel for each score, and one for the speed. Each arm has a line in every panel.

    A loss is shown less RoPE's, since its own interval mostly says how much the documents differ.
    """
    shown = scores.titles | {(scores.where(quantity="speed")["corpus"].iloc[0], "speed"): _SPEED}
    titles = [title + ", less RoPE's" * quantity.startswith("loss") for (_, quantity), title in shown.items()]
    labels = [wrap(arm, 28) for arm in scores.arms]
    height = 1 + len(labels) * (0.06 + 0.12 * max(label.count("\n") + 1 for label in labels))
    drawn, axes = panels(titles, columns=_COLUMNS, size=(2.9, height))
    for number, (ax, (corpus, quantity)) in enumerate(zip(axes, shown, strict=True)):
        for y, arm in enumerate(scores.arms):
            _draw_arm(ax, y, scores, arm, corpus, quantity)
        ax.set_yticks(range(len(labels)), [""] * len(labels) if number % _COLUMNS else labels)
        ax.set_ylim(len(labels) - 0.4, -0.6)
        ax.grid(axis="y", color="#f0f0f0")
        ax.set_axisbelow(True)
        ax.locator_params(axis="x", nbins=5)
        if quantity == "mean_accuracy":
            ax.set_xlim(0, 1.04)
    if verdicts := dict(_MARKS[verdict] for verdict in _MARKS if verdict and verdict in set(scores.rows["verdict"])):
        handles = [Line2D([], [], markersize=5, **mark) for mark in verdicts.values()]
        drawn.legend(handles, list(verdicts), loc="outside lower center", ncols=len(verdicts), frameon=False)
    return drawn


def _draw_arm(ax: Axes, y: int, scores: Scores, arm: str, corpus: str, quantity: str) -> None:
    own = scores.one(model=arm, corpus=corpus, quantity=quantity)
    gap = scores.one(model=arm, corpus=corpus, quantity=f"{quantity}_gap", control=BASELINE)
    row = own
    if own and quantity.startswith("loss"):
        row = own._replace(value=0, ci_low=0, ci_high=0) if arm == BASELINE else gap
    if row is None or math.isnan(row.value):
        why = estimate(row) if row else "RoPE diverged" if own else "diverged"
        ax.text(0.5, y, why, color="#777777", transform=ax.get_yaxis_transform(), ha="center", va="center")
        return
    mark = _MARKS.get(gap.verdict if gap else "", _MARKS[""])[1]
    ax.plot([row.ci_low, row.ci_high], [y, y], color=mark["color"])
    ax.plot(row.value, y, markersize=5, **mark)
    if arm == BASELINE:
        ax.axvline(row.value, color="#bbbbbb", linewidth=0.8, zorder=0)


def write(results: pd.DataFrame, scores: Scores, shown: Table, out: Path) -> None:
    files = {"results.csv": csv_text(results).encode()}
    try:
        files["tables/benchmark.tex"] = latex(shown).encode()
        files |= figure_files({"benchmark": figure(scores)})
    finally:  # a fault in the figure must not cost the numbers
        replace_files(out, files)
