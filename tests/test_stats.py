import math

import numpy as np
import pytest
from scipy import stats

from benchmarks import calibration
from benchmarks.equivalence import called_equivalent
from benchmarks.false_findings import false_findings
from hrope.stats import corpora
from hrope.stats.intervals import (
    Estimate,
    Sampling,
    Term,
    across_seeds,
    difference,
    estimate_terms,
    p_on_a_task,
    range_ratio,
    shortfall,
    value_range,
)
from hrope.stats.well import Cells, WellRules, Wells, default_range, fit_parabolas

RULES = WellRules(min_pairs=10, min_documents=5, fit_range=5)
SAMPLING = Sampling(np.arange(20), draws=300)
K = np.arange(7)


def planted(curve, noise=0.01, seed=0, counts=None):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 9, (20, 30, 7)) if counts is None else counts
    means = np.where(K > 0, curve, 0) - np.sqrt(np.arange(30))[:, None] + rng.normal(0, noise, (20, 1, 7))
    return Cells(counts * means, counts)


def wells(*conditions, rules=RULES):
    return Wells([[[cells] for cells in seeds] for seeds in conditions], rules, SAMPLING)


def test_the_interval_follows_the_formula():
    values = np.random.default_rng(0).normal(size=(3, 20)) + np.array([[0.0], [0.5], [0.2]])
    e = estimate_terms([[Term(seed, np.ones(20))] for seed in values], SAMPLING)
    documents, seeds = values.mean(axis=0).var(ddof=1) / 20, values.mean(axis=1).var(ddof=1) / 3

    def half_width(alpha):
        return math.sqrt(stats.t.isf(alpha / 2, 19) ** 2 * documents + stats.t.isf(alpha / 2, 2) ** 2 * seeds)

    assert (e.low, e.high) == pytest.approx((values.mean() - half_width(0.05), values.mean() + half_width(0.05)))
    assert e.boot_high - e.boot_low == pytest.approx(2 * 1.96 * math.sqrt(documents), rel=0.2)
    one = estimate_terms([[Term(values[0], np.ones(20))]], SAMPLING)
    assert (one.low, one.high) == pytest.approx(stats.ttest_1samp(values[0], 0).confidence_interval())
    assert half_width(e.p) == pytest.approx(abs(values.mean()))
    assert one.p == pytest.approx(stats.ttest_1samp(values[0], 0).pvalue) == across_seeds(list(values[0])).p
    assert across_seeds(list(values[0])).low == pytest.approx(one.low)


@pytest.mark.parametrize(("seeds", "solved", "ratio"), [(3, None, 10), (3, 0.5, 100), (5, 0.5, 100)])
def test_verdicts_hold_their_level_where_satterthwaites_rule_does_not(seeds, solved, ratio):
    rates = false_findings(seeds, solved, ratio, tests=8400)
    decided = [size for size, (ours, _) in rates.items() if ours is not None]
    assert decided == ({3: [], 5: [1, 7]}[seeds] if solved else [1, 7, 30])
    assert all(ours is None or ours < 0.07 for ours, _ in rates.values())
    assert seeds == 5 or rates[7][1] > 0.12


def test_the_p_of_equivalence_is_that_of_two_one_sided_t_tests():
    values = [0.012, -0.004, 0.009, 0.001, 0.015]
    sides = stats.ttest_1samp(values, 0.02, alternative="less"), stats.ttest_1samp(values, -0.02, alternative="greater")
    assert across_seeds(values).p_beyond(0.02) == pytest.approx(max(side.pvalue for side in sides))
    assert across_seeds(values).p_beyond(0.005) == across_seeds(values).p_beyond(0) == 1


@pytest.mark.parametrize("failing", [None, 0.5])
def test_equivalence_is_found_within_the_margin_and_rarely_at_it(failing):
    assert called_equivalent(0, 0.005, failing, size=2, families=20) == 1
    assert called_equivalent(0.05, 0.005, failing, size=2, families=200) < 0.07


