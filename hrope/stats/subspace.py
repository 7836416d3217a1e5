"""Fits to displacements p [D, width] of the residual stream. Held-out rows never reach a basis or a fit."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import orthogonal_procrustes, subspace_angles

from hrope.stats.intervals import divide

RANK_TOLERANCE = 1e-6
_HELD_OUT_SHARE = 0.2
_SUBSPACE_ENERGY = 0.99


def design_matrix(displacements: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    angles = np.outer(displacements.astype(np.float64), frequencies.astype(np.float64))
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
    index, first = np.arange(count), (count - size) // 2
    return {"random": rng.permutation(count) < size, "block": (index >= first) & (index < first + size)}


def unit(vectors: np.ndarray) -> np.ndarray:
    return divide(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))


def cosine_gram(vectors: np.ndarray) -> np.ndarray:
    return unit(vectors) @ unit(vectors).T


def mean_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float((unit(first) * unit(second)).sum(axis=-1).mean())


def relative_error(predicted: np.ndarray, true: np.ndarray) -> float:
    return float(np.linalg.norm(predicted - true) / np.linalg.norm(true))


def predictor(design: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The matrix that takes p on the training rows to its least-squares prediction on the held-out rows."""
    return design[held_out] @ np.linalg.pinv(design[~held_out], RANK_TOLERANCE)


def score(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    grams = cosine_gram(predicted), cosine_gram(true)
    return {
        "vector_cosine": mean_cosine(predicted, true),
        "gram_cosine": mean_cosine(grams[0].ravel(), grams[1].ravel()),
        "vector_error": relative_error(predicted, true),
        "gram_error": relative_error(*grams),
    }


def compare_layers(layers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For layers [layers, D, width]: the correlation of their centred Gram matrices, and their same-D cosine."""
    centred = layers - layers.mean(axis=1, keepdims=True)
    grams = (centred @ centred.transpose(0, 2, 1)).reshape(len(layers), -1)  # each has mean 0
    directions = unit(layers).reshape(len(layers), -1)
    return cosine_gram(grams), directions @ directions.T / layers.shape[1]


@dataclass(frozen=True)
class Transport:
    basis: np.ndarray  # [width, rank], shared by both layers
    linear: np.ndarray  # [rank, rank]
    orthogonal: np.ndarray  # a rotation times one scale

    @property
    def stretches(self) -> np.ndarray:
        """The eigenvalues of the linear map's symmetric polar factor."""
        return np.linalg.svd(self.linear, compute_uv=False)

    def errors(self, source: np.ndarray, target: np.ndarray) -> dict[str, float]:
        reduced, wanted = source @ self.basis, target @ self.basis
        errors = {"projection_error": relative_error(wanted @ self.basis.T, target)}
        for suffix, matrix in (("", self.linear), ("_orthogonal", self.orthogonal)):
            errors[f"reduced_error{suffix}"] = relative_error(reduced @ matrix, wanted)
            errors[f"full_error{suffix}"] = relative_error(reduced @ matrix @ self.basis.T, target)
        return errors


def fit_transport(source: np.ndarray, target: np.ndarray, size: int) -> Transport:
    """From one layer's training rows to the next one's. Both layers weigh the same in the basis."""
    stacked = np.vstack([layer / np.linalg.norm(layer) for layer in (source, target)])
    basis = np.linalg.svd(stacked, full_matrices=False)[2][:size].T
    reduced, wanted = source @ basis, target @ basis
    rotation, overlap = orthogonal_procrustes(reduced, wanted)
    linear = np.linalg.lstsq(reduced, wanted, rcond=RANK_TOLERANCE)[0]
    return Transport(basis, linear, rotation * overlap / (reduced**2).sum())


def main_subspace(vectors: np.ndarray) -> np.ndarray:
    """[width, size]: the fewest directions that hold 99% of the squared length."""
    _, values, directions = np.linalg.svd(vectors, full_matrices=False)
    return directions[: 1 + np.searchsorted(np.cumsum(values**2) / (values**2).sum(), _SUBSPACE_ENERGY)].T


def compare_subspaces(own: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    """Principal angles in degrees, beside those of random subspaces of the same sizes."""
    a, b = main_subspace(own), main_subspace(other)
    angles = np.degrees(subspace_angles(a, b))
    chance = [subspace_angles(rng.normal(size=a.shape), b).mean() for _ in range(10)]
    return {
        "angle_min": float(angles.min()),
        "angle_mean": float(angles.mean()),
        "angle_mean_by_chance": math.degrees(np.mean(chance)),
        "share_outside_token": relative_error(own @ b @ b.T, own) ** 2,
    }
