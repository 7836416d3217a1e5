"""What all figures share: one colour per model, the grid of panels, and curves with bands."""

import copy
import math
import textwrap
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator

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


@dataclass(frozen=True)
class ReportFigure:
    name: str
    caption: str
    figure: Figure


class Palette:
    """A model keeps its colour in every figure. Its variants differ in line and marker."""

    def __init__(self, models: Mapping[str, str]) -> None:
        """`models` gives each label the name of its model."""
        self._styles: dict[str, dict[str, Any]] = {}
        families: dict[str, list[str]] = {}
        for label, model in models.items():
            families.setdefault(model, []).append(label)
        others = sorted(families.keys() - _COLOURS.keys())
        for name, variants in families.items():
            colour = _COLOURS.get(name) or _SPARE_COLOURS[others.index(name) % len(_SPARE_COLOURS)]
            # Once the spare colours are used up, they come again with another line.
            for index, label in enumerate(variants, others.index(name) // len(_SPARE_COLOURS) if name in others else 0):
                line, marker = _VARIANTS[index % len(_VARIANTS)]
                self._styles[label] = {"color": colour, "linestyle": line, "marker": marker}

    def with_others(self, labels: Iterable[str]) -> "Palette":
        """This palette, and a style that no model has for each further label, such as a gap's."""
        other, taken = copy.deepcopy(self), {style["color"] for style in self._styles.values()}
        colours = [colour for colour in _SPARE_COLOURS if colour not in taken] or _SPARE_COLOURS
        for index, label in enumerate(dict.fromkeys(label for label in labels if label not in self._styles)):
            line, marker = _VARIANTS[index // len(colours) % len(_VARIANTS)]
            other._styles[label] = {"color": colours[index % len(colours)], "linestyle": line, "marker": marker}
        return other

    def __getitem__(self, label: str) -> dict[str, Any]:
        return self._styles[label]

    def legend(self, figure: Figure, labels: Iterable[str]) -> None:
        names = list(dict.fromkeys(labels))
        width, height = figure.get_size_inches()
        texts = [wrap(name, int(width * 12)) for name in names]
        columns = max(1, min(len(names), int(width * 13 // (10 + max(map(len, names))))))
        lines = math.ceil(len(names) / columns) * max(text.count("\n") + 1 for text in texts)
        figure.set_size_inches(width, height + 0.2 * lines)
        handles = [Line2D([], [], **self[name]) for name in names]
        figure.legend(handles, texts, loc="outside lower center", ncols=columns, frameon=False, handlelength=3)


def wrap(text: str, width: int = 44) -> str:
    return textwrap.fill(text, width)


def panels(
    titles: Sequence[str], columns: int = 3, size: tuple[float, float] = (3.7, 2.9)
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    width = size[0] * columns if columns > 1 else max(size[0], 5.2)
    figure = Figure((width, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(len(titles))]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(wrap(title, int(11 * size[0])))
    return figure, axes


def draw_curves(ax: Axes, rows: pd.DataFrame, palette: Palette, baseline: float | None = None, **own: Any) -> None:
    """Draw `value` against `x` for each model, with its interval as a band or a bar, and a grey line at `baseline`."""
    for model, curve in rows.groupby("model", sort=False):
        style = palette[str(model)] | own
        ax.plot(curve["x"], curve["value"], **style)
        ax.fill_between(curve["x"], curve["ci_low"], curve["ci_high"], color=style["color"], alpha=0.15, linewidth=0)
        missing = curve["ci_low"].isna()
        alone = curve[~missing & missing.shift(1, fill_value=True) & missing.shift(-1, fill_value=True)]
        ax.vlines(alone["x"], alone["ci_low"], alone["ci_high"], color=style["color"])  # a band needs two points
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if baseline is not None:
        ax.axhline(baseline, color="#bbbbbb", linewidth=0.8, zorder=0)


def curves_by_corpus(rows: pd.DataFrame, palette: Palette, x: str, y: str) -> tuple[Figure, dict[str, Axes]]:
    """A figure of one quantity, with a panel for each corpus."""
    corpora = list(rows["corpus"].unique())
    figure, axes = panels(corpora)
    for ax, corpus in zip(axes, corpora, strict=True):
        draw_curves(ax, rows[rows["corpus"] == corpus], palette, baseline=0)
        ax.set(xlabel=x, ylabel=y)
    palette.legend(figure, rows["model"])
    return figure, dict(zip(corpora, axes, strict=True))


def quantity_figure(
    name: str, caption: str, rows: pd.DataFrame, palette: Palette, x_label: str, y_labels: Mapping[str, str],
    logarithmic: Container[str] = (), baseline: float | None = None, training_lengths: Collection[tuple[str, int]] = (),
) -> Iterator[ReportFigure]:  # fmt: skip
    """A figure with a panel for each quantity in `y_labels`, corpus and axis, if `rows` have any such value."""
    rows = rows[rows["quantity"].isin(list(y_labels))].dropna(subset="value")
    if rows.empty:
        return
    cases = [(place, own, q) for place, own in rows.groupby(["corpus", "axis"], sort=False) for q in y_labels]
    titles = [panel_title(corpus, axis and f"{axis} axis") for (corpus, axis), _, _ in cases]
    # With one quantity the places stand side by side; with several, each has a row.
    figure, axes = panels(titles, columns=len(y_labels) if len(y_labels) > 1 else 3, size=(3.5, 2.6))
    for ax, ((corpus, _), own, quantity) in zip(axes, cases, strict=True):
        for length in (length for place, length in training_lengths if place == corpus):
            ax.axvline(length, color="#888888", linewidth=0.8, linestyle=":", zorder=0)
            place = {"xycoords": ax.get_xaxis_transform(), "xytext": (3, 0), "textcoords": "offset points"}
            ax.annotate("training length", (length, 1), va="top", color="#555555", **place)  # type: ignore[arg-type]
        own = own[own["quantity"] == quantity]
        if quantity in logarithmic and (own["value"] > 0).any():
            draw_curves(ax, own.assign(ci_low=np.nan), palette, baseline)
            _set_logarithmic(ax)
        else:
            draw_curves(ax, own, palette, baseline)
            ax.ticklabel_format(axis="y", useOffset=False)
        ax.set(xlabel=x_label, ylabel=y_labels[quantity])
    palette.legend(figure, rows["model"])
    yield ReportFigure(name, caption, figure)


def forest(results: Sequence[tuple[str, Any]], palette: Palette) -> Figure:
    """A point and an interval for each labelled line of the results, in a panel for each quantity."""
    effects: dict[tuple[str, ...], list[tuple[str, Any]]] = {}
    for label, row in results:
        effects.setdefault((row.analysis, row.quantity, row.at), []).append((label, row))
    labels = {title: [wrap(label, 48) for label, _ in rows] for title, rows in effects.items()}
    heights = [0.3 + len(texts) * (0.08 + 0.15 * max(t.count("\n") + 1 for t in texts)) for texts in labels.values()]
    figure = Figure((7.5, sum(heights) + 0.55 * len(heights) + 0.3), layout="constrained")
    axes = figure.subplots(len(effects), height_ratios=heights, squeeze=False)[:, 0]
    for ax, (title, rows) in zip(axes, effects.items(), strict=True):
        for y, (_, row) in enumerate(rows):
            style = palette[row.model]
            ax.plot([row.ci_low, row.ci_high], [y, y], color=style["color"])
            ax.plot(row.value, y, color=style["color"], marker=style["marker"], markersize=5)
        ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
        ax.set_yticks(range(len(rows)), labels[title])
        ax.set_ylim(len(rows) - 0.4, -0.6)
        ax.set_title(f"{row.title[0].upper()}{row.title[1:]}" + f" ({row.unit})" * bool(row.unit), loc="left")
    return figure


def panel_title(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _set_logarithmic(ax: Axes) -> None:
    """The tick labels are made plain: the default ones are math text, which is off so that names stay text."""
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.yaxis.set_major_formatter("{x:g}")
    if 5 <= high / low < 100:
        ax.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
    ax.yaxis.set_minor_formatter("{x:g}" if high / low < 100 else "")


def heat_map(ax: Axes, values: np.ndarray, first: float, last: float, label: str, scale: str) -> None:
    """A square matrix whose rows and columns both run from `first` to `last`."""
    half = (last - first) / max(1, len(values) - 1) / 2 or 0.5
    image = ax.imshow(values, cmap="cividis", origin="lower", aspect="auto", extent=(first - half, last + half) * 2)
    ax.set(xlabel=label, ylabel=label)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    ax.figure.colorbar(image, ax=ax, label=scale, shrink=0.85).formatter.set_useOffset(False)  # type: ignore[attr-defined]
