"""The figures of the geometry of position."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hrope.evaluation.findings import Findings
from hrope.evaluation.plots import ReportFigure, heat_map, panels, quantity_figure
from hrope.stats.subspace import RANK_TOLERANCE, compare_layers, cosine_gram

TITLES = {
    "rank": "rank of the design matrix",
    "agreement": "cosine between two phrases' changes",
    "relative_norm": "length of the change, over the state's",
    "vector_cosine": "cosine of the linear fit",
    "vector_cosine_block": "cosine of the linear fit, held-out block",
    "constant_cosine": "cosine of a constant",
    "perturbed_best": "best cosine from perturbed frequencies",
    "transport_full_error": "error of a linear map to the next layer",
    "angle_mean": "mean angle to the token axis's subspace",
}
# By the figure's name: its caption, and the label of each quantity that it shows against the layer.
_CURVES = {
    "agreement": (
        "How alike the phrases' displacements are.",
        {"agreement": "cosine between two phrases", "agreement_with_mean": "cosine with the mean of all"},
    ),
    "fit": (
        "A linear map from the design matrix, on held-out displacements. A constant is the baseline to beat.",
        {"vector_cosine": "cosine, random split", "vector_cosine_block": "cosine, held-out block"}
        | {"constant_cosine": "cosine of a constant"},
    ),
    "perturbed": (
        "The same fit from perturbed frequency ladders.",
        {"perturbed_mean": "mean cosine, random split", "perturbed_best": "best cosine, random split"}
        | {"perturbed_mean_block": "mean cosine, held-out block"},
    ),
    "norms": (
        "The length of the displacement in each layer.",
        {"norm": "length", "relative_norm": "length / the state's"},
    ),
    "transport": (
        "Held-out error of a map from each layer's displacements to the next one's.",
        {"transport_full_error": "error, linear map", "transport_full_error_orthogonal": "error, scaled rotation"}
        | {"transport_projection_error": "error of the basis alone"},
    ),
    "stretch": (
        "The stretches of that linear map. For a scaled rotation all would be equal.",
        {"transport_stretch_min": "least stretch", "transport_stretch_median": "median stretch"}
        | {"transport_stretch_max": "greatest stretch"},
    ),
    "angles": (
        "Each axis's subspace against the token axis's.",
        {"angle_mean": "mean principal angle, degrees", "angle_mean_by_chance": "the same by chance"}
        | {"share_outside_token": "share outside the token subspace"},
    ),
}
_LOGARITHMIC = ("design_spectrum", "norm", *_CURVES["stretch"][1])


class Moves(NamedTuple):
    """How one model's hidden states change along one axis."""

    title: str
    grid: tuple[float, ...]  # the displacements
    layers: dict[int, np.ndarray]  # by layer, the changes [displacements, width]
    featured: int  # the layer that is shown on its own


def curve_figures(findings: Findings) -> Iterator[ReportFigure]:
    rows, palette = findings.pooled(), findings.palette
    caption = "The spectrum of the design matrix. Its rank counts the values above 1e-6."
    labels = {"design_spectrum": "singular value / largest"}
    yield from quantity_figure(
        "geometry_spectrum", caption, rows, palette, "index", labels, _LOGARITHMIC, RANK_TOLERANCE
    )
    for name, (caption, labels) in _CURVES.items():
        yield from quantity_figure(f"geometry_{name}", caption, rows, palette, "layer", labels, _LOGARITHMIC)


def matrix_figures(shown: list[Moves]) -> Iterator[ReportFigure]:
    if not shown:
        return
    figure, axes = panels([f"{moves.title}, layer {moves.featured}" for moves in shown], size=(3.6, 3.1))
    for ax, (_, grid, layers, featured) in zip(axes, shown, strict=True):
        heat_map(ax, cosine_gram(layers[featured]), grid[0], grid[-1], "displacement D", "cosine")
    caption = "The cosine between the hidden-state changes of two displacements (first seed)."
    yield ReportFigure("geometry_gram", caption, figure)

    figure, axes = panels([moves.title for moves in shown for _ in range(2)], columns=2, size=(3.9, 3.1))
    for left, right, (_, _, layers, _) in zip(axes[::2], axes[1::2], shown, strict=True):
        correlation, cosine = compare_layers(np.stack(list(layers.values())))
        heat_map(left, correlation, min(layers), max(layers), "layer", "correlation of centred Gram matrices")
        heat_map(right, cosine, min(layers), max(layers), "layer", "cosine at the same D")
    yield ReportFigure("geometry_layers", "How alike the layers' displacements are (first seed).", figure)
