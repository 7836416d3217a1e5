import numpy as np
import pytest
import torch
from torch.nn import functional

import hrope
from helpers import build
from hrope.analyses.embeddings import describe_table
from hrope.analyses.geometry import Displacements, Geometry, fit_layers, transport_layers
from hrope.evaluation.measurement import Sample
from hrope.evaluation.rows import Key
from hrope.model.pretrained import Pretrained
from hrope.runs.run import Run
from hrope.stats import subspace
from tiny_models import ROPE, save_model

GRID = np.arange(100, 601, 2)
DESIGN = subspace.design_matrix(GRID, 1e6 ** (-np.arange(64) / 64))
MASKS = subspace.held_out_masks(len(GRID), np.random.default_rng(0))
FEW = {"max_documents": 6, "max_windows": 1, "bootstrap_draws": 0, "workers": 1}


def test_the_published_ladder_has_rank_42():
    assert DESIGN.shape == (251, 128) and subspace.rank(DESIGN) == 42


def test_a_planted_linear_image_is_recovered_and_noise_is_not():
    rng, held_out = np.random.default_rng(0), MASKS["random"]
    predictor = subspace.predictor(DESIGN, held_out)
    planted, noise = (
        subspace.score(predictor @ p[~held_out], p[held_out])
        for p in (DESIGN @ rng.normal(size=(128, 80)), rng.normal(size=(251, 80)))
    )
    assert planted["vector_error"] < 1e-4 and planted["gram_cosine"] > 0.9999
    assert abs(noise["vector_cosine"]) < 0.1 and noise["vector_error"] > 1
    assert held_out.sum() == 50 and np.ptp(np.flatnonzero(MASKS["block"])) == 49


def test_a_planted_anisotropic_transport_is_recovered_and_noise_is_not():
    rng = np.random.default_rng(0)
    basis, turn = np.linalg.qr(rng.normal(size=(60, 6)))[0], np.linalg.qr(rng.normal(size=(6, 6)))[0]
    reduced, stretches = rng.normal(size=(251, 6)), np.array([3, 2, 1.5, 1, 0.5, 0.25])

    def transport(target):
        return subspace.transport(reduced @ basis.T, target, np.arange(251) >= 200, 6)

    errors, fitted_stretches = transport(reduced * stretches @ turn @ basis.T)
    assert fitted_stretches == pytest.approx(stretches)
    assert errors["full_error"] < 1e-9 < 0.3 < errors["full_error_orthogonal"]
    assert transport(2 * reduced @ turn @ basis.T)[0]["full_error_orthogonal"] < 1e-9
    assert transport(rng.normal(size=(251, 60)))[0]["full_error"] > 0.95


def test_held_out_displacements_never_reach_a_basis_or_a_fit():
    """The held-out rows point where no training row does. Any leak would explain some of them."""
    rng, held_out = np.random.default_rng(0), MASKS["random"]
    p = np.where(held_out[:, None] == (np.arange(40) < 20), rng.normal(size=(251, 40)), 0)
    ((_, fit),) = fit_layers({1: p}, [DESIGN, DESIGN], {"random": held_out})
    transport = next(transport_layers({1: p, 2: 2 * p}, 20, held_out))[1]
    assert fit["vector_cosine"] == fit["perturbed_best"] == 0
    assert transport["transport_projection_error"] == pytest.approx(1) == transport["transport_full_error"]


def test_principal_angles_of_planted_subspaces():
    rng = np.random.default_rng(0)
    token = rng.normal(size=(100, 2)) @ np.eye(30)[:2]
    own = rng.normal(size=(100, 1)) * (np.cos(0.5) * np.eye(30)[0] + np.sin(0.5) * np.eye(30)[5])
    found = subspace.compare_subspaces(own, token, rng)
    assert (found["angle_min"], found["share_outside_token"]) == pytest.approx((np.degrees(0.5), np.sin(0.5) ** 2))


