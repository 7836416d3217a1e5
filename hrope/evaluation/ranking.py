"""Models in the order of a score, each with its difference from a baseline: one table, and one figure.

The benchmark and `compare=model` both show their results this way.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hrope.evaluation.plots import most_lines, panels, wrap
from hrope.evaluation.tables import Table, TableLine, estimate, p_value

_MARKS: dict[str, dict[str, Any]] = {  # by the verdict against the baseline
    "better": {"color": "#0072B2", "marker": "^"},
    "worse": {"color": "#D55E00", "marker": "v"},
    "equivalent": {"color": "#009E73", "marker": "D"},
    "undecided": {"color": "#777777", "marker": "o"},
}
_PLAIN_MARK: dict[str, Any] = {"color": "#000000", "marker": "s"}
_PANELS_IN_A_ROW = 4


@dataclass(frozen=True)
class Standing:
    """One model's result on one score."""

    model: str
    score: TableLine | None  # None if the model has diverged
    differences: Mapping[str, TableLine]  # the judged rows, by the opponent's name. The first is drawn
    solved: str = ""  # on a task, how many seeds have solved it
    is_control: bool = False  # a control takes no other model's rank

    @property
    def value(self) -> float:
        return self.score.value if self.score else math.nan


@dataclass(frozen=True)
class Ranking:
    """All models' results on one score."""

    title: str
    baseline: str
    higher_is_better: bool
    standings: Sequence[Standing]
    is_relative: bool = False  # whether the figure shows differences: a loss's own interval is mostly the documents'
    elsewhere: Mapping[str, float] = field(default_factory=dict)  # the scores of further models, which count in a rank

    def _sort_key(self, value: float) -> float:
        """The best value comes first, and a missing value last."""
        if math.isnan(value):
            return math.inf
        return -value if self.higher_is_better else value

    @property
    def scores(self) -> dict[str, float]:
        """The scores of all models that have a rank, with the best first."""
        scores = {**self.elsewhere, **{each.model: each.value for each in self.standings if not each.is_control}}
        return dict(sorted(scores.items(), key=lambda item: self._sort_key(item[1])))

    def rank(self, standing: Standing) -> float:
        """The rank goes by the mean alone. Equal scores share a rank, and a model without a score has none."""
        if math.isnan(standing.value):
            return math.nan
        return 1 + sum(self._sort_key(other) < self._sort_key(standing.value) for other in self.scores.values())

    def verdict(self, difference: TableLine) -> str:
        """A difference's verdict in the words of a ranking."""
        if difference.verdict in ("yes", "no"):
            return "better" if (difference.value > 0) == self.higher_is_better else "worse"
        return "undecided" if difference.verdict == "not significant" else difference.verdict

    def lines(self) -> Iterator[list[str] | str]:
        """A heading, and each model's line. A difference from another model than the baseline has a line of its own."""
        heading = f"{self.title}; {'higher' if self.higher_is_better else 'lower'} is better"
        if self.elsewhere:
            best, value = next(iter(self.scores.items()))
            heading += f". The best of {len(self.scores)} is {best}, with {value:.3f}"
        yield heading
        for standing in sorted(self.standings, key=lambda each: (each.is_control, self._sort_key(each.value))):
            cells = {
                opponent: [estimate(row), p_value(row.p_holm), self.verdict(row)]
                for opponent, row in standing.differences.items()
            }
            rank = self.rank(standing)
            name = standing.model if standing.is_control or math.isnan(rank) else f"{rank}. {standing.model}"
            score = estimate(standing.score, False) if standing.score else "diverged"
            yield [name, score, standing.solved, *cells.pop(self.baseline, ["", "", ""])]
            for opponent, own in cells.items():
                yield [f"   less {opponent}", "", "", *own]

    def draw(self, ax: Axes, standing: Standing, y: int) -> str:
        """Draw one model's score with its interval, and return its verdict."""
        difference = next(iter(standing.differences.values()), None)
        row = standing.score
        if row and self.is_relative:
            row = row._replace(value=0, ci_low=0, ci_high=0) if standing.model == self.baseline else difference
        if row is None or math.isnan(row.value):
            text = estimate(row) if row else "no score"
            ax.text(0.5, y, text, color="#777777", transform=ax.get_yaxis_transform(), ha="center", va="center")
            return ""
        verdict = self.verdict(difference) if difference else ""
        mark = _MARKS.get(verdict, _PLAIN_MARK)
        ax.plot([row.ci_low, row.ci_high], [y, y], color=mark["color"])
        ax.plot(row.value, y, markersize=5, **mark)
        if standing.model == self.baseline:
            ax.axvline(row.value, color="#bbbbbb", linewidth=0.8, zorder=0)
        return verdict


def ranked_table(name: str, rankings: Sequence[Ranking], notes: Sequence[str] = ()) -> Table:
    baseline = rankings[0].baseline
    has_tasks = any(standing.solved for ranking in rankings for standing in ranking.standings)
    header = ["rank and model", "score [95% interval]", "solved", f"less {baseline}", "p", "verdict"]
    lines = [line for ranking in rankings for line in ranking.lines()]
    for line in (header, *lines):
        if isinstance(line, list) and not has_tasks:
            del line[2]
    return Table(name, f"Each model against {baseline}", header, lines, notes)


def ranked_figure(rankings: Sequence[Ranking]) -> Figure:
    """A panel for each score. Each model has the same line in every panel, and a mark for its verdict."""
    baseline = rankings[0].baseline
    models = list(dict.fromkeys(standing.model for ranking in rankings for standing in ranking.standings))
    titles = [f"{ranking.title}, less {baseline}'s" if ranking.is_relative else ranking.title for ranking in rankings]
    labels = [wrap(model, 28) for model in models]
    height = 1.2 + len(labels) * (0.06 + 0.12 * most_lines(labels))
    figure, axes = panels(titles, columns=_PANELS_IN_A_ROW, size=(2.9, height))
    verdicts = set()
    for number, (ax, ranking) in enumerate(zip(axes, rankings, strict=True)):
        for standing in ranking.standings:
            verdicts.add(ranking.draw(ax, standing, models.index(standing.model)))
        ax.set_yticks(range(len(labels)), labels)
        ax.tick_params(labelleft=number % _PANELS_IN_A_ROW == 0)
        ax.set(ylim=(len(labels) - 0.4, -0.6), axisbelow=True)
        ax.set_xlabel("higher is better" if ranking.higher_is_better else "lower is better")
        ax.grid(axis="y", color="#f0f0f0")
        ax.locator_params(axis="x", nbins=5)
    if marks := [Line2D([], [], markersize=5, label=word, **mark) for word, mark in _MARKS.items() if word in verdicts]:
        figure.legend(handles=marks, title=f"Against {baseline}", loc="outside lower center", ncols=4, frameon=False)
    return figure
