"""What all figures share: one colour per model, the grid of panels, and curves with bands."""

import math
import textwrap
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from hrope.evaluation.tables import joined

# Okabe and Ito's palette, then Paul Tol's muted one: both are made for colour-blind readers.
_COLOURS = {
    "hierarchical": "#0072B2",
    "random_axial": "#D55E00",
    "periodic_axial": "#009E73",
    "sentence_axial": "#CC79A7",
    "rope": "#000000",
    "partial_rope": "#AA4499",
    "nope": "#888888",
    "alibi": "#E69F00",
    "learned": "#56B4E9",
    "sinusoidal": "#882255",
}
_SPARE_COLOURS = ("#332288", "#999933", "#44AA99", "#117733", "#CC6677")
_VARIANTS = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"), ((0, (5, 1, 1, 1, 1, 1)), "v"))
RC: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a name is text
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,
    "lines.markersize": 3.5,
    "lines.linewidth": 1.4,
}


class ReportFigure(NamedTuple):
    name: str
    caption: str
    figure: Figure


class Palette:
    """The line styles. A model keeps its colour in every figure, and its variants differ in line and marker."""

    def __init__(self, models: Mapping[str, str], others: Iterable[str] = ()) -> None:
        """`models` gives each label the name of its model. `others` are further labels, such as those of gaps."""
        self._models = models
        extra = {label: label for label in others if label not in models}
        unknown = [*sorted({*models.values()} - _COLOURS.keys()), *extra]
        self._styles: dict[str, dict[str, Any]] = {}
        variants: Counter[str] = Counter()
        for label, model in {**models, **extra}.items():
            # Once the spare colours are used up, they come again with another line.
            repeat, spare = divmod(unknown.index(model) if model in unknown else 0, len(_SPARE_COLOURS))
            line, marker = _VARIANTS[(repeat + variants[model]) % len(_VARIANTS)]
            variants[model] += 1
            colour = _SPARE_COLOURS[spare] if model in unknown else _COLOURS[model]
            self._styles[label] = {"color": colour, "linestyle": line, "marker": marker}

    def with_others(self, labels: Iterable[str]) -> "Palette":
        """Add a style that no model has for each further label."""
        return Palette(self._models, labels)

    def __getitem__(self, label: Any) -> dict[str, Any]:
        return self._styles[label]

    def legend(self, figure: Figure, labels: Iterable[str]) -> None:
        """Add a legend below the panels, and make the figure taller by its height."""
        names = list(dict.fromkeys(labels))
        width, height = figure.get_size_inches()
        texts = [wrap(name, int(width * 12)) for name in names]
        columns = max(1, min(len(names), int(width * 13 // (10 + max(map(len, names))))))
        figure.set_size_inches(width, height + 0.2 * (math.ceil(len(names) / columns) * most_lines(texts)))
        handles = [Line2D([], [], **self[name]) for name in names]
        figure.legend(handles, texts, loc="outside lower center", ncols=columns, frameon=False, handlelength=3)


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width)


def most_lines(texts: Iterable[str]) -> int:
    return max(text.count("\n") + 1 for text in texts)


def panels(
    titles: Sequence[str], columns: int = 3, size: tuple[float, float] = (3.7, 2.9)
) -> tuple[Figure, list[Axes]]:
    """Make a figure with an empty panel for each title. `size` is the size of one panel, in inches."""
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure((max(size[0] * columns, 5.2), size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place) for place in range(1, len(titles) + 1)]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(wrap(title, int(11 * size[0])))
    return figure, axes


def draw_curves(ax: Axes, rows: pd.DataFrame, palette: Palette, baseline: float | None = None, **style: Any) -> None:
    """Draw `value` against `x` for each model, with its interval as a band or a bar, and a grey line at `baseline`."""
    for model, curve in rows.groupby("model", sort=False):
        (line,) = ax.plot(curve["x"], curve["value"], **palette[model] | style)
        colour = line.get_color()
        ax.fill_between(curve["x"], curve["ci_low"], curve["ci_high"], color=colour, alpha=0.15, linewidth=0)
        # A band needs two points, so a point without neighbours gets a bar.
        lows = curve["ci_low"]
        alone = curve[lows.notna() & lows.shift(1).isna() & lows.shift(-1).isna()]
        ax.vlines(alone["x"], alone["ci_low"], alone["ci_high"], color=colour)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if baseline is not None:
        ax.axhline(baseline, color="#bbbbbb", linewidth=0.8, zorder=0)


def curves_by_corpus(
    rows: pd.DataFrame, palette: Palette, labels: Mapping[str, tuple[str, str]], baseline: float | None = 0
) -> tuple[Figure, dict[tuple[str, str], Axes]]:
    """Draw the pooled rows in a panel for each corpus and quantity. `labels` has each quantity's x and y label."""
    cases = list(product(rows["corpus"].unique(), labels))
    figure, axes = panels([corpus for corpus, _ in cases], columns=3 if len(labels) == 1 else len(labels))
    for ax, (corpus, quantity) in zip(axes, cases, strict=True):
        pooled = (rows["corpus"] == corpus) & (rows["quantity"] == quantity) & (rows["run"] == "")
        draw_curves(ax, rows[pooled], palette, baseline)
        ax.set(xlabel=labels[quantity][0], ylabel=labels[quantity][1])
    palette.legend(figure, rows["model"])
    return figure, dict(zip(cases, axes, strict=True))


def quantity_figure(
    name: str,
    caption: str,
    rows: pd.DataFrame,
    palette: Palette,
    x_label: str,
    y_labels: Mapping[str, str],
    logarithmic: Container[str] = (),
    baseline: float | None = None,
    training_lengths: Collection[tuple[str, int]] = (),
) -> Iterator[ReportFigure]:
    """Draw a panel for each corpus, axis and quantity of `y_labels`, if `rows` have any such value."""
    rows = rows[rows["quantity"].isin(list(y_labels))].dropna(subset="value")
    if rows.empty:
        return
    cases = list(product(rows.groupby(["corpus", "axis"], sort=False), y_labels))
    titles = [joined(", ", corpus, axis and f"{axis} axis") for ((corpus, axis), _), _ in cases]
    # With one quantity the corpora stand side by side. With several, each corpus has a row.
    figure, axes = panels(titles, columns=len(y_labels) if len(y_labels) > 1 else 3, size=(3.5, 2.6))
    for ax, (((corpus, _), of_corpus), quantity) in zip(axes, cases, strict=True):
        for trained_on, length in training_lengths:
            if trained_on == corpus:
                _mark_training_length(ax, length)
        curves = of_corpus[of_corpus["quantity"] == quantity]
        if quantity in logarithmic and (curves["value"] > 0).any():
            draw_curves(ax, curves.assign(ci_low=np.nan), palette, baseline)
            _set_logarithmic(ax)
        else:
            draw_curves(ax, curves, palette, baseline)
            ax.ticklabel_format(axis="y", useOffset=False)
        ax.set(xlabel=x_label, ylabel=y_labels[quantity])
    palette.legend(figure, rows["model"])
    yield ReportFigure(name, caption, figure)


def _mark_training_length(ax: Axes, length: int) -> None:
    ax.axvline(length, color="#888888", linewidth=0.8, linestyle=":", zorder=0)
    top = ax.get_xaxis_transform()
    ax.annotate("training length", (length, 1), (3, 0), top, "offset points", va="top", color="#555555")


def _set_logarithmic(ax: Axes) -> None:
    """Make the y axis logarithmic, with plain tick labels: the default ones are math text, which `RC` turns off."""
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.yaxis.set_major_formatter("{x:g}")
    if 5 <= high / low < 100:
        ax.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
    ax.yaxis.set_minor_formatter("{x:g}" if high / low < 100 else "")


def heat_map(ax: Axes, values: np.ndarray, first: float, last: float, label: str, scale: str) -> None:
    """Draw a square matrix whose rows and columns both run from `first` to `last`."""
    half = (last - first) / max(1, len(values) - 1) / 2 or 0.5
    image = ax.imshow(values, cmap="cividis", origin="lower", aspect="auto", extent=(first - half, last + half) * 2)
    ax.set(xlabel=label, ylabel=label)
    ax.locator_params(nbins=6, steps=None, integer=True, min_n_ticks=1)
    ax.figure.colorbar(image, ax=ax, label=scale, shrink=0.85).formatter.set_useOffset(False)  # type: ignore[attr-defined]
