"""The baseline encodings, each against an independent implementation or a plain loop over its definition."""

import copy
import math
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers
from torch.nn import functional
from transformers import LlamaConfig, T5Config
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb
from transformers.models.t5.modeling_t5 import T5Attention
from x_transformers.x_transformers import CoPE, DataDependentAlibi, PolarEmbedding, apply_polar_to_qk

from hrope.encodings import (
    T5,
    Auto2d,
    Bipe,
    Cope,
    Fire,
    Fox,
    Hope,
    Path,
    Pope,
    PRope,
    Rnope,
    Rope2d,
    Shape,
    StickBreaking,
)
from mock_gpu import mock_gpu

BASELINES = [T5, Fire, PRope, Pope, Fox, Cope, Path, Bipe, Rope2d, Auto2d, Hope, Rnope, StickBreaking]
BATCH, HEADS, HEAD_DIM, WIDTH = 2, 3, 8, 24
SHAPE = Shape(layer=1, layers=2, heads=HEADS, head_dim=HEAD_DIM, width=WIDTH, context=24)
SCALE = HEAD_DIM**-0.5


def randomised(kind, **settings):
    torch.manual_seed(0)
    encoding = kind(SHAPE, **settings)
    for parameter in encoding.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return encoding


def inputs(time=24):
    """Queries, keys, the layer's input and coordinates. Labels change by 1 or 2, and each example has its own."""
    torch.manual_seed(1)
    q, k = torch.randn(2, BATCH, HEADS, time, HEAD_DIM)
    paragraph, sentence = (torch.randint(-6, 3, (2, BATCH, time)).clamp(min=0)).cumsum(-1)
    coords = {"paragraph": paragraph, "sentence": sentence, "token": torch.arange(time).repeat(BATCH, 1)}
    return q, k, torch.randn(BATCH, time, WIDTH), coords


def logits_of(encoding, q, k, x, coords):
    coords = {axis: coords[axis] for axis in encoding.axes}
    return encoding.logits(*encoding.rotate(q, k, x, coords), x, coords)


def assert_agree(ours, theirs, within=1e-5):
    torch.testing.assert_close(ours.tril().double(), theirs.tril().double(), atol=within, rtol=0)


def counted_since_boundary(labels):
    counts = torch.zeros(labels.shape, dtype=torch.long)
    for row, t in product(range(len(labels)), range(1, labels.shape[1])):
        counts[row, t] = counts[row, t - 1] + 1 if labels[row, t] == labels[row, t - 1] else 0
    return counts


def llama_logits(q, k, positions, **rope):
    """Llama pairs channel c with c + head_dim / 2, where we pair neighbours."""
    config = LlamaConfig(hidden_size=WIDTH, num_attention_heads=HEADS, rope_parameters=rope)
    q, k = (torch.cat((t[..., ::2], t[..., 1::2]), dim=-1) for t in (q, k))
    q, k = apply_rotary_pos_emb(q, k, *LlamaRotaryEmbedding(config)(q, positions))
    return q @ k.mT * SCALE


@pytest.mark.parametrize(("buckets", "reach"), [(32, 128), (32, 64), (7, 20)])
def test_t5_matches_transformers(buckets, reach):
    ours, (q, k, x, coords) = randomised(T5, buckets=buckets, max_distance=reach, scale=2), inputs(150)
    settings = {"relative_attention_num_buckets": buckets, "relative_attention_max_distance": reach}
    config = T5Config(d_model=WIDTH, num_heads=HEADS, is_decoder=True, **settings)
    theirs = T5Attention(config, has_relative_attention_bias=True, layer_idx=0)
    theirs.relative_attention_bias.weight.data = 2 * ours.table.data.T
    assert_agree(logits_of(ours, q, k, x, coords), q @ k.mT * SCALE + theirs.compute_bias(150, 150))