def jump_states(subject, displacement, prefix_tokens=10):
    prefix, phrases = Geometry(prefix_tokens=prefix_tokens).texts(subject)
    measurement = Displacements(axis="token", prefix=prefix, phrases=phrases[:2], pooling="last", grid=())
    states = measurement.states(subject)(torch.tensor([0.0, displacement]))
    tokens = torch.tensor([(*prefix, *[5] * displacement, *phrase) for phrase in phrases[:2]])
    mask = torch.ones_like(tokens)
    mask[:, len(prefix) : len(prefix) + displacement] = 0
    return states, tokens, mask


def assert_jump_equals_filler(subject):
    (unmoved, moved), tokens, mask = jump_states(subject, 37)
    with torch.no_grad():
        literal = subject.model.base_model(tokens, attention_mask=mask, output_hidden_states=True).hidden_states
    for layer in range(1, len(literal) - 1):  # the last of transformers' states is after the final norm
        assert (moved[layer] - literal[layer][:, -1]).norm() < 1e-3 * (moved[layer] - unmoved[layer]).norm()


def test_the_jump_equals_masked_filler_on_a_real_pretrained_model():
    subject = Pretrained("EleutherAI/pythia-70m")
    assert_jump_equals_filler(subject)
    assert subject.frequencies()["token"].tolist() == pytest.approx(
        (1e4 ** (-np.arange(8) / 8)).tolist()
    )  # a quarter of the head


def test_the_jump_equals_masked_filler_on_our_model_and_no_prefix_gives_no_displacement(trained):
    run = hrope.load_run(trained("model=rope"))
    for weight in run.model.parameters():
        weight.data *= 8 if weight.ndim == 2 else 1
    (unmoved, moved), tokens, mask = jump_states(run, 37)
    coords = torch.arange(tokens.shape[1])[None, :, None].expand(2, -1, 3)
    x, visible = run.model.embedding(tokens), (mask[:, None, None] * torch.ones(55, 55).tril()).bool()
    for layer, block in enumerate(run.model.blocks, start=1):
        q, k, v = block.project(normed := block.attention_norm(x))
        q, k = run.model.encoding().rotate(q, k, normed, dict(zip(run.axes, coords.unbind(-1), strict=True)))
        x = block.update(x, functional.scaled_dot_product_attention(q, k, v, visible))
        assert (moved[layer] - x[:, -1]).norm() < 1e-3 * (moved[layer] - unmoved[layer]).norm()
    (alone, moved_alone), _, _ = jump_states(run, 37, prefix_tokens=0)
    assert (moved_alone - alone).norm() < 1e-4 * (moved - unmoved).norm()


