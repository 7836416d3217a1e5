"""Each head's depth, in the `heads` analysis and in the explorer's grid, against planted attention."""

import numpy as np
import pytest
import torch

import hrope
from helpers import FEW, analyze, values
from hrope.explorer.views import Explorer, ForwardPass, Query
from hrope.runs.run import Run

CURVE = torch.tensor([0, -0.6, -1.2, -0.6, -0.3])  # by displacement; the last value holds from there on


def plant_heads(monkeypatch):
    """Give a model of two layers and two heads known attention. Only layer 1, head 0 depends on paragraphs."""
    whole = Run.log_attention_by_layer

    def log_attention_by_layer(self, tokens, coords, first_query=0, prefix=None):
        i, labels = torch.arange(tokens.shape[-1])[:, None], coords[0, :, 0]
        uniform, decay = 0.0 * (i + i.T), -2 * (i - i.T).abs().log1p() + ((i - i.T) / 9).sin()
        by_query, sink = (i == i.T) * 4 * (i / 7).sin(), (i.T == 0) * (6 + (i / 5).cos())
        well = CURVE[(labels[:, None] - labels).clamp(0, len(CURVE) - 1)]
        layers = (uniform, decay + by_query), (well + decay + sink, uniform + sink)
        for heads, _ in zip(layers, whole(self, tokens, coords, first_query, prefix), strict=True):
            yield torch.stack(heads).masked_fill(i < i.T, -torch.inf).log_softmax(dim=-1)[None, :, first_query:]

    monkeypatch.setattr(Run, "log_attention_by_layer", log_attention_by_layer)


def heads(folder, **settings):
    return hrope.analyze(folder, "heads", **FEW | {"min_documents": 3} | settings)


@pytest.mark.parametrize("model", ["hierarchical", "random_axial"])
def test_a_planted_head_has_its_depth_and_distance_queries_and_sinks_give_zero(sharp, monkeypatch, model):
    folder = sharp(f"model={model}")
    plant_heads(monkeypatch)
    table = heads(folder)
    assert values(table, "depth_within") == pytest.approx([0, 0, -0.8, 0], abs=1e-5)
    assert values(table, "u_min") == pytest.approx([0, 0, -1.2, 0], abs=1e-5)


def test_an_untrained_model_has_no_well_and_too_few_documents_give_no_number(trained):
    table = heads(trained(), checkpoint=0)
    assert 0 < np.abs(values(table, "depth_within") + values(table, "u_min")).max() < 0.01
    few = heads(trained(), checkpoint=0, min_documents=FEW["max_documents"] + 1).query("quantity != 'merge'")
    assert few["value"].isna().all() and set(few["status"]) == {"unsupported"}
    assert few["note"].str.contains("9 documents").all()


@pytest.mark.parametrize("first_token", ["drop", "keep"])
def test_each_heads_numbers_equal_those_from_its_own_attention(sharp, monkeypatch, first_token):
    folder = sharp()
    table, whole = heads(folder, first_token=first_token, fit_range=3), Run.log_attention_by_layer
    monkeypatch.setattr(
        Run, "log_attention_by_layer", lambda *a: iter([[layer[:, :1].clone() for layer in whole(*a)][1]])
    )
    alone = analyze(folder, ["well", "interventions"], min_documents=3, boundaries=1, first_token=first_token)
    expected = [*values(alone, "depth_within"), min(values(alone, "u_within")[:3]), *values(alone, "merge")]
    assert table.query("layer == 1 and x == 0")["value"].tolist() == pytest.approx(expected, abs=1e-5)
    assert np.abs(expected).min() > 1e-3 and set(table["note"]) == {"exploratory"}


def paragraphs(*sentences):
    return "\n\n".join(" ".join(["Bane tiso nene baba ra."] * count) for count in sentences)


@pytest.mark.parametrize(
    ("sentences", "reach", "depth"), [((3, 1, 4, 2, 2), 3, -0.8), ((2, 5, 1), 2, -0.9), ((1, 6), 1, -0.6)]
)
def test_the_grid_finds_a_planted_head_and_gives_zero_for_the_others(trained, monkeypatch, sentences, reach, depth):
    explorer = Explorer([hrope.load_run(trained())], {})
    plant_heads(monkeypatch)
    (shown,) = explorer.view(Query(source={"run": 0, "text": paragraphs(*sentences)}))["models"]
    assert shown["gridReach"] == reach
    assert np.ravel(shown["grid"]) == pytest.approx([0, 0, depth, 0], abs=1e-5)


def test_the_grid_of_an_untrained_model_is_near_zero_on_every_document(trained):
    explorer = Explorer([hrope.load_run(trained(), checkpoint=0)], {})
    grids = [explorer.view(Query(source={"run": 0, "document": n}))["models"][0]["grid"] for n in range(6)]
    assert 0 < np.abs(grids).max() < 0.02


@pytest.mark.parametrize("text", ["a a", paragraphs(5), "Ba ne.\n\nTi.\n\nSo.\n\nRa."])
def test_the_grid_has_no_number_for_a_text_that_is_too_short(trained, text):
    (shown,) = Explorer([hrope.load_run(trained())], {}).view(Query(source={"run": 0, "text": text}))["models"]
    assert shown["grid"] is None and shown["losses"]


def test_the_grid_has_no_number_where_the_displacement_is_the_distance(trained):
    run = hrope.load_run(trained())
    window = next(run.windows())
    assert ForwardPass(run, window.tokens, window.coords, torch.arange(len(window.tokens)), True).curves is None
