"""Linear fits for the analysis `geometry`.

p [D, width] holds the change of a layer's residual stream at each displacement D of a phrase's position. Some rows of
p are held out, and those never reach a basis or a fit.
"""

import math

import numpy as np
from scipy.linalg import orthogonal_procrustes, subspace_angles

from hrope.stats.intervals import divide

RANK_TOLERANCE = 1e-6
_HELD_OUT_SHARE = 0.2
_SUBSPACE_ENERGY = 0.99


def design_matrix(displacements: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The rotary features [D, 2 * frequencies], which are all zero at a displacement of zero."""
    angles = np.outer(displacements.astype(float), frequencies)
    return np.hstack((np.cos(angles) - 1, np.sin(angles)))


def spectrum(matrix: np.ndarray) -> np.ndarray:
    """Singular values, relative to the largest."""
    values = np.linalg.svd(matrix, compute_uv=False)
    return values / values[0]


def rank(matrix: np.ndarray) -> int:
    return int((spectrum(matrix) > RANK_TOLERANCE).sum())


def held_out_masks(count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A random fifth of the rows, and the contiguous fifth in the middle."""
    size = max(2, round(count * _HELD_OUT_SHARE))
    from_first = np.arange(count) - (count - size) // 2
    return {"random": rng.permutation(count) < size, "block": (from_first >= 0) & (from_first < size)}


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to a length of 1."""
    return divide(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))


def cosine_gram(vectors: np.ndarray) -> np.ndarray:
    """The cosine between each two rows."""
    return unit(vectors) @ unit(vectors).T


def mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float((unit(first) * unit(second)).sum(axis=-1).mean())


def relative_error(predicted: np.ndarray, true: np.ndarray) -> float:
    return float(np.linalg.norm(predicted - true) / np.linalg.norm(true))


def predictor(design: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The matrix that takes p on the training rows to its least-squares prediction on the held-out rows."""
    return design[held_out] @ np.linalg.pinv(design[~held_out], RANK_TOLERANCE)


def score(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """How well a prediction gives the rows themselves, and the cosines between the rows."""
    predicted_gram = cosine_gram(predicted)
    true_gram = cosine_gram(true)
    return {
        "vector_cosine": mean_cosine(predicted, true),
        "gram_cosine": mean_cosine(predicted_gram.ravel(), true_gram.ravel()),
        "vector_error": relative_error(predicted, true),
        "gram_error": relative_error(predicted_gram, true_gram),
    }


def compare_layers(layers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For layers [layers, D, width]: the correlation of their centred Gram matrices, and their same-D cosine."""
    centred = layers - layers.mean(axis=1, keepdims=True)
    grams = (centred @ centred.transpose(0, 2, 1)).reshape(len(layers), -1)  # each has mean 0
    directions = unit(layers).reshape(len(layers), -1)
    return cosine_gram(grams), directions @ directions.T / layers.shape[1]


def transport(
    source: np.ndarray, target: np.ndarray, held_out: np.ndarray, size: int
) -> tuple[dict[str, float], np.ndarray]:
    """Fit two maps from one layer's p to the next layer's: a linear map, and a rotation times one scale.

    Both maps act in a subspace of that `size`, in whose basis both layers weigh the same. The first result has the
    relative errors on the held-out rows: of the subspace alone, and of each map inside the subspace and in the full
    width. The second has the linear map's stretches, which are the eigenvalues of its symmetric polar factor.
    """
    known = source[~held_out], target[~held_out]
    stacked = np.vstack([layer / np.linalg.norm(layer) for layer in known])
    basis = np.linalg.svd(stacked, full_matrices=False)[2][:size].T
    known_source, known_target = (layer @ basis for layer in known)
    linear = np.linalg.lstsq(known_source, known_target, rcond=RANK_TOLERANCE)[0]
    rotation, overlap = orthogonal_procrustes(known_source, known_target)
    orthogonal = rotation * overlap / (known_source**2).sum()

    true = target[held_out]
    errors = {"projection_error": relative_error(true @ basis @ basis.T, true)}
    for suffix, matrix in (("", linear), ("_orthogonal", orthogonal)):
        predicted = source[held_out] @ basis @ matrix
        errors[f"reduced_error{suffix}"] = relative_error(predicted, true @ basis)
        errors[f"full_error{suffix}"] = relative_error(predicted @ basis.T, true)
    return errors, np.linalg.svd(linear, compute_uv=False)


def main_subspace(vectors: np.ndarray) -> np.ndarray:
    """A basis [width, size] of the fewest directions that hold 99% of the vectors' squared length."""
    _, values, directions = np.linalg.svd(vectors, full_matrices=False)
    return directions[: 1 + np.searchsorted(np.cumsum(values**2) / (values**2).sum(), _SUBSPACE_ENERGY)].T


def compare_subspaces(own: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    """Principal angles in degrees, beside those of random subspaces of the same sizes."""
    own_basis = main_subspace(own)
    other_basis = main_subspace(other)
    angles = np.degrees(subspace_angles(own_basis, other_basis))
    chance = [subspace_angles(rng.normal(size=own_basis.shape), other_basis).mean() for _ in range(10)]
    return {
        "angle_min": float(angles.min()),
        "angle_mean": float(angles.mean()),
        "angle_mean_by_chance": math.degrees(np.mean(chance)),
        "share_outside_token": relative_error(own @ other_basis @ other_basis.T, own) ** 2,
    }
