"""What all figures share: one colour per model, the grid of panels, and curves with bands."""

import math
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

from hrope.evaluation.tables import joined

# From Okabe and Ito's palette and Paul Tol's, which are made for colour-blind readers. No spare colour is near black.
_COLOURS = {"hierarchical": "#0072B2", "random_axial": "#D55E00", "rope": "#000000"}
_SPARE_COLOURS = ("#009E73", "#E69F00", "#AA4499", "#56B4E9", "#999933", "#EE6677", "#999999")
_LINES = ("-", "--", "-.", ":")
_MARKERS = "os^DvP*X<>h"
RC: dict[Any, Any] = {
    "text.parse_math": False,  # a `$` in a name is text
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "pdf.fonttype": 42,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.4,
}


class ReportFigure(NamedTuple):
    name: str
    caption: str
    figure: Figure


class Palette:
    """The line styles. A model keeps its colour in every figure.

    Neighbours also differ in their dashes and their hollow markers, so that lines show in grey and where they coincide.
    """

    def __init__(self, models: Mapping[str, str], others: Iterable[str] = ()) -> None:
        """`models` gives each label the name of its model. `others` are further labels, such as those of gaps."""
        self._models = models
        named = {**models, **{label: label for label in others if label not in models}}
        unknown = dict.fromkeys(model for model in named.values() if model not in _COLOURS)
        colours = _COLOURS | dict(zip(unknown, cycle(_SPARE_COLOURS)))
        self._styles: dict[str, dict[str, Any]] = {
            label: {"color": colours[model], "linestyle": line, "marker": marker, "fillstyle": "none"}
            for (label, model), line, marker in zip(named.items(), cycle(_LINES), cycle(_MARKERS))
        }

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
        (line,) = ax.plot(curve["x"], curve["value"], markevery=1 + len(curve) // 25, **palette[model] | style)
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
    rows: pd.DataFrame, palette: Palette, labels: Mapping[str, tuple[str, str]], baseline: float | None = None
) -> tuple[Figure, dict[tuple[str, str], Axes]]:
    """Draw the pooled rows in a panel for each corpus and quantity. `labels` has each quantity's x and y label.

    A signed quantity, such as a gap, gets a line at zero, and any other quantity at `baseline`.
    """
    cases = list(product(rows["corpus"].unique(), labels))
    figure, axes = panels([corpus for corpus, _ in cases], columns=3 if len(labels) in (1, 3) else 2)
    for ax, (corpus, quantity) in zip(axes, cases, strict=True):
        pooled = rows[(rows["corpus"] == corpus) & (rows["quantity"] == quantity) & (rows["run"] == "")]
        draw_curves(ax, pooled, palette, 0 if any(pooled.get("signed", ())) else baseline)
        ax.set(xlabel=labels[quantity][0], ylabel=wrap(labels[quantity][1], 40))
    palette.legend(figure, rows["model"])
    return figure, dict(zip(cases, axes, strict=True))


def quantity_figure(
    name: str,
    caption: str,
    rows: pd.DataFrame,
    palette: Palette,
    x_label: str,
    y_labels: Mapping[str, str],
    logarithmic: Collection[str] = (),
    baseline: float | None = None,
    training_lengths: Collection[tuple[str, int]] = (),
) -> Iterator[ReportFigure]:
    """Draw a panel for each corpus, axis and quantity of `y_labels`, if `rows` have any such value."""
    rows = rows[rows["quantity"].isin(list(y_labels))].dropna(subset="value")
    if rows.empty:
        return
    places = [joined(", ", row.corpus, row.axis and f"{row.axis} axis") for row in rows.itertuples()]
    is_logarithmic = rows["quantity"].isin(logarithmic) & (rows["value"] > 0)
    labels = {quantity: (x_label, y_label) for quantity, y_label in y_labels.items()}
    shown = rows.assign(corpus=places, ci_low=rows["ci_low"].mask(is_logarithmic))
    figure, axes = curves_by_corpus(shown, palette, labels, baseline)
    for (place, quantity), ax in axes.items():
        for corpus, length in training_lengths:
            if corpus == place:
                ax.axvline(length, color="#888888", linewidth=0.8, linestyle=":", zorder=0)
                top = ax.get_xaxis_transform()
                ax.annotate("training length", (length, 1), (3, 0), top, "offset points", va="top", color="#555555")
        if quantity in set(rows["quantity"][is_logarithmic]):
            set_logarithmic(ax, "y")
    yield ReportFigure(name, caption, figure)


def has_points(ax: Axes) -> bool:
    return math.isfinite(ax.dataLim.x0)


def set_logarithmic(ax: Axes, name: str) -> None:
    """Make the x or y axis logarithmic, with plain tick labels: the usual ones are math, which `RC` turns off."""
    if not has_points(ax):  # matplotlib cannot draw an empty logarithmic axis
        return
    ax.set(**{f"{name}scale": "log"})
    axis = getattr(ax, f"{name}axis")
    low, high = axis.get_view_interval()
    axis.set_major_formatter("{x:g}")
    if 5 <= high / low < 100:
        axis.set_minor_locator(LogLocator(subs=(2, 5)))
    axis.set_minor_formatter("{x:g}" if high / low < 100 else "")


def heat_map(ax: Axes, values: np.ndarray, first: float, last: float, label: str, scale: str) -> None:
    """Draw a square matrix whose rows and columns both run from `first` to `last`."""
    half = (last - first) / max(1, len(values) - 1) / 2 or 0.5
    image = ax.imshow(values, cmap="cividis", origin="lower", aspect="auto", extent=(first - half, last + half) * 2)
    ax.set(xlabel=label, ylabel=label)
    ax.locator_params(nbins=6, steps=None, integer=True, min_n_ticks=1)
    ax.figure.colorbar(image, ax=ax, label=scale, shrink=0.85)
