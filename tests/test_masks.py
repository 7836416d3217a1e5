"""Masked pairs are no data, attention that underflows is exact, and each layer speaks for itself."""

import math

import numpy as np
import pytest
import torch

import hrope
from helpers import FEW, analyze, values
from hrope.analyses.well.fits import within_products
from hrope.explorer.views import Explorer, Query, Source
from hrope.stats.within import Products

STEP = -0.7


class Planted(hrope.Encoding):
    """A step across paragraphs and no content, under a sliding window or a steep fall with distance."""

    axes = ("paragraph", "token")

    def __init__(self, shape, window=1000, fill="-inf", slope=0.0):
        super().__init__(shape)
        self.window, self.fill, self.slope = window, float(fill), slope

    def rotate(self, q, k, x, coords):
        return 0 * q, k

    def bias(self, coords):
        back, distance = (coords[axis][:, None, :, None] - coords[axis][:, None, None, :] for axis in self.axes)
        return (STEP * (back != 0) - self.slope * distance).masked_fill(distance >= self.window, self.fill)


class Masked(Planted):
    """The same step, with the window as a mask."""

    def __init__(self, shape):
        super().__init__(shape)

    def mask(self, coords):
        return coords["token"][:, :, None] - coords["token"][:, None, :] < 90


def run_of(trained, *settings):
    return trained("encoding=test_masks.Planted", *(f"+model.encoding.{setting}" for setting in settings))


@pytest.mark.parametrize("settings", [("window=90",), ("window=90", "fill=-1e9"), ("slope=2",)])
def test_a_planted_step_comes_back_in_every_fit(trained, settings):
    analyses = {"well": {"min_pairs": 5, "min_documents": 2}, "heads": {}}
    table = hrope.analyze(run_of(trained, *settings), analyses, allow_code=True, **FEW | {"bootstrap_draws": 0})
    depths = table.query("quantity == 'depth_within'")["value"].tolist()
    assert depths == pytest.approx([STEP] * 6, abs=1e-3)  # pooled, the run's own, and four heads


def test_a_planted_step_comes_back_under_a_window_and_masked_documents(trained):
    folder = trained("encoding=test_masks.Masked", "model.mask_documents=true")
    table = analyze(folder, {"well": {"min_pairs": 5, "min_documents": 2}}, allow_code=True, bootstrap_draws=0)
    assert values(table, "depth_within") == pytest.approx([STEP], abs=1e-3)

    # A held-out window lies in one document, so the mask of documents acts only on a packed one.
    run = hrope.load_run(folder, allow_code=True)
    window = next(run.windows())
    window.coords[100:, run.axes.index("document")] = 1
    log_attention = run.attention(window.tokens, window.coords)[0, 0].log()
    assert log_attention[120].isfinite().sum() == 21 and log_attention[-1].isfinite().sum() == 90
    products, pairs = within_products(log_attention, [window.coords[:, 0].numpy()])
    assert Products(products[1], pairs[1]).curves(np.ones((1, 1)))[0, 0] == pytest.approx(STEP, abs=1e-3)


def test_the_edits_count_only_visible_pairs(trained):
    folder = run_of(trained, "window=40")
    table = analyze(folder, ["interventions", "dose"], allow_code=True)
    # Anchoring takes out most of what the softmax adds. Hidden pairs as data would leave a fifth of the step.
    assert values(table, "merge_anchored") == pytest.approx([-STEP], abs=0.2)
    assert values(table, "split_anchored") == pytest.approx([STEP], abs=0.2)
    assert values(table, "dose_depth") == pytest.approx([-values(table, "merge")[0]], abs=1e-3)


def test_heads_with_different_masks_each_get_the_least_squares_fit():
    rng, length = np.random.default_rng(3), 40
    labels, a = np.cumsum(rng.random(length) < 0.4), rng.normal(size=(2, length, length))
    a[0][rng.random((length, length)) < 0.3] = -np.inf
    a[1, 20:, :17] = -np.inf
    products, pairs = within_products(torch.from_numpy(a), [labels])
    for skip, head in np.ndindex(2, 2):
        i, j = np.nonzero(np.tril(np.isfinite(a[head]), -1) & (np.arange(length) >= skip))
        design = np.c_[
            np.eye(14)[np.minimum(labels[i] - labels[j], 13)][:, 1:], np.eye(length)[i], np.eye(length)[i - j]
        ]
        found = Products(products[skip, :, head], pairs[skip]).curves(np.ones((1, 1)))[0, :3]
        assert found == pytest.approx(np.linalg.lstsq(design, a[head, i, j], rcond=1e-9)[0][:3], abs=1e-7)


def test_the_explorer_shows_the_step_and_no_logit_for_a_masked_key(trained):
    explorer = Explorer([hrope.load_run(run_of(trained, "window=90"), allow_code=True)], {})
    query = Query(source=Source(run=0), token=200, head=(1, 0))
    assert np.array(explorer.view(query)["models"][0]["grid"]) == pytest.approx(STEP, abs=1e-3)
    (row,) = explorer.point(query)["models"]
    assert [value is None for value in row["parts"]["position"]] == [True] * 111 + [False] * 90
    assert math.fsum(row["attention"]) == pytest.approx(1, abs=1e-5)


class Uneven(hrope.encodings.Rope):
    """The first layer has no position. The second rotates, at its own base, and has a bias."""

    def __init__(self, shape):
        super().__init__(shape, base=(10_000, 50)[shape.layer])

    def rotation(self, coords):
        return super().rotation(coords) if self.shape.layer else None

    def bias(self, coords):
        return (
            (coords["token"][:, None, :, None] - coords["token"][:, None, None, :]).cos() if self.shape.layer else None
        )


def test_each_layer_has_its_own_parts_and_frequencies(trained):
    run = hrope.load_run(trained("encoding=test_masks.Uneven"), allow_code=True)
    tokens, coords = run.encode("Bane tiso kura. Melba neti!\n\nSoku rane.")
    parts = run.scores(tokens, coords)
    logits = sum(parts.values()) + torch.full((len(tokens),) * 2, -torch.inf).triu(1)
    torch.testing.assert_close(logits.softmax(-1), run.attention(tokens, coords))
    assert {name: part.flatten(1).any(dim=1).tolist() for name, part in parts.items()} == {
        "unrotated": [True, False],
        "token": [False, True],
    }
    assert run.frequencies()["token"][[7, 15]].tolist() == pytest.approx([10_000 ** (-7 / 8), 50 ** (-7 / 8)])
