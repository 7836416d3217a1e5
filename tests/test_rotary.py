import math

import pytest
import torch
from torch import nn

from hrope import HierarchicalRotary, HropeError

BASES = (100, 100, 10_000)


def rotation_matrix(coordinate, planes, tops=(1, 1, 1), head_dim=16):
    blocks = []
    for value, count, base, top in zip(coordinate, planes, BASES, tops, strict=True):
        for k in range(count):
            angle = value * top * base ** (-k / count)
            blocks.append([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return torch.block_diag(*map(torch.tensor, blocks), torch.eye(head_dim - 2 * len(blocks)))


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return torch.randn(2, 3, 12, 16), torch.randn(2, 3, 12, 16), torch.randint(50, (2, 12, 3))


def scores(rotary, queries, keys, coords):
    queries, keys = rotary(queries, keys, coords)
    return queries @ keys.mT


@pytest.mark.parametrize("planes", [(2, 2, 4), (0, 3, 5), (1, 0, 2)])
@pytest.mark.parametrize("contiguous", [True, False], ids=["complex product", "real arithmetic"])
def test_equals_explicit_rotation_matrices(inputs, planes, contiguous):
    queries, keys, coords = inputs
    queries = queries if contiguous else queries.mT.contiguous().mT
    rotated, _ = HierarchicalRotary(16, planes, tops=(0.5, 1, 2))(queries, keys, coords)
    for b in range(2):
        for t in range(12):
            matrix = rotation_matrix(coords[b, t].tolist(), planes, (0.5, 1, 2))
            torch.testing.assert_close(rotated[b, :, t], queries[b, :, t] @ matrix.T, atol=2e-5, rtol=0)


def test_one_global_token_axis_is_the_rope_of_transformers(inputs):
    from transformers.models.llama import modeling_llama as llama

    queries, keys, coords = inputs
    coords[..., 2] = torch.arange(12)
    config = llama.LlamaConfig(
        hidden_size=48, num_attention_heads=3, rope_parameters={"rope_type": "default", "rope_theta": 1e4}
    )
    halves = [*range(0, 16, 2), *range(1, 16, 2)]  # transformers pairs channel k with k + 8
    tables = llama.LlamaRotaryEmbedding(config)(queries, coords[..., 2])
    theirs = llama.apply_rotary_pos_emb(queries[..., halves], keys[..., halves], *tables)
    for ours, expected in zip(HierarchicalRotary(16, (0, 0, 8))(queries, keys, coords), theirs, strict=True):
        torch.testing.assert_close(ours[..., halves], expected)


@pytest.mark.parametrize("axis", range(3))
def test_a_constant_shift_changes_nothing(inputs, axis):
    queries, keys, coords = inputs
    rotary, shifted = HierarchicalRotary(16), coords + 1_000_000 * (torch.arange(3) == axis)
    torch.testing.assert_close(scores(rotary, queries, keys, shifted), scores(rotary, queries, keys, coords))


def test_the_paragraph_coordinate_changes_only_its_own_term(inputs):
    queries, keys, coords = inputs
    edited = coords.clone()
    edited[:, 6:, 0] += 3
    rotary = HierarchicalRotary(16)
    (q0, k0), (q1, k1) = rotary(queries, keys, coords), rotary(queries, keys, edited)
    assert torch.equal(q0[..., 4:] @ k0[..., 4:].mT, q1[..., 4:] @ k1[..., 4:].mT)
    assert (q0[..., :4] @ k0[..., :4].mT - q1[..., :4] @ k1[..., :4].mT)[..., 6:, :6].abs().mean() > 0.1


def test_half_precision_keeps_all_positions_and_frequencies_apart():
    exact, half = HierarchicalRotary(16, learnable=True), HierarchicalRotary(16, learnable=True).to(torch.bfloat16)
    assert torch.equal(half.frequencies(), exact.frequencies())
    coords, ones = torch.arange(1024)[:, None].expand(-1, 3), torch.ones(1, 1, 1024, 16)
    rotated, _ = half(ones.bfloat16(), ones.bfloat16(), coords)
    assert rotated.dtype == torch.bfloat16
    assert len(rotated[0, 0].float().unique(dim=0)) == 1024
    torch.testing.assert_close(rotated.float(), exact(ones, ones, coords)[0], atol=0.005, rtol=0)


def test_learnable_frequencies_pass_a_gradient_check_and_start_as_the_fixed_ones(inputs):
    queries, keys, coords = inputs
    learnable = HierarchicalRotary(16, learnable=(True, False, True)).requires_grad_(False)
    assert torch.equal(scores(learnable, *inputs), scores(HierarchicalRotary(16), *inputs))

    def rotated(paragraph, token):
        weights = {"log_scales.0": paragraph, "log_scales.2": token}
        return torch.func.functional_call(
            learnable.double(), weights, (queries[:1, :1].double(), keys.double(), coords[0])
        )[0]

    assert torch.autograd.gradcheck(rotated, [(0.1 * torch.randn(n)).double().requires_grad_() for n in (2, 4)])


def test_works_in_a_plain_grouped_query_layer_in_bf16():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.kv, self.rotary = nn.Linear(64, 64), nn.Linear(64, 64), HierarchicalRotary(16)

        def forward(self, x, coords):
            q = self.q(x).unflatten(-1, (4, 16)).transpose(1, 2)
            k, v = self.kv(x).unflatten(-1, (4, 16)).transpose(1, 2).chunk(2, dim=1)
            q, k = self.rotary(q, k, coords)
            return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    torch.manual_seed(0)
    layer, x, coords = Attention(), 2 * torch.randn(2, 20, 64), torch.randint(900, (2, 20, 3))
    exact = layer(x, coords)
    assert (exact - layer(x, 0 * coords)).abs().max() > 0.5
    half = layer.bfloat16()(x.bfloat16(), coords)
    half.sum().backward()
    assert half.dtype == torch.bfloat16 and (half - exact).abs().max() < 0.06 and layer.q.weight.grad.any()


def test_wrong_shapes_are_explained(inputs):
    with pytest.raises(HropeError, match="head_dim of at least 18"):
        HierarchicalRotary(16, (3, 3, 3))
    with pytest.raises(HropeError, match="3 axes"):
        HierarchicalRotary(16)(inputs[0], inputs[1], inputs[2][..., :2])


@pytest.mark.parametrize("count", [1, 5])
def test_fewer_queries_than_keys_are_rotated_at_the_last_positions(inputs, count):
    queries, keys, coords = inputs
    rotary = HierarchicalRotary(16)
    torch._dynamo.reset()
    for call in (rotary, torch.compile(rotary, fullgraph=True, backend="eager")):
        found = scores(call, queries[:, :, -count:], keys, coords)
        torch.testing.assert_close(found, scores(rotary, *inputs)[:, :, -count:])


@pytest.mark.parametrize(
    ("queries", "keys", "coords"),
    [
        ((2, 3, 1, 16), (2, 3, 1, 16), (2, 12, 3)),
        ((2, 3, 12, 16), (2, 3, 1, 16), (2, 1, 3)),
        ((2, 3, 1, 16), (2, 3, 12, 16), (2, 1, 3)),
        ((1, 3, 12, 16), (2, 3, 12, 16), (2, 12, 3)),
        ((2, 12, 16), (2, 12, 16), (2, 12, 3)),
        ((2, 3, 12, 2), (2, 3, 12, 16), (2, 12, 3)),
    ],
)
def test_shapes_that_would_broadcast_are_refused(queries, keys, coords):
    with pytest.raises(HropeError, match="do not fit coords"):
        HierarchicalRotary(16)(torch.ones(queries), torch.ones(keys), torch.ones(coords))


@pytest.mark.parametrize("learnable", [False, True])
def test_it_is_right_after_the_meta_device_and_from_pretrained(inputs, learnable, tmp_path):
    import transformers

    class Model(transformers.PreTrainedModel):
        config_class = transformers.LlamaConfig

        def __init__(self, config):
            super().__init__(config)
            self.head = torch.nn.Linear(2, 2)
            self.rotary = HierarchicalRotary(16, (1, 2, 4), learnable=learnable)
            self.post_init()

    model = Model(transformers.LlamaConfig())
    with torch.device("meta"):
        allocated, assigned = (HierarchicalRotary(16, (1, 2, 4), learnable=learnable) for _ in range(2))
    moved = HierarchicalRotary(16, (1, 2, 4), learnable=learnable).to("meta")
    for rotary in (allocated, moved):
        assert torch.equal(scores(rotary.to_empty(device="cpu"), *inputs), scores(model.rotary, *inputs))

    assert list(model.rotary.state_dict()) == [f"log_scales.{axis}" for axis in range(3) if learnable]
    for weight in model.rotary.parameters():
        weight.data.normal_()
    assigned.load_state_dict(model.rotary.state_dict(), assign=True)
    model.save_pretrained(tmp_path)
    for rotary in (assigned, Model.from_pretrained(tmp_path, dtype=torch.bfloat16).rotary):
        assert torch.equal(scores(rotary, *inputs), scores(model.rotary, *inputs))
