"""What does an additive position table look like, and how well does it interpolate?"""

from collections.abc import Callable, Iterator

import numpy as np

from hrope.evaluation.analysis import Analysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.plots import ReportFigure, heat_map, panel_title, panels, quantity_figure
from hrope.evaluation.rows import Key, ResultRow, seed_rows
from hrope.evaluation.study import Study
from hrope.model.subject import Subject
from hrope.stats.subspace import cosine_gram, mean_cosine, relative_error

_COMPONENTS, _SHOWN_POSITIONS = 32, 512


class PositionTable(Measurement):
    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        return [lambda: {"table": subject.position_table().cpu().numpy()}]


def principal_components(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position's coordinates, and each component's share of the variance."""
    left, values, _ = np.linalg.svd(table - table.mean(axis=0), full_matrices=False)
    return left * values, values**2 / (values**2).sum()


def describe_table(table: np.ndarray) -> dict[Key, float]:
    shares = principal_components(table)[1]
    values = {
        Key("variance_in_two_components"): shares[:2].sum(),
        Key("components_for_90_percent"): 1 + np.searchsorted(shares.cumsum(), 0.9),
        Key("neighbour_cosine"): mean_cosine(table[1:], table[:-1]),
    }
    singular = np.linalg.svd(table, compute_uv=False)
    for index in range(min(_COMPONENTS, len(shares))):
        values[Key("singular_value", index + 1)] = singular[index]
        values[Key("explained_variance", index + 1)] = shares[index]
    for step in (2**power for power in range(7) if 2 ** (power + 2) <= len(table)):
        midpoints, true = (table[: -2 * step] + table[2 * step :]) / 2, table[step:-step]
        values[Key("interpolation_cosine", step)] = mean_cosine(midpoints, true)
        values[Key("interpolation_error", step)] = relative_error(midpoints, true)
    return values


class Embeddings(Analysis):
    name, reads = "embeddings", ("text", "a task")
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

    def _table(self, study: Study, subject: Subject) -> np.ndarray:
        return study.data(subject, PositionTable())["table"].astype(np.float64)

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for group in groups:
            yield from seed_rows(group, [describe_table(self._table(study, subject)) for subject in group.subjects])

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        if not (groups := findings.groups):
            return
        figure, axes = panels([panel_title(g.corpus, g.label) for g in groups for _ in range(2)], 2, (4.0, 3.2))
        for left, right, group in zip(axes[::2], axes[1::2], groups, strict=True):
            table = self._table(findings.study, group.first)
            stride, points = -(-len(table) // _SHOWN_POSITIONS), principal_components(table)[0]
            heat_map(left, cosine_gram(table[::stride]), 0, len(table) - 1, "position", "cosine")
            dots = right.scatter(points[:, 0], points[:, 1], c=np.arange(len(points)), s=5, cmap="viridis")
            figure.colorbar(dots, label="position")
            right.set(xlabel="first principal component", ylabel="second principal component")
        caption = "The position table: cosine similarity, and two principal components (first seed)."
        yield ReportFigure("embeddings", caption, figure)

        shown, caption = (findings.pooled(), findings.palette), "The spectrum of the position table."
        labels = {"singular_value": "singular value", "explained_variance": "share of the variance"}
        yield from quantity_figure("embeddings_spectrum", caption, *shown, "component", labels, ["singular_value"])
        caption = "How near the midpoint of two positions lands to the true position between them."
        labels = {"interpolation_cosine": "cosine", "interpolation_error": "relative error"}
        yield from quantity_figure("embeddings_interpolation", caption, *shown, "distance to each neighbour", labels)
