"""Do the intervals cover, and do the verdicts hold their level? All goes through the product's own statistics."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed

from benchmarks import controls, equivalence, false_findings
from benchmarks.harness import Finding
from hrope.analyses.well.fits import within_products
from hrope.report.corpus import pair_counts
from hrope.stats.intervals import Estimate, Sampling, Term, difference, estimate_terms
from hrope.stats.well import Cells, WellRules, Wells
from hrope.stats.within import REACH, Products, WithinCurves

DEPTH, CONTROL_DEPTH, SEEDS = 0.3, 0.2, 3
VARIANT_DEPTH = 0.45
WITHIN = (
    "gap_within",
    "gap_true",
    "a contrast of depths",
    "a contrast of gaps",
    "a contrast between corpora",
    "a contrast of losses",
)
SEED_DEVIATIONS = (0.0, 0.03, 0.10)
_CONTEXT, _WINDOWS, _POOL = 512, 3, 1500
_FARTHEST = 320  # beyond this distance too few pairs share a paragraph for any cell to count
_RULES = WellRules(min_pairs=200, min_documents=10, fit_range=5)
_SHAPE = np.array([0, *(1 - ((k - 3) / 3) ** 2 for k in range(1, 6))])  # 1 at its vertex, k = 3


@cache
def _labels(random_labels: bool) -> np.ndarray:
    """[documents, windows, tokens]. Like WikiText's, the paragraphs average 128 tokens, a quarter
    of them are short headings, and their length varies from one document to the next."""
    rng, pool = np.random.default_rng(int(random_labels)), []
    for _ in range(_POOL):
        typical = rng.lognormal(np.log(135), 0.3)
        lengths = np.where(rng.random(400) < 0.25, rng.integers(5, 15, 400), rng.lognormal(np.log(typical), 0.6, 400))
        ends = np.cumsum(rng.geometric(1 / 128, 400) if random_labels else lengths)
        pool.append(np.searchsorted(ends, np.arange(_WINDOWS * _CONTEXT)).reshape(_WINDOWS, -1))
    return np.array(pool)


@cache
def _document_pool(random_labels: bool) -> np.ndarray:
    """Pair counts [documents, distance, k]."""
    counts = [sum(pair_counts(window, _CONTEXT, 5) for window in windows) for windows in _labels(random_labels)]
    return np.array(counts, dtype=np.int32).transpose(0, 2, 1)[:, :_FARTHEST]


@cache
def _indicator_pool(random_labels: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each document's products of the indicators, and its pairs."""
    sums = [within_products(torch.zeros(_CONTEXT, _CONTEXT), windows) for windows in _labels(random_labels)]
    products, pairs = (np.array(part)[:, 0].sum(axis=1) for part in zip(*sums, strict=True))
    return products, pairs


def _within_arm(
    random: bool, chosen: list[np.ndarray], depth: float, deviation: float, rng: np.random.Generator
) -> list[list[Products]]:
    """A step of that depth, with the effects of `_arm`. `chosen` are the pool's documents at each seed."""
    own_depth, arm = depth + rng.normal(0, 0.1, (len(chosen[0]), 1)), []
    for documents in chosen:
        products, pairs = (part[documents] for part in _indicator_pool(random))
        curve = -(own_depth + rng.normal(0, deviation)) + rng.normal(0, 0.08, (len(documents), REACH + 1))
        products[:, :-1, -1] = np.einsum("dij,dj->di", products[:, :-1, :-1], curve)
        arm.append([Products(products, pairs)])
    return arm


def _within_estimates(
    documents: int, deviation: float, rng: np.random.Generator
) -> Iterator[tuple[str, Estimate, float]]:
    """The within-query gaps and the contrasts of `compare=`, each with its truth."""
    sampling, real, every_seed = (
        Sampling(np.arange(documents), draws=0),
        [rng.integers(_POOL, size=documents)] * SEEDS,
        [True] * SEEDS,
    )
    random = [rng.integers(_POOL, size=documents) for _ in range(SEEDS)]

    def depth(*arms: list[list[Products]], seed: int = 0) -> Estimate:
        return WithinCurves(arms, 10, replace(sampling, seed=seed)).depth([1, -1][: len(arms)])

    def contrast(variant: Estimate, baseline: Estimate) -> Estimate:
        return difference(variant, baseline, every_seed, every_seed)

    model, variant = (_within_arm(False, real, size, deviation, rng) for size in (DEPTH, VARIANT_DEPTH))
    control, its_variant = (_within_arm(True, random, CONTROL_DEPTH, deviation, rng) for _ in range(2))
    by_true_labels = _within_arm(False, real, CONTROL_DEPTH, deviation, rng)
    elsewhere = _within_arm(False, [rng.integers(_POOL, size=documents)] * SEEDS, VARIANT_DEPTH, deviation, rng)
    gap, change = depth(model, control), DEPTH - VARIANT_DEPTH
    yield "gap_within", gap, CONTROL_DEPTH - DEPTH
    yield "gap_true", depth(model, by_true_labels), CONTROL_DEPTH - DEPTH
    yield "a contrast of depths", contrast(depth(variant), depth(model)), change
    yield "a contrast of gaps", contrast(depth(variant, its_variant), gap), change
    yield "a contrast between corpora", contrast(depth(elsewhere, seed=1), depth(model)), change

    tokens, level = rng.integers(200, 1500, documents), rng.normal(4.5, 0.4, documents)
    losses = []
    for mean in (0.02, 0):  # a document's own level cancels; a model's own way with it, and each seed's, do not
        own = level + mean + rng.normal(0, 0.03, documents)
        seeds = (own + rng.normal(0, deviation / 5) + rng.normal(0, 0.024, documents) for _ in range(SEEDS))
        losses.append(estimate_terms([[Term(loss * tokens, tokens)] for loss in seeds], sampling))
    yield "a contrast of losses", contrast(*losses), 0.02


