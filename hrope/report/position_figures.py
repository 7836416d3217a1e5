"""The figures of position geometry, position tables, length and retrieval."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from hrope.analyses.evaluate import Results
from hrope.analyses.study import Exhibit
from hrope.report.select import pooled
from hrope.report.style import Palette, Plate, draw_curves, panels, zero_line

# name, analysis, caption, x label, {quantity: y label}
_CURVES = (
    (
        "geometry_agreement",
        "geometry",
        "How alike the phrases' displacements are.",
        "layer",
        {"agreement": "cosine between two phrases", "agreement_with_mean": "cosine with the mean of all"},
    ),
    (
        "geometry_spectrum",
        "geometry",
        "The spectrum of the design matrix. Its rank counts the values above 1e-6.",
        "index",
        {"design_spectrum": "singular value / largest"},
    ),
    (
        "geometry_fit",
        "geometry",
        "A linear map from the design matrix, on held-out displacements. A constant is the baseline to beat.",
        "layer",
        {
            "vector_cosine": "cosine, random split",
            "vector_cosine_block": "cosine, held-out block",
            "constant_cosine": "cosine of a constant",
        },
    ),
    (
        "geometry_perturbed",
        "geometry",
        "The same fit from perturbed frequency ladders.",
        "layer",
        {
            "perturbed_mean": "mean cosine, random split",
            "perturbed_best": "best cosine, random split",
            "perturbed_mean_block": "mean cosine, held-out block",
        },
    ),
    (
        "geometry_norms",
        "geometry",
        "The length of the displacement in each layer.",
        "layer",
        {"norm": "length", "relative_norm": "length / the state's"},
    ),
    (
        "geometry_transport",
        "geometry",
        "Held-out error of a map from each layer's displacements to the next one's.",
        "layer",
        {
            "transport_full_error": "error, linear map",
            "transport_full_error_orthogonal": "error, scaled rotation",
            "transport_projection_error": "error of the basis alone",
        },
    ),
    (
        "geometry_stretch",
        "geometry",
        "The stretches of that linear map. For a scaled rotation all would be equal.",
        "layer",
        {
            f"transport_stretch_{name}": f"{word} stretch"
            for name, word in (("min", "least"), ("median", "median"), ("max", "greatest"))
        },
    ),
    (
        "geometry_angles",
        "geometry",
        "Each axis's subspace against the token axis's.",
        "layer",
        {
            "angle_mean": "mean principal angle, degrees",
            "angle_mean_by_chance": "the same by chance",
            "share_outside_token": "share outside the token subspace",
        },
    ),
    (
        "embeddings_spectrum",
        "embeddings",
        "The spectrum of the position table.",
        "component",
        {"singular_value": "singular value", "explained_variance": "share of the variance"},
    ),
    (
        "embeddings_interpolation",
        "embeddings",
        "How near the midpoint of two positions lands to the true position between them.",
        "distance to each neighbour",
        {"interpolation_cosine": "cosine", "interpolation_error": "relative error"},
    ),
    (
        "length",
        "length",
        "Loss by position, out to a multiple of the training context.",
        "position (end of bin)",
        {"loss": "loss, nats a token", "loss_interpolated": "loss with interpolation"},
    ),
    (
        "retrieval",
        "retrieval",
        "The loss saved on a repeated span, against a context with another span in place of the first copy.",
        "tokens between the copies",
        {"saved": "saved, nats a token", "saved_interpolated": "saved, with interpolation"},
    ),
)
_LOGARITHMIC = ("design_spectrum", "norm", "singular_value", "transport_stretch")


def curves(results: Results, palette: Palette) -> Iterator[Plate]:
    for name, analysis, caption, x_label, quantities in _CURVES:
        rows = pooled(results.table, analysis, *quantities).dropna(subset="value")
        if rows.empty:
            continue
        places = [(place, own) for place, own in rows.groupby(["corpus", "axis"], sort=False)]
        # With one quantity the places stand side by side; with several, each has a row.
        titles = [_title(corpus, axis and f"{axis} axis") for (corpus, axis), _ in places for _ in quantities]
        figure, axes = panels(titles, columns=len(quantities) if len(quantities) > 1 else 3, size=(3.5, 2.6))
        cases = ((own, quantity) for _, own in places for quantity in quantities)
        for ax, (own, quantity) in zip(axes, cases, strict=True):
            _draw_quantity(ax, own[own["quantity"] == quantity], quantity, palette)
            ax.set(xlabel=x_label, ylabel=quantities[quantity])
        palette.legend(figure, rows["model"])
        yield Plate(name, caption, figure)


def _draw_quantity(ax: Axes, rows: pd.DataFrame, quantity: str, palette: Palette) -> None:
    if quantity.startswith(_LOGARITHMIC) and (rows["value"] > 0).any():
        draw_curves(ax, rows.assign(ci_low=np.nan), palette)
        logarithmic(ax)
    else:
        draw_curves(ax, rows, palette)
        ax.ticklabel_format(axis="y", useOffset=False)
    if quantity == "design_spectrum":
        ax.axhline(1e-6, color="#888888", linewidth=0.8, linestyle="--")
    if quantity.startswith("saved"):
        zero_line(ax)


def logarithmic(ax: Axes) -> None:
    """With plain tick labels: the default ones are math text, which is off so that names stay text."""
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.yaxis.set_major_formatter("{x:g}")
    if 5 <= high / low < 100:
        ax.yaxis.set_minor_locator(LogLocator(subs=(2, 5)))
    ax.yaxis.set_minor_formatter("{x:g}" if high / low < 100 else "")


def _title(*parts: Any) -> str:
    return ", ".join(str(part) for part in parts if part)


def _heat_map(ax: Axes, values: np.ndarray, first: float, last: float, label: str, scale: str) -> None:
    half = (last - first) / max(1, len(values) - 1) / 2 or 0.5
    image = ax.imshow(values, cmap="cividis", origin="lower", aspect="auto", extent=(first - half, last + half) * 2)
    ax.set(xlabel=label, ylabel=label)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    ax.figure.colorbar(image, ax=ax, label=scale, shrink=0.85).formatter.set_useOffset(False)  # type: ignore[attr-defined]


def _of_kind(results: Results, kind: str) -> list[Exhibit]:
    return [exhibit for exhibit in results.exhibits if exhibit.kind == kind]


def geometry_matrices(results: Results, palette: Palette) -> Iterator[Plate]:
    if not (exhibits := _of_kind(results, "geometry")):
        return
    titles = [_title(e.corpus, e.model, f"{e.data['axis']} axis") for e in exhibits]
    figure, axes = panels(
        [f"{t}, layer {e.data['layer']}" for t, e in zip(titles, exhibits, strict=True)], size=(3.6, 3.1)
    )
    for ax, e in zip(axes, exhibits, strict=True):
        _heat_map(ax, e.data["gram"], e.data["grid"][0], e.data["grid"][-1], "displacement D", "cosine")
    yield Plate(
        "geometry_gram", "The cosine between the hidden-state changes of two displacements (first seed).", figure
    )

    figure, axes = panels([title for title in titles for _ in range(2)], columns=2, size=(3.9, 3.1))
    scales = {"correlation": "correlation of centred Gram matrices", "cosine": "cosine at the same D"}
    for ax, (e, key) in zip(axes, ((e, key) for e in exhibits for key in scales), strict=True):
        _heat_map(ax, e.data[key], e.data["layers"][0], e.data["layers"][-1], "layer", scales[key])
    yield Plate("geometry_layers", "How alike the layers' displacements are (first seed).", figure)


def position_tables(results: Results, palette: Palette) -> Iterator[Plate]:
    if not (exhibits := _of_kind(results, "embeddings")):
        return
    figure, axes = panels([_title(e.corpus, e.model) for e in exhibits for _ in range(2)], columns=2, size=(4.0, 3.2))
    for left, right, e in zip(axes[::2], axes[1::2], exhibits, strict=True):
        points = e.data["components"]
        _heat_map(left, e.data["similarity"], 0, len(points) - 1, "position", "cosine")
        dots = right.scatter(points[:, 0], points[:, 1], c=np.arange(len(points)), s=5, cmap="viridis")
        figure.colorbar(dots, label="position")
        right.set(xlabel="first principal component", ylabel="second principal component")
    yield Plate(
        "embeddings", "The position table: cosine similarity, and two principal components (first seed).", figure
    )


FIGURES = (geometry_matrices, position_tables, curves)