FAMILIES = {
    "qwen2": ({"num_key_value_heads": 2, "rope_parameters": ROPE | {"rope_theta": 1e6}}, 1e6 ** (-np.arange(4) / 4)),
    "llama": ({"rope_parameters": ROPE | {"rope_type": "linear", "factor": 4.0}}, 1e4 ** (-np.arange(4) / 4) / 4),
    "gpt_neox": ({"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}, 1e4 ** (-np.arange(2) / 2)),
    "gpt2": ({}, None),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_small_random_weights(family, prose, tmp_path):
    options, frequencies = FAMILIES[family]
    save_model(tmp_path, family, build(prose).encoder.tokenizer, num_hidden_layers=3, **options)
    subject = Pretrained(str(tmp_path))

    tokens, coords = torch.arange(1, 40), torch.arange(39)[None, :, None].expand(1, -1, 3)
    theirs = subject.model(tokens[None], labels=tokens[None], output_attentions=True)
    torch.testing.assert_close(
        [a.exp() for a in subject.log_attention_by_layer(tokens, coords)], list(theirs.attentions)
    )
    torch.testing.assert_close(subject.token_losses(tokens, coords[0]).mean(), theirs.loss)
    logits = sum(subject.scores(tokens, coords[0]).values()) + torch.full((39, 39), -torch.inf).triu(1)
    torch.testing.assert_close(logits.softmax(dim=-1), torch.cat(theirs.attentions))
    both = subject.token_losses(torch.stack((tokens, tokens.flip(0))), coords.expand(2, -1, -1))
    torch.testing.assert_close(both[0].mean(), theirs.loss)
    if frequencies is not None:
        assert subject.frequencies()["token"].tolist() == pytest.approx(frequencies.tolist())
        assert_jump_equals_filler(subject)

    analyses = {
        "geometry": {"points": 20},
        "embeddings": {},
        "well": {"min_pairs": 5, "min_documents": 2},
        "shuffle": {"permutations": 1},
        "length": {},
    }
    table = hrope.analyze(
        None, analyses, pretrained=tmp_path, pretrained_context=256, corpus={"path": str(prose)}, **FEW
    )
    excused = table[table["status"] == "not_applicable"]
    assert (
        set(excused["analysis"]) == {"length", "geometry" if family == "gpt2" else "embeddings"}
        and excused["note"].all()
    )
    assert set(table.dropna(subset="value")["analysis"]) == set(analyses) - set(excused["analysis"])


def test_geometry_of_an_axial_model_covers_each_coordinate(trained, tmp_path):
    table = hrope.analyze([trained(), trained("model=nope")], "geometry", points=30, **FEW)
    ranks = table[(table["quantity"] == "rank") & (table["run"] == "")]
    assert dict(zip(ranks["axis"], ranks["value"], strict=True)).items() >= {("paragraph", 4), ("sentence", 4)}
    assert set(table[table["quantity"] == "angle_mean"]["axis"]) == {"paragraph", "sentence"}
    assert table[table["model"] == "nope"]["status"].tolist() == ["not_applicable"]
    (tmp_path / "mine.txt").write_text("A long enough phrase of my own.\nNo.\n")
    with pytest.raises(hrope.HropeError, match=r"'No\.' has \d tokens.*phrase_tokens=8"):
        hrope.analyze(trained(), "geometry", phrases=str(tmp_path / "mine.txt"))


def test_a_planted_position_table():
    angles = 2 * np.pi * np.arange(64) / 64
    found = describe_table(
        np.stack([3 * np.cos(angles), 3 * np.sin(angles), np.cos(2 * angles), 5 + 0 * angles], axis=1)
    )
    assert found[Key("variance_in_two_components")] == pytest.approx(18 / 19)
    circle = describe_table(np.stack([np.cos(angles), np.sin(angles)], axis=1))
    assert circle[Key("interpolation_error", 8)] == pytest.approx(1 - np.cos(np.pi / 4))


def test_length_equals_direct_losses_and_a_learned_table_needs_interpolation(trained):
    folder = trained("model=learned", "model.context=64")
    table = hrope.analyze(folder, "length", **FEW)
    rows, run = table[table["run"] == ""].set_index(["quantity", "x"]), hrope.load_run(folder)
    texts = [torch.tensor(d.load_whole().tokens[:256]).long() for d in Sample("test", 1, 6).documents(run)]
    coords = (torch.arange(256) * 63 / 255)[None, :, None].expand(1, -1, 3)
    direct = [
        functional.cross_entropy(run.model(t[None], coords)[0, 239:-1], t[240:]).item() for t in texts if len(t) == 256
    ]
    assert rows.loc[("loss_interpolated", 256), "value"] == pytest.approx(np.mean(direct), rel=1e-5)
    assert rows.loc["loss", "status"].tolist() == ["ok"] * 4 + ["not_applicable"] * 12


def test_retrieval_finds_the_reach_of_a_planted_copier(trained, monkeypatch):
    def token_losses(self, tokens, coords):
        """Saves one nat on a token that ends a run of 6 which stood within the last 60."""
        t = tokens.tolist()
        seen = [any(t[j - 5 : j + 1] == t[i - 5 : i + 1] for j in range(max(5, i - 60), i)) for i in range(1, len(t))]
        return 3 - torch.tensor(seen).float()

    monkeypatch.setattr(Run, "token_losses", token_losses)
    table = hrope.analyze(trained("model=rope", "model.context=64"), "retrieval", span=20, **FEW)
    rows = table[(table["run"] == "") & (table["quantity"] == "saved")]
    assert dict(zip(rows["x"], rows["value"], strict=True)) == pytest.approx(
        {x: 15 / 19 * (x <= 40) for x in (0, 4, 8, 16, 32, 64, 128)}, abs=0.01
    )