def _arm(counts: list[np.ndarray], depth: float, deviation: float, rng: np.random.Generator) -> list[list[Cells]]:
    """A document has its own level and depth at every seed; each seed adds its own depth, and noise."""
    documents = len(counts[0])
    level = rng.normal(0, 0.1, (documents, 1, 1)) - 1.2 * np.log1p(np.arange(_FARTHEST))[:, None]
    own_depth = depth + rng.normal(0, 0.1, (documents, 1))
    arm = []
    for count in counts:
        curve = -(own_depth + rng.normal(0, deviation)) * _SHAPE + rng.normal(0, 0.08, (documents, len(_SHAPE)))
        arm.append([Cells(count * (level + curve[:, None]), count)])
    return arm


def replicate(number: int, documents: int, draws: int = 500) -> dict[str, float]:
    rng = np.random.default_rng([number, documents])
    real = [_document_pool(False)[rng.integers(_POOL, size=documents)]] * SEEDS
    random = [_document_pool(True)[rng.integers(_POOL, size=documents)] for _ in range(SEEDS)]
    jackknife = Sampling(np.arange(documents), draws=0)
    outcome = {"flat ok": float(Wells([_arm(real, 0, 0, rng)], _RULES, jackknife).status() == "ok")}
    for deviation in SEED_DEVIATIONS:
        arms = [_arm(real, DEPTH, deviation, rng), _arm(random, CONTROL_DEPTH, deviation, rng)]
        sampling = Sampling(jackknife.units, draws, number) if deviation == 0.10 else jackknife
        alone, both = Wells(arms[:1], _RULES, sampling), Wells(arms, _RULES, jackknife)
        # Every replicate counts, also one whose status would withhold the depth.
        depth = alone.resampling.estimate(alone.replicates(0, "u_star"))
        gap = both.resampling.estimate(both.replicates(0, "u_star") - both.replicates(1, "u_star"))
        for name, estimate, truth in (("U*", depth, -DEPTH), ("gap", gap, CONTROL_DEPTH - DEPTH)):
            outcome[f"{name} covered {deviation}"] = estimate.low <= truth <= estimate.high
            outcome[f"{name} error {deviation}"] = estimate.value - truth
    for deviation in SEED_DEVIATIONS:
        for name, estimate, truth in _within_estimates(documents, deviation, rng):
            outcome[f"{name} covered {deviation}"] = estimate.low <= truth <= estimate.high
    return outcome | {"bootstrap covered": depth.boot_low <= -DEPTH <= depth.boot_high}


def summarise(outcomes: list[dict[str, float]]) -> dict[str, float]:
    return {key: float(np.mean([outcome[key] for outcome in outcomes])) for key in outcomes[0]}


def run(scratch: Path) -> Iterator[Finding]:
    yield from false_findings.findings()
    yield from equivalence.findings()
    yield from controls.findings()
    for documents in (60, 120):
        mean = summarise(Parallel(n_jobs=-1)(delayed(replicate)(number, documents) for number in range(1000)))
        for deviation in SEED_DEVIATIONS:
            case, small = f"{documents} documents, seed deviation {deviation:g}", deviation <= 0.03
            for name in ("U*", "gap"):
                yield Finding(f"Coverage of {name}, {case}", [mean[f"{name} covered {deviation}"]], low=0.93)
                if small:
                    yield Finding(f"Bias of {name}, {case}", [abs(mean[f"{name} error {deviation}"])], high=0.005)
            for name in WITHIN:
                yield Finding(f"Coverage of {name}, {case}", [mean[f"{name} covered {deviation}"]], low=0.93)
        yield Finding(f"`ok` on a flat curve, {documents} documents", [mean["flat ok"]], high=0.04)
        yield Finding(f"Coverage of the pooled bootstrap, {case}", [mean["bootstrap covered"]], high=0.72)
