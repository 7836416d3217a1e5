"""What does an additive position table look like, and how well does it interpolate?"""

from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from hrope.analyses.groups import Group, Pair
from hrope.analyses.measurement import Arrays, Measurement, Sample
from hrope.analyses.rows import Key, Row, seed_rows
from hrope.analyses.study import Analysis, Exhibit, Study
from hrope.analyses.subject import Subject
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
    name = "embeddings"
    needs_corpus: ClassVar[bool] = False

    def obstacle(self, subject: Subject) -> str | None:
        return None if subject.is_additive else "The model adds no position table to its embeddings."

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [PositionTable()]

    def _table(self, study: Study, subject: Subject) -> np.ndarray:
        return study.data(subject, PositionTable())["table"].astype(np.float64)

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
        for group in groups:
            yield from seed_rows(group, [describe_table(self._table(study, subject)) for subject in group.subjects])

    def exhibits(self, study: Study, groups: list[Group]) -> Iterator[Exhibit]:
        for group in groups:
            table = self._table(study, group.first)
            similarity = cosine_gram(table[:: -(-len(table) // _SHOWN_POSITIONS)])
            data = {"similarity": similarity, "components": principal_components(table)[0][:, :2]}
            yield Exhibit("embeddings", group.corpus, group.label, data)
