"""What does an additive position table look like, and how well does it interpolate?"""

from collections.abc import Iterator

import numpy as np

from hrope.evaluation.analysis import Analysis, Findings
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.plots import ReportFigure, heat_map, panels, quantity_figure
from hrope.evaluation.rows import Key, ResultRow, seed_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import joined
from hrope.model.subject import Subject
from hrope.stats.subspace import cosine_gram, mean_cosine, relative_error

_COMPONENTS = 32  # that get rows of their own
_SHOWN_POSITIONS = 512  # in the map of cosines, at most


class PositionTable(Measurement):
    """The vector that the model adds at each position."""

    def measure_whole(self, subject: Subject, sample: Sample) -> Arrays:
        return {"table": subject.position_table().cpu().numpy()}


def _table(study: Study, subject: Subject) -> np.ndarray:
    return study.data(subject, PositionTable())["table"].astype(float)


def principal_components(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each position's coordinates, and each component's share of the variance."""
    left, values, _ = np.linalg.svd(table - table.mean(axis=0), full_matrices=False)
    return left * values, values**2 / (values**2).sum()


def describe_table(table: np.ndarray) -> dict[Key, float]:
    """Return the spectrum of a table [positions, width], and how near its midpoints come to its true entries."""
    _, shares = principal_components(table)
    values = {
        Key("variance_in_two_components"): shares[:2].sum(),
        Key("components_for_90_percent"): 1 + shares.cumsum().searchsorted(0.9),
        Key("neighbour_cosine"): mean_cosine(table[1:], table[:-1]),
    }
    for index, singular in enumerate(np.linalg.svd(table, compute_uv=False)[:_COMPONENTS]):
        values[Key("singular_value", index + 1)] = singular
        values[Key("explained_variance", index + 1)] = shares[index]
    for step in (1, 2, 4, 8, 16, 32, 64):
        if 4 * step <= len(table):
            midpoints = (table[: -2 * step] + table[2 * step :]) / 2
            true = table[step:-step]
            values[Key("interpolation_cosine", step)] = mean_cosine(midpoints, true)
            values[Key("interpolation_error", step)] = relative_error(midpoints, true)
    return values


class Embeddings(Analysis):
    name = "embeddings"
    reads = ("text", "a task")
    needs_corpus = False
    title = "What does the table of positions look like?"
    titles = {
        "variance_in_two_components": "share of the variance in two principal components",
        "components_for_90_percent": "components that hold 90% of the variance",
        "neighbour_cosine": "cosine between neighbouring positions",
    }

    def why_not_applicable(self, subject: Subject) -> str | None:
        return None if subject.traits.is_additive else "The model adds no position table to its embeddings."

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [PositionTable()]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        return seed_rows(study, lambda subject: describe_table(_table(study, subject)))

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        if not findings.groups:
            return
        figure, axes = panels([joined(", ", *group.key) for group in findings.groups for _ in range(2)], 2, (4.0, 3.2))
        for left, right, group in zip(axes[::2], axes[1::2], findings.groups, strict=True):
            table = _table(findings.study, group.first)
            stride = 1 + (len(table) - 1) // _SHOWN_POSITIONS
            heat_map(left, cosine_gram(table[::stride]), 0, len(table) - 1, "position", "cosine")
            points, _ = principal_components(table)
            dots = right.scatter(points[:, 0], points[:, 1], c=range(len(table)), s=5, cmap="viridis")
            figure.colorbar(dots, label="position")
            right.set(xlabel="first principal component", ylabel="second principal component")
        yield ReportFigure(
            "embeddings", "The position table: cosine similarity, and two principal components (first seed).", figure
        )
        yield from quantity_figure(
            "embeddings_spectrum",
            "The spectrum of the position table.",
            findings.pooled(),
            findings.palette,
            "component",
            {"singular_value": "singular value", "explained_variance": "share of the variance"},
            logarithmic=["singular_value"],
        )
        yield from quantity_figure(
            "embeddings_interpolation",
            "How near the midpoint of two positions lands to the true position between them.",
            findings.pooled(),
            findings.palette,
            "distance to each neighbour",
            {"interpolation_cosine": "cosine", "interpolation_error": "relative error"},
        )