@pytest.mark.parametrize("seeds", [5, 7, 12, 15, 30])
def test_on_a_task_the_level_holds_over_every_way_in_which_seeds_can_split(seeds):
    splits = [(won, lost, seeds - won - lost) for won in range(seeds + 1) for lost in range(seeds + 1 - won)]
    chance = stats.multinomial.pmf(splits, seeds, [0.25, 0.25, 0.5])
    p = np.array([p_on_a_task(across_seeds(np.repeat([1, -1, 0], split)).p, seeds) for split in splits])
    assert max(1 - (1 - chance[p < 0.05 / tests].sum()) ** tests for tests in range(1, 101)) < 0.055


def test_what_rounding_leaves_of_a_tie_is_no_difference():
    ones = np.ones(20)
    thirds, whole = [Term(ones, ones, share) for share in (0.1, 0.2)], [Term(ones, ones, 0.3)]
    gap = estimate_terms([[*thirds, -whole[0]]] * 3, SAMPLING)
    contrast = difference(*(estimate_terms([terms] * 3, SAMPLING) for terms in (thirds, whole)), [True] * 3, [True] * 3)
    assert (gap.value, gap.p, contrast.value, contrast.p) == (0, 1, 0, 1)
    assert estimate_terms([[Term(1e-20 * ones, ones)]] * 3, SAMPLING).p < 0.001


