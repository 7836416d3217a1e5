"""What all figures share: one colour per model, the grid of panels, and curves with bands."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette, then Paul Tol's muted one: both are made for colour-blind readers.
_COLOURS = {
    "hierarchical": "#0072B2",
    "random_axial": "#D55E00",
    "periodic_axial": "#009E73",
    "sentence_axial": "#CC79A7",
    "rope": "#000000",
    "nope": "#888888",
    "alibi": "#E69F00",
    "learned": "#56B4E9",
    "sinusoidal": "#882255",
}
_SPARE_COLOURS = ("#332288", "#999933", "#44AA99", "#AA4499", "#117733", "#CC6677")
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
class Plate:
    name: str
    caption: str
    figure: Figure


class Palette:
    """A model keeps its colour in every figure. Its variants differ in line and marker."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._styles: dict[str, dict[str, Any]] = {}
        families: dict[str, list[str]] = {}
        for label in dict.fromkeys(labels):
            families.setdefault(label.partition(" [")[0], []).append(label)
        others = sorted(families.keys() - _COLOURS.keys())
        for name, variants in families.items():
            colour = _COLOURS.get(name) or _SPARE_COLOURS[others.index(name) % len(_SPARE_COLOURS)]
            for index, label in enumerate(variants):
                line, marker = _VARIANTS[index % len(_VARIANTS)]
                self._styles[label] = {"color": colour, "linestyle": line, "marker": marker}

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


def zero_line(ax: Axes) -> None:
    ax.axhline(0, color="#bbbbbb", linewidth=0.8, zorder=0)


def draw_curves(ax: Axes, rows: pd.DataFrame, palette: Palette) -> None:
    """`value` against `x` for each model, with its interval as a band."""
    for model, curve in rows.groupby("model", sort=False):
        style = palette[str(model)]
        ax.plot(curve["x"], curve["value"], **style)
        ax.fill_between(curve["x"], curve["ci_low"], curve["ci_high"], color=style["color"], alpha=0.15, linewidth=0)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def curves_by_corpus(
    rows: pd.DataFrame, palette: Palette, x: str, y: str, zero: bool = True
) -> tuple[Figure, dict[str, Axes]]:
    corpora = list(rows["corpus"].unique())
    figure, axes = panels(corpora)
    for ax, corpus in zip(axes, corpora, strict=True):
        draw_curves(ax, rows[rows["corpus"] == corpus], palette)
        ax.set(xlabel=x, ylabel=y)
        if zero:
            zero_line(ax)
    palette.legend(figure, rows["model"])
    return figure, dict(zip(corpora, axes, strict=True))