def test_fire_and_its_gradients_match_a_loop_over_the_definition():
    ours, (q, k, x, coords) = randomised(Fire, threshold=9), inputs()
    ours.c.data, ours.mlp_in.weight.data[:2] = torch.tensor(-0.4), 0
    threshold, expected = (9 * ours.threshold_factor).abs(), q @ k.mT * SCALE
    assert 2 < threshold < 20  # so that queries lie on both sides of it

    def psi(t):
        return torch.log(1 + (ours.c * t).abs())

    for i in range(24):
        for j in range(i + 1):
            share = psi(i - j) / (psi(max(i, threshold)) + 1e-6)
            expected[:, :, i, j] += ours.mlp_out(ours.mlp_in(share[None]).relu())
    actual, weights = logits_of(ours, q, k, x, coords), torch.randn_like(expected).tril()
    assert_agree(actual, expected)
    gradients = [torch.autograd.grad(logits, list(ours.parameters()), weights) for logits in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("p", [0.25, 0.6, 0.75, 1.0])
def test_p_rope_matches_transformers(p):
    ours, (q, k, x, coords) = randomised(PRope, p=p, base=500), inputs()
    theirs = llama_logits(q, k, coords["token"], rope_type="proportional", rope_theta=500.0, partial_rotary_factor=p)
    assert_agree(logits_of(ours, q, k, x, coords), theirs)
    unchanged = (ours.rotate(q, k, x, coords)[0] == q).flatten(0, 2).all(0).tolist()
    assert [axis == "unrotated" for axis in ours.channel_axes()] == unchanged
    assert 2 * len(ours.frequencies()["token"]) == unchanged.count(False)


def test_pope_matches_x_transformers():
    ours, theirs, (q, k, x, coords) = randomised(Pope), PolarEmbedding(HEAD_DIM, HEADS), inputs()
    ours.offset.data = torch.linspace(-8, 2, HEADS * HEAD_DIM).view(HEADS, -1)  # beyond both bounds
    theirs.learned_bias.data = ours.offset.data[:, None]
    their_q, their_k = apply_polar_to_qk(q, k, theirs(coords["token"]))
    assert_agree(logits_of(ours, q, k, x, coords), their_q @ their_k.mT * SCALE)


def test_fox_matches_x_transformers_in_float64_also_late_in_a_long_window():
    ours, theirs, (q, k, x, coords) = randomised(Fox), DataDependentAlibi(WIDTH, HEADS).double(), inputs(400)
    theirs.to_forget_gates[0].load_state_dict(ours.gate.state_dict())
    actual, expected = logits_of(ours, q, k, x, coords), q @ k.mT * SCALE + theirs(x.double())
    assert_agree(actual.triu(-24), expected.triu(-24))
    torch.testing.assert_close(actual.tril().double(), expected.tril(), atol=1e-5, rtol=1e-6)


@pytest.mark.parametrize("positions", [5, 64])
def test_cope_matches_x_transformers(positions):
    ours, theirs, (q, k, x, coords) = randomised(Cope, positions=positions), CoPE(HEAD_DIM, HEADS, positions), inputs()
    theirs.pos_emb.data = ours.table.data * SCALE  # x-transformers leaves this term unscaled
    content = (q @ k.mT * SCALE).masked_fill(torch.ones(24, 24).triu(1).bool(), -math.inf)
    assert_agree(logits_of(ours, q, k, x, coords), content + theirs(q, content))


@pytest.mark.parametrize(("time", "convolution"), [(150, 3), (5, 1)])
@torch.no_grad()
def test_path_matches_the_explicit_product_of_matrices(time, convolution):
    ours, (q, k, x, coords) = randomised(Path, rank=5, convolution=convolution), inputs(time)
    exact, expected = copy.deepcopy(ours).double(), torch.zeros(BATCH, HEADS, time, time, dtype=torch.float64)
    mapped, taps = exact.up(exact.down(x.double())), exact.convolution.weight[:, 0]
    identity = torch.eye(HEAD_DIM, dtype=torch.float64).expand(BATCH, HEADS, 1, -1, -1)
    products = identity[:, :, :0]  # G_i ... G_(j+1) for each j
    for i in range(time):
        w = functional.silu(sum(mapped[:, i - back] * taps[:, -1 - back] for back in range(min(convolution, i + 1))))
        w = w.view(BATCH, HEADS, 1, HEAD_DIM, 1)
        beta = 2 * exact.beta(x[:, i].double()).sigmoid()[:, :, None, None, None]
        products = torch.cat(((identity - beta * w @ w.mT / (w.mT @ w)) @ products, identity), dim=2)
        query, keys = q[:, :, i].double(), k[:, :, : i + 1].double()
        expected[:, :, i, : i + 1] = torch.einsum("bhc,bhjcd,bhjd->bhj", query, products, keys) * SCALE
    assert_agree(logits_of(ours, q, k, x, coords), expected)


def test_bipe_matches_llamas_rotation_by_sentence_and_embeds_the_index_in_the_sentence():
    ours, (q, k, x, coords) = randomised(Bipe), inputs()
    theirs = llama_logits(q, k, coords["sentence"], rope_type="default", rope_theta=10_000.0)
    assert_agree(logits_of(ours, q, k, x, coords), theirs)
    assert ours.embed(coords).equal(ours.table[counted_since_boundary(coords["sentence"])])
    one_long_sentence = ours.embed({"sentence": torch.zeros(1, 30, dtype=torch.long)})[0]
    assert one_long_sentence.equal(ours.table[[*range(24), *[23] * 6]])


@pytest.mark.parametrize("relabel", [lambda p: p, lambda p: p * 0.3, lambda p: p % 3], ids=["whole", "scaled", "recur"])
def test_rope_2d_matches_a_loop_over_the_definition(relabel):
    q, k, x, coords = inputs()
    rows, expected = relabel(coords["paragraph"]), 0
    for pair in range(HEAD_DIM // 2):
        half, rank = divmod(pair, HEAD_DIM // 4)
        position = (rows, counted_since_boundary(rows))[half].double()
        angle = (position[:, None, None, :] - position[:, None, :, None]) * 100 ** (-rank / (HEAD_DIM // 4))
        q0, q1 = q[..., :, None, 2 * pair], q[..., :, None, 2 * pair + 1]
        k0, k1 = k[..., None, :, 2 * pair], k[..., None, :, 2 * pair + 1]
        expected += (q0 * k0 + q1 * k1) * angle.cos() + (q1 * k0 - q0 * k1) * angle.sin()
    assert_agree(logits_of(randomised(Rope2d), q, k, x, {"paragraph": rows}), expected * SCALE)


@pytest.mark.parametrize(("context", "pairs"), [(4, 1), (24, 1), (63, 2), (628, 2), (629, 3), (10**5, 4)])
def test_hope_is_p_rope_with_the_pairs_that_make_a_full_turn(context, pairs):
    """The frequencies are 1, 0.1, 0.01 and 0.001. The first always rotates."""
    q, k, x, coords = inputs()
    rope = {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": pairs / 4}
    ours = logits_of(Hope(replace(SHAPE, context=context)), q, k, x, coords)
    assert_agree(ours, llama_logits(q, k, coords["token"], **rope))


def test_stick_breaking_matches_a_loop_over_the_definition():
    q, k, x, coords = inputs()
    shares = (q.double() @ k.double().mT * SCALE).sigmoid()
    expected = torch.zeros_like(shares)
    for i in range(24):
        left = 1
        for j in reversed(range(i)):
            expected[..., i, j] = left * shares[..., i, j]
            left = left * (1 - shares[..., i, j])
        expected[..., i, i] = left
    logits = logits_of(StickBreaking(SHAPE), q, k, x, coords)
    assert_agree((logits + torch.full((24, 24), -math.inf).triu(1)).softmax(-1), expected)
    assert_agree(logits, expected.log().tril())


def test_auto_2d_matches_a_loop_over_the_definition():
    ours, (q, k, x, coords) = randomised(Auto2d), inputs(37)
    keep, step = ours.gates(x).double().sigmoid().unbind(-1)
    row, column = (torch.zeros(BATCH, 37, dtype=torch.float64) for _ in range(2))
    for t in range(36):
        column[:, t + 1] = keep[:, t] * column[:, t] + step[:, t]
        row[:, t + 1] = row[:, t] + 1 - keep[:, t]
    angles = torch.stack((row, row / 100, column, column / 100), dim=-1)[:, None]
    q_turned, k_turned = (torch.view_as_complex(t.double().unflatten(-1, (4, 2))) * (1j * angles).exp() for t in (q, k))
    assert row.max() > 2 and column.max() > 5
    assert_agree(logits_of(ours, q, k, x, coords), (q_turned @ k_turned.mT.conj()).real * SCALE)


@pytest.mark.parametrize("family", ["cohere2", "llama4_text"])
def test_rnope_has_the_attention_of_transformers(family):
    """Command A has the windows, and Llama 4 the scaled queries of the global layers. Both pair neighbours."""
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": HEAD_DIM}
    own = {"sliding_window": 5}
    if family == "llama4_text":
        own = {"floor_scale": 5, "use_qk_norm": False, "num_local_experts": 1, "intermediate_size_mlp": 8}
    rope = {"rope_type": "default", "rope_theta": 1e4}
    small = {"num_hidden_layers": 8, "vocab_size": 9, "intermediate_size": 8, "pad_token_id": 0, "bos_token_id": 0}
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.2, rope_parameters=rope, **sizes | own | small
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    *_, x, coords = inputs()
    for number, layer in enumerate(model.layers):
        if family == "llama4_text" and number % 4 != 3:  # its other layers have chunks, and no sliding window
            continue
        seen = {}
        with layer.self_attn.register_forward_hook(
            lambda _, __, given, output: seen.update(x=given["hidden_states"], weights=output[1]),  # noqa: B023
            with_kwargs=True,
        ):
            model(inputs_embeds=x)
        parts = layer.self_attn.q_proj, layer.self_attn.k_proj
        q, k = (part(seen["x"]).unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        scale = 0.1 if family == "llama4_text" else 0
        ours = Rnope(replace(SHAPE, layer=number, layers=8), window=5, attention_scale=scale)
        visible = torch.ones(24, 24) if ours.mask(coords) is None else ours.mask(coords)[0]
        logits = logits_of(ours, q, k, x, coords).masked_fill(visible.tril() == 0, -math.inf)
        assert_agree(logits.softmax(-1), seen["weights"])


def test_a_small_rnope_has_a_layer_of_each_kind():
    kinds = {n: [Rnope(replace(SHAPE, layer=i, layers=n)).is_global for i in range(n)] for n in (2, 3, 5)}
    assert kinds == {2: [False, True], 3: [False, False, True], 5: [False, False, False, True, False]}
    with pytest.raises(ValueError, match=r"model\.layers=2 or more"):
        Rnope(replace(SHAPE, layer=0, layers=1))


@pytest.mark.parametrize("kind", BASELINES)
def test_half_precision_stays_close_and_every_value_and_gradient_is_finite(kind):
    encoding, (q, k, x, coords) = randomised(kind).bfloat16().float(), inputs(300)
    q, k, x = (t.bfloat16().float() for t in (q, k, x))  # so that only the arithmetic differs
    expected = logits_of(encoding, q, k, x, coords).detach()
    within = 0.4 if kind is StickBreaking else 0.1  # its logit is a sum over the keys between
    for dtype, autocast in ((torch.bfloat16, True), (torch.float16, True), (torch.bfloat16, False)):
        ours, query = copy.deepcopy(encoding).to(torch.float32 if autocast else dtype), q.to(dtype).requires_grad_()
        with torch.autocast("cpu", dtype, enabled=autocast):
            actual = logits_of(ours, query, k.to(dtype), x if autocast else x.to(dtype), coords).float()
        assert (actual - expected)[:, :, -20:].tril(280).triu(260).abs().max() < within  # near keys, late in the window
        actual.mean().backward()
        gradients = [p.grad for p in (query, *ours.parameters()) if p.grad is not None]
        assert all(t.isfinite().all() for t in (actual, *gradients))


@pytest.mark.parametrize("kind", BASELINES)
def test_it_keeps_to_the_rules_of_an_apple_gpu(kind):
    encoding, (q, k, x, coords) = randomised(kind), inputs()
    expected = logits_of(encoding, q, k, x, coords), encoding.embed(coords)
    with mock_gpu("mps"):
        encoding, coords = encoding.to("mps"), {axis: values.to("mps") for axis, values in coords.items()}
        actual = logits_of(encoding, q.to("mps"), k.to("mps"), x.to("mps"), coords), encoding.embed(coords)
        actual = [None if t is None else t.cpu() for t in actual]
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("kind", [Fire, Path, Rope2d])
def test_those_that_sort_search_or_solve_compile_as_one_graph(kind):
    compiled = torch.compile(logits_of, fullgraph=True, backend="eager")
    assert_agree(compiled(randomised(kind), *inputs()), logits_of(randomised(kind), *inputs()))


@pytest.mark.parametrize("kind", [T5, Fire, Pope, Fox, Cope, Path, Auto2d])
def test_every_parameter_gets_a_gradient_at_its_initial_value(kind):
    encoding = kind(SHAPE)
    logits_of(encoding, *inputs()).tril().logsumexp(-1).sum().backward()
    assert all(parameter.grad.abs().max() > 1e-4 for parameter in encoding.parameters())


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (T5, "buckets", 1),
        (T5, "max_distance", 16),
        (Fire, "hidden", 2.5),
        (Fire, "c", 0),
        (Fire, "threshold", math.inf),
        (PRope, "p", 0.1),
        (PRope, "base", math.nan),
        (Pope, "base", "high"),
        (Fox, "gate_bias", None),
        (Cope, "positions", 10**12),
        (Path, "rank", True),
        (Path, "convolution", 0),
        (Bipe, "base", -1),
        (Rope2d, "base", 0),
        (T5, "scale", 0),
        (Auto2d, "gate_bias", 50),
        (Hope, "base", 0),
        (Rnope, "window", 0),
    ],
)
def test_an_impossible_setting_is_refused_by_name(kind, name, value):
    with pytest.raises(ValueError, match=f"{name}={value} should be"):
        kind(SHAPE, **{name: value})