def test_only_contributing_documents_count_and_a_source_is_one_unit():
    values = np.random.default_rng(0).normal(size=10)
    alone = estimate_terms([[Term(values, np.ones(10))]], Sampling(np.arange(10)))
    padded = estimate_terms(
        [[Term(np.append(values, [0, 0]), np.append(np.ones(10), [0, 0]))]], Sampling(np.arange(12))
    )
    doubled = estimate_terms([[Term(np.repeat(values, 2), np.ones(20))]], Sampling(np.arange(20) // 2))
    assert padded == alone and (doubled.low, doubled.n_units) == (pytest.approx(alone.low), 10)


def test_the_parabola_equals_numpys_weighted_fit():
    k, curve, pairs = np.arange(1, 6), np.array([-0.2, -0.4, -0.5, -0.3, -0.2]), np.array([900.0, 500, 100, 40, 5])
    assert fit_parabolas(k, curve, pairs).coefficients == pytest.approx(np.polyfit(k, curve, 2, w=np.sqrt(pairs))[::-1])


def test_a_planted_well_is_recovered():
    found = wells([planted(0.05 * (K - 2.6) ** 2 - 0.4, seed=seed) for seed in range(3)])
    depth, status = found.contrast("u_star")
    assert status == "ok" and depth.low < -0.4 < depth.high and depth.value == pytest.approx(-0.4, abs=0.01)
    assert found.location().value == pytest.approx(2.6, abs=0.03) and found.draws_without_well() == 0


@pytest.mark.parametrize(
    "curve",
    [-0.05 * (K - 3) ** 2 - 0.1, 0.01 * (K - 9) ** 2 - 1, 0.05 * (K - 3) ** 2 + 0.1, 0 * K],
    ids=["opens downward", "vertex outside", "above zero", "flat"],
)
def test_no_well_gives_no_depth_but_still_a_gap_in_the_lowest_u(curve):
    found = wells([planted(0.05 * (K - 3) ** 2 - 0.4)], [planted(curve, seed=1)])
    alone = wells([planted(curve, seed=1)])
    assert (found.status(0), found.status(1)) == ("ok", "no_well")
    for fit in (alone, found):
        depth, status = fit.contrast("u_star")
        assert status == "no_well" and math.isnan(depth.value) and math.isnan(depth.low)
    assert math.isnan(alone.location().value)
    assert found.contrast("u_min")[0].value == pytest.approx(-0.4 - curve[1:6].min(), abs=0.02)


def test_cells_need_pairs_and_documents_at_each_seed():
    counts = np.ones((20, 30, 7), int)
    counts[4:, :, 3], counts[:4, :, 3] = 0, 100  # many pairs, but from four documents
    counts[9:, :, 4:] = 0  # nine pairs a seed, and 27 over the seeds
    found = wells([planted(0.05 * (K - 2) ** 2 - 0.4, counts=counts)] * 3)
    assert list(found.curve()) == [1, 2] and found.status() == "unsupported"


def test_a_contrast_shares_its_range_so_equal_curves_have_no_gap():
    curve, short = -np.sin(K / 1.2), np.ones((20, 30, 7), int)
    short[..., 4:] = 0
    long_arm, short_arm = planted(curve, 0), planted(curve, 0, counts=short)
    apart = [wells([arm]).replicates(0, "u_star")[0, 0] for arm in (long_arm, short_arm)]
    assert abs(apart[0] - apart[1]) > 0.05
    assert wells([long_arm], [short_arm]).contrast("u_star")[0].value == pytest.approx(0, abs=1e-9)


def test_a_cell_that_a_draw_empties_gets_no_weight():
    counts = np.ones((20, 30, 7), int)
    counts[1:, 20:, 0] = 0  # at long distances one document has all the pairs of displacement 0
    found = wells([planted(0.05 * (K - 3) ** 2 - 0.4, 0, counts=counts)], rules=WellRules(1, 1, 5))
    assert found.replicates(0, "u_star") == pytest.approx(-0.4)


def test_an_unsteady_vertex_gets_no_interval():
    found = wells([planted(0.02 * (K - 4) ** 2 - 0.6, noise=0.15)])
    assert found.status() == "ok" and found.draws_without_well() > 0.05
    assert math.isnan(found.location().low) and 1 <= found.location().value <= 5


def test_the_default_range_follows_the_top_frequency():
    assert [default_range(top) for top in (0.5, 1, 2)] == [10, 5, 3]


def test_the_shortfall_names_the_limit_and_matches_the_textbook_sample_size():
    by_documents = shortfall(
        Estimate(n_documents=50, n_units=50, n_seeds=3, document_variance=1 / 50, seed_variance=0), 0.2
    )
    assert (by_documents.limited_by, by_documents.more_seeds) == ("documents", 0)
    assert 50 + by_documents.more_documents == pytest.approx(199, abs=3)  # a t test at d = 0.2 and 80% power
    by_seeds = shortfall(Estimate(n_documents=50, n_units=50, n_seeds=3, document_variance=0, seed_variance=1), 0.5)
    assert (by_seeds.limited_by, by_seeds.more_documents, 3 + by_seeds.more_seeds) == ("seeds", 0, 34)


def test_the_spread_between_corpora_and_its_ratio():
    rng, sample = np.random.default_rng(0), SAMPLING.resample(np.ones(20, bool))

    def depths(*means):
        return [
            sample.weights @ rng.normal(m, 0.02, (20, 3)) / sample.weights.sum(axis=1, keepdims=True) for m in means
        ]

    wide, narrow, flat = depths(-0.7, -0.5, -0.3), depths(-0.2, -0.3, -0.25), depths(-0.2, -0.2, -0.2)
    spread, ratio = value_range([sample] * 3, wide), range_ratio([sample] * 3, wide, narrow)
    assert 0.37 < spread.low < 0.4 < spread.high < 0.43 and 3 < ratio.low < 4 < ratio.high < 5
    assert range_ratio([sample] * 3, wide, flat).high == math.inf


def test_the_half_lag_and_the_median():
    curve = 1 - np.arange(16) / 5
    assert corpora.half_lag(np.array([[np.ones(16), curve + 0.2, np.full(16, 0.2)]])) == pytest.approx(3.5)
    assert np.isnan(corpora.half_lag(np.array([[np.ones(16), np.ones(16), np.zeros(16)]])))
    assert corpora.histogram_median(np.bincount([1, 2, 7, 9, 30])[None].astype(float)) == 7
    assert corpora.lag_sums(np.array([[1, 0.6, 0], [0.6, 1, 0.3], [0, 0.3, 1]]))[:, :2] == pytest.approx(
        np.array([[2, 1], [0.9, 0], [0.6, 0.3]])
    )


def test_a_small_calibration(monkeypatch):
    """With 60 replicates a coverage of 0.95 has a deviation of 0.03. The benchmark runs 1,000."""
    monkeypatch.setattr(calibration, "_POOL", 200)
    monkeypatch.setattr(calibration, "SEED_DEVIATIONS", (0.0, 0.10))  # the two extremes
    mean = calibration.summarise([calibration.replicate(number, 60, draws=100) for number in range(60)])
    for deviation in calibration.SEED_DEVIATIONS:
        assert all(mean[f"{name} covered {deviation}"] >= 0.83 for name in ("U*", "gap", *calibration.WITHIN))
    assert abs(mean["U* error 0.0"]) < 0.006 and mean["flat ok"] <= 0.07 and mean["bootstrap covered"] <= 0.72
