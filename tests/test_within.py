"""The within-query curve, against planted attention and against a plain least-squares fit."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import hrope
from data_modules.heldout import held_out_documents
from helpers import analyze, values
from hrope.analyses.well.fits import within_products
from hrope.runs.identity import describe as describe_run
from hrope.runs.run import Run
from hrope.stats.intervals import Sampling
from hrope.stats.well import find_dip
from hrope.stats.within import Products, WithinCurves


def least_squares(windows):
    """The coefficients of the 13 indicators, with a column for every query and every distance of every window."""
    residuals = []
    for a, labels in windows:
        i, j = np.tril_indices(len(labels), -1)
        k = labels[i] - labels[j]
        variables = np.c_[np.eye(14)[np.where((k < 0) | (k > 12), 13, k)][:, 1:], a[i, j]]
        effects = np.c_[np.eye(len(labels))[i], np.eye(len(labels))[i - j]]
        residuals.append(variables - effects @ np.linalg.lstsq(effects, variables, rcond=1e-9)[0])
    stacked = np.vstack(residuals)
    return np.linalg.lstsq(stacked[:, :-1], stacked[:, -1], rcond=1e-9)[0]


def curves_of(windows, min_documents=1):
    sums = [[kept[0] for kept in within_products(torch.from_numpy(a), [labels])] for a, labels in windows]
    products = Products(*(np.concatenate(part) for part in zip(*sums, strict=True)))
    return WithinCurves([[[products]]], min_documents, Sampling(np.arange(len(windows)), draws=0))


def test_any_labels_and_lengths_give_the_least_squares_fit():
    rng = np.random.default_rng(0)
    steps = [rng.choice([0, 0, 0, 1, 1, 2, -1], length) for length in (2, 3, 40, 57, 64)]
    windows = [(rng.normal(size=(len(step), len(step))), np.cumsum(step)) for step in steps]
    found = [replicates[0, 0] for replicates in curves_of(windows).curve_replicates().values()]
    assert found == pytest.approx(least_squares(windows)[:12], abs=1e-9)


def test_a_displacement_is_shown_only_if_enough_documents_decide_it():
    a = np.random.default_rng(0).normal(size=(40, 40))
    windows = [(a, np.repeat(np.arange(len(sizes)), sizes)) for sizes in ([9, 20, 11], [25, 5, 10], [9, 3, 8, 20])]
    assert list(curves_of(windows, 2).curve_replicates()) == [1, 2] and np.isnan(curves_of(windows, 2).depth().value)
    assert not curves_of([(a, np.arange(40))] * 3).curve_replicates()  # here the displacement is the distance


@pytest.mark.parametrize("first_token", ["keep", "drop"])
def test_real_attention_gives_the_least_squares_fit_by_either_labels(sharp, first_token):
    folder = sharp("model=random_axial", "model.context=64")
    run, skip = hrope.load_run(folder), int(first_token == "drop")
    documents = held_out_documents(run.corpus, "test", run.context, 5, 8)
    windows = [
        (run.attention(w.tokens, w.coords).double().mean(dim=(0, 1)).log().numpy()[skip:, skip:], w)
        for document in documents
        for w in run.windows_of(document.load(), document.name)
    ]
    table = analyze(folder, "well", max_documents=8, max_windows=5, min_documents=2, first_token=first_token)
    for ending, coords in (("within", "coords"), ("true", "true_coords")):
        expected = least_squares([(a, getattr(w, coords)[skip:, 0].numpy()) for a, w in windows])
        found = values(table, f"u_{ending}")
        assert len(found) >= 2 and found == pytest.approx(expected[: len(found)], abs=1e-5)


def plant(monkeypatch, logits):
    """Replace the model by the softmax of known logits(query, key, displacement)."""

    def log_attention_by_layer(self, tokens, coords, first_query=0, prefix=None):
        i, labels = torch.arange(tokens.shape[-1])[:, None].double(), coords[0, :, 0]
        scores = logits(i, i.T, labels[:, None] - labels) + 0 * (i + i.T)
        yield scores.masked_fill(i < i.T, -torch.inf).log_softmax(dim=-1).float()[None, None]

    monkeypatch.setattr(Run, "log_attention_by_layer", log_attention_by_layer)


@pytest.fixture
def measure(sharp):
    def well(*overrides, **settings):
        folder = sharp(*overrides)
        return analyze(folder, "well", max_documents=24, max_windows=2, min_documents=3, **settings)

    return well


def note(table, quantity):
    return table[table["quantity"] == quantity]["note"].item()


def test_a_step_comes_through_the_softmax_as_a_step_that_levels_off(measure, monkeypatch):
    plant(monkeypatch, lambda i, j, k: -(k > 0).double() - (i - j).abs().log1p())
    table = measure("model.context=1024")
    assert values(table, "u_within") == pytest.approx([-1] * 12, abs=1e-6)
    assert values(table, "depth_within") == values(table, "depth_true") == pytest.approx([-1], abs=1e-6)
    assert np.ptp(values(table, "u")) > 0.1


@pytest.mark.parametrize(
    "logits",
    [
        lambda i, j, k: ((i - j) / 9).sin() - 2 * (i - j).abs().log1p(),
        lambda i, j, k: (i == j) * 4 * (i / 7).sin(),  # what a query keeps for itself, all its keys lack
        lambda i, j, k: (j == 0) * 6.0,
    ],
    ids=["distance", "query", "sink"],
)
def test_attention_that_ignores_paragraphs_gives_zero(measure, monkeypatch, logits):
    plant(monkeypatch, logits)
    found = values(measure(), "u_within")
    assert len(found) >= 3 and np.abs(found).max() < 1e-6


def test_a_well_beyond_the_fit_range_is_called_so(measure, monkeypatch):
    plant(monkeypatch, lambda i, j, k: -(k.clamp(max=12) * torch.pi / 12).sin())
    table = measure("model.context=1024", min_pairs=1, fit_range=3, estimator="linear")
    assert "beyond the fit range" in note(table, "u_star") and "not shown to come back" not in note(table, "u_star")


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([-0.2, -0.3, -0.35, -0.2, -0.1], (3, True)),
        ([-0.1, -0.17, -0.18, -0.17, -0.17], (3, False)),
        ([-0.1, -0.2, -0.3, -0.4, -0.5, -0.6, -0.3], (6, True)),
        ([0.0, 0.1, 0.0], None),
    ],
)
def test_the_shape_of_a_curve(curve, expected):
    sample, rng = Sampling(np.arange(40), draws=0).resample(np.ones(40, bool)), np.random.default_rng(0)
    shares = sample.weights / sample.weights.sum(axis=1, keepdims=True)
    replicates = {k: shares @ rng.normal(value, 0.02, (40, 3)) for k, value in enumerate(curve, start=1)}
    assert find_dip(replicates, sample, near=5) == expected


def test_the_gaps_split_the_depth_into_the_texts_part_and_the_coordinates(sharp):
    folders = [sharp(f"model={model}") for model in ("hierarchical", "random_axial")]
    table = analyze(folders, "well", max_documents=24, max_windows=2, min_documents=3)
    (real, random), (same, text) = values(table, "depth_within"), values(table, "depth_true")
    assert real == same and random != text and "control" not in note(table, "gap_within")
    assert values(table, "gap_within") + values(table, "gap_true") == pytest.approx([real - random, real - text])


def test_a_gap_that_is_not_significant_says_what_would_detect_one(sharp):
    folders = [sharp(f"model={model}", f"seed={seed}") for model in ("hierarchical", "random_axial") for seed in (0, 1)]
    table = analyze(folders, "well", min_documents=3, resolve=0.001)
    gaps = table[table["quantity"].isin(["gap_within", "gap_true"]) & (table["ci_low"] * table["ci_high"] < 0)]
    expected = {name.replace("gap", f"more_{what}") for name in gaps["quantity"] for what in ("documents", "seeds")}
    advice = table[table["quantity"].str.fullmatch("more_.*_(within|true)")]
    assert expected and set(advice["quantity"]) == expected and set(advice["x"]) == {0.001}
    assert gaps["note"].str.contains("detect a gap of 0.001").all()


@pytest.mark.parametrize("rule", ["real", "reading_order"])
def test_under_nested_indexing_every_gap_says_what_the_control_sees_and_lacks(trained, rule):
    nested = ["model.indexing=nested", *[f"model.axes.token.rule={rule}"] * (rule != "real")]
    table = analyze([trained(f"model={m}", *nested) for m in ("hierarchical", "random_axial")], ["well", "loss"])
    for quantity in ("gap_within", "gap_true", "gap_u_min", "loss_gap"):
        assert "sees where true paragraphs begin" in note(table, quantity)
        assert ("no long-range position signal" in note(table, quantity)) == (rule == "real")


def test_only_the_gaps_by_true_labels_apply_to_a_graft(trained, monkeypatch):
    def describe(manifest):
        return replace(own := describe_run(manifest), settings=own.settings | {"model.graft.name": "base"})

    monkeypatch.setattr("hrope.runs.run.describe", describe)
    runs = [trained(f"model={model}") for model in ("hierarchical", "random_axial")]
    gaps = analyze(runs, ["well", "shuffle"], min_documents=2, permutations=1).query("control != ''")
    withheld = gaps[gaps["status"] == "not_applicable"]
    assert {"gap_within", "gap", "gap_u_min", "depth_within_change_gap"} <= set(withheld["quantity"])
    assert withheld["value"].isna().all() and np.isfinite(values(gaps, "gap_true")).all()


def test_both_curves_share_one_pass_and_stored_cells_are_kept(sharp, monkeypatch):
    folder, passes, whole = sharp(), [], Run.log_attention_by_layer
    monkeypatch.setattr(Run, "log_attention_by_layer", lambda *arguments: passes.append(1) or whole(*arguments))
    first = analyze(folder, ["well", "shuffle"], permutations=2)
    assert len(passes) == 8 * 3
    for file in folder.glob("measurements/*Products*/*"):
        file.unlink()
    stored = {file: file.stat().st_mtime_ns for file in folder.glob("measurements/*/*")}
    assert analyze(folder, ["well", "shuffle"], permutations=2).equals(first) and len(stored) == 3
    assert all(file.stat().st_mtime_ns == time for file, time in stored.items())
