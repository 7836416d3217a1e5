"""`trend=`, the ranking of encodings, and the worth of the far context."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import hrope
from data_modules.heldout import held_out_documents
from helpers import FEW, analyze, manifest, values
from hrope.analyses import choose_analyses
from hrope.config import EvaluateSettings
from hrope.evaluation.engine import evaluate
from hrope.evaluation.groups import form_groups
from hrope.evaluation.measurement import Request
from hrope.report.outputs import print_report
from hrope.report.sections import sections
from hrope.stats.intervals import Sampling, Term, estimate_terms, slope


def run_of(trained, model, seed, steps=4):
    overrides = {f"model={model}": model != "hierarchical", f"seed={seed}": seed, f"steps={steps}": steps != 4}
    return trained(*filter(overrides.get, overrides))


@pytest.fixture(scope="module")
def lengths(trained):
    return [
        run_of(trained, model, seed, steps)
        for model in ("hierarchical", "random_axial")
        for seed in (0, 1)
        for steps in (1, 2, 4)
    ]


@pytest.fixture
def plant(monkeypatch):
    """Give each run the loss that a function of its model and its steps returns, with a little noise."""

    def with_loss(loss):
        def result(request):
            run = request.subject
            noise = np.random.default_rng(int(run.manifest.identity, 16)).normal(0, 0.001, 8)
            return {"nats": loss(run.description.model, run.step) + noise, "tokens": np.ones(8), "bytes": np.ones(8)}

        monkeypatch.setattr(Request, "result", result)
        monkeypatch.setattr("hrope.evaluation.engine.measure_all", lambda *_: None)

    return with_loss


@pytest.mark.parametrize(
    ("start", "planted", "verdict", "word"),
    [
        (-0.1, -0.05, "yes", "grows"),
        (-0.3, 0.05, "no", "shrinks"),
        (0.1, 0.05, "yes", "grows"),
        (-0.1, 0, "not significant", "not significant"),
    ],
)
def test_a_planted_trend_comes_back_with_its_slope(lengths, plant, capsys, start, planted, verdict, word):
    plant(lambda model, steps: 5 - steps / 10 + (start + planted * math.log2(steps)) * (model == "hierarchical"))
    settings = EvaluateSettings(runs=tuple(map(str, lengths)), trend="steps", **FEW)
    results = evaluate(settings, choose_analyses({"loss": {}}))
    (row,) = results.table.query("quantity == 'loss_gap_slope'").itertuples()
    assert row.ci_low < planted < row.ci_high and row.value == pytest.approx(planted, abs=0.001)
    assert row.unit == "nats a token, per doubling of steps"
    assert (row.model, row.control, row.verdict) == ("hierarchical", "random_axial", verdict)
    print_report(results)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "slope of the gap in loss" in line)
    assert line.endswith(word)


def test_the_sizes_are_listed_from_the_smallest_up(trained):
    runs = [hrope.load_run(run_of(trained, "hierarchical", 0, steps)) for steps in (10, 2, 4)]
    assert [group.label for group in form_groups(runs)] == [f"hierarchical [steps={steps}]" for steps in (2, 4, 10)]


def test_the_trends_figure_has_the_gap_and_each_arms_loss_against_its_flops(lengths, plant):
    plant(lambda model, steps: 5 - steps / 10 * (1 + (model == "hierarchical")))
    figure = hrope.figures(lengths, "loss", trend="steps", **FEW)["trend"]
    curves = {ax.get_xlabel(): [line.get_xydata() for line in ax.lines] for ax in figure.axes}
    assert curves["steps"][0] == pytest.approx(np.array([[1, -0.1], [2, -0.2], [4, -0.4]]), abs=0.002)
    # Six FLOPs for each weight of a matrix and each token, and for each channel of half a window of attention.
    per_step = 4 * 256 * 6 * (manifest(lengths[0])["parameters"] + 2 * 256 * 32)
    ours, theirs = curves["FLOPs of training"]
    assert ours[:, 0] == pytest.approx(per_step * np.array([1, 2, 4]), rel=0.01)
    assert theirs[:, 1] == pytest.approx([4.9, 4.8, 4.6], abs=0.002)


def test_a_gap_that_no_size_has_gets_no_panel_and_the_figure_can_be_drawn(lengths):
    figure = hrope.figures(lengths, ["loss", "well"], trend="steps", **FEW)["trend"]
    figure.draw_without_rendering()
    slopes = analyze(lengths, "well", trend="steps").query("quantity.str.endswith('_slope') and verdict != ''")
    assert slopes["value"].isna().any() and slopes["n_seeds"].nunique() == 1
    assert all(np.isfinite(ax.lines[0].get_ydata()).any() for ax in figure.axes)


def test_a_trend_takes_any_baseline_and_refuses_what_is_no_trend(lengths, trained, plant):
    plant(lambda model, steps: 5 + 0.1 * math.log2(steps) * (model == "random_axial"))
    table = analyze(lengths, "loss", trend="steps", baseline="hierarchical")
    assert values(table, "loss_gap_slope") == pytest.approx([0.1], abs=0.001)
    slower = [trained("optim.lr=0.001", f"model={model}") for model in ("hierarchical", "random_axial")]
    row = analyze(lengths[::3] + slower, "loss", trend="steps").set_index("quantity").loc["loss_gap_slope"]
    assert row["verdict"] == "not comparable" and "optim.lr" in row["note"]
    for runs, settings, message in (
        (lengths[:3], {"trend": "steps"}, "needs a model and its control"),
        (lengths, {"trend": "model.width"}, "trend=model.width: the runs do not differ"),
        (lengths, {"trend": "steps", "baseline": "hierarchicl"}, "Did you mean 'hierarchical'"),
    ):
        with pytest.raises(hrope.HropeError, match=message):
            analyze(runs, "loss", **settings)


def test_a_slope_is_each_seeds_least_squares_line_and_seldom_finds_a_flat_trend():
    rng, sampling, x = np.random.default_rng(0), Sampling(np.arange(12), draws=0), np.log2([1, 3, 8])
    found = []
    for _ in range(200):
        # [size, seed, document]: the documents' own effects are the same at every size.
        data = rng.normal(size=(3, 4, 1)) + rng.normal(size=(3, 4, 12)) + 5 * rng.normal(size=12)
        points = [estimate_terms([[Term(sums, np.ones(12))] for sums in seeds], sampling) for seeds in data]
        found.append(slope(x, points, [[True] * 4] * 3))
    per_seed = [stats.linregress(x, means).slope for means in data.mean(axis=2).T]
    assert (found[-1].value, found[-1].seed_variance) == pytest.approx((np.mean(per_seed), np.var(per_seed, ddof=1)))
    assert np.mean([estimate.significant for estimate in found]) <= 0.05


@pytest.mark.parametrize("settings", [{"compare": "model"}, {}])
def test_encodings_are_ranked_against_rope_in_plain_words(trained, plant, settings):
    losses = {"alibi": 5.2, "hierarchical": 4.8, "rope": 5.0}
    plant(lambda model, steps: losses[model])
    runs = tuple(str(run_of(trained, model, seed)) for model in losses for seed in (0, 1))
    first = sections(evaluate(EvaluateSettings(runs=runs, **FEW | settings), choose_analyses({"loss": {}})))[0]
    ((table,), (figure,)) = first.tables, first.figures
    assert "lower is better" in table.rows[0] and "less rope" in table.header and figure.name == "ranking"
    assert [(row[0], row[-1]) for row in table.rows[1:]] == [
        ("1. hierarchical", "better"),
        ("2. rope", ""),
        ("3. alibi", "worse"),
    ]


def test_encodings_go_by_their_names_and_those_of_other_shapes_are_not_comparable(trained):
    table = analyze(
        [trained("model=rope"), trained("model=cope"), trained("model.context=64")], "loss", compare="model"
    )
    rows = table.query("quantity == 'loss_contrast'").set_index("model")
    assert rows.loc["cope", ["variant", "baseline", "status"]].tolist() == ["cope", "rope", "ok"]
    assert (
        rows.loc["hierarchical", "verdict"] == "not comparable" and "model.context" in rows.loc["hierarchical", "note"]
    )


class Sliding(hrope.encodings.Rope):
    """Each token sees the last 24, so two layers reach 46 tokens back."""

    def mask(self, coords):
        return coords["token"][:, :, None] - coords["token"][:, None] < 24


def test_the_far_context_is_worth_what_dropping_it_costs_and_nothing_under_a_sliding_window(sharp, trained):
    folder = sharp("model=partial_rope", "model.context=64")
    run = hrope.load_run(folder)
    costs = []
    for document in held_out_documents(run.corpus, "test", 64, 1, 8):
        tokens = torch.tensor(document.load_whole().tokens[:128]).long()
        coords = torch.arange(128)[:, None].expand(-1, 3)
        for stop in (96, 128):
            whole, near = (run.token_losses(tokens[start:stop], coords[start:stop]) for start in (0, stop - 64))
            costs.append((near[-4:] - whole[-4:]).mean().item())
    assert values(analyze(folder, "length", factor=2), "far_context") == pytest.approx([np.mean(costs)], abs=5e-5)
    assert abs(np.mean(costs)) > 0.002

    sliding = hrope.load_run(trained("encoding=test_trends.Sliding", "model.context=64"), allow_code=True)
    assert values(analyze(sliding, "length", factor=2), "far_context") == [0]
