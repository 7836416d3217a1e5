from functools import cache

import pytest
import torch
from pytorch_lightning.plugins import HalfPrecision
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import settings_of
from hrope import HropeError
from hrope.evaluation.cost import parameter_count
from hrope.model import attention, kernels
from hrope.model.loss import chunked_cross_entropy
from hrope.model.transformer import Transformer

MATCHED = ["hierarchical", "random_axial", "periodic_axial", "sentence_axial", "rope"]
SCHEMES = ["hierarchical", "rope", "nope", "alibi", "learned", "sinusoidal"]


@cache
def shape_of(name, *overrides):
    return settings_of("scale=tiny", f"model={name}", *overrides).model


def sharp_model(name, **changes):
    """With weights large enough for attention to be far from uniform."""
    model = Transformer(shape_of(name).model_copy(update=changes), 100).eval()
    for weight in model.parameters():
        weight.data *= 8 if weight.ndim == 2 else 1
    return model


def window(length=200):
    tokens = torch.randint(100, (length,), generator=torch.Generator().manual_seed(0))
    return tokens, torch.arange(length)[:, None] // torch.tensor([40, 10, 1])


@pytest.mark.parametrize("name", SCHEMES)
def test_no_logit_depends_on_a_later_token(name):
    model, (tokens, coords) = sharp_model(name), window()
    other_tokens, other_coords = tokens.clone(), coords.clone()
    other_tokens[150:], other_coords[150:] = 7, 3
    before, after = model(tokens[None], coords[None]), model(other_tokens[None], other_coords[None])
    assert torch.equal(before[:, :150], after[:, :150])
    assert not torch.allclose(before[:, 150], after[:, 150])


@pytest.mark.parametrize(
    ("autocast", "as_on_a_gpu", "tolerance"), [(False, False, 1e-5), (True, False, 0.02), (True, True, 0.02)]
)
def test_chunked_loss_and_gradients_equal_plain_cross_entropy(autocast, as_on_a_gpu, tolerance, monkeypatch):
    if as_on_a_gpu:  # then the vocabulary is padded from 70 to 128
        monkeypatch.setattr(kernels, "_CPU_HALF", None)
    torch.manual_seed(0)
    hidden, weight = torch.randn(1100, 16, requires_grad=True), (0.1 * torch.randn(70, 16)).requires_grad_()
    targets = torch.randint(70, (1100,)).index_fill(0, torch.arange(500, 600), -100)
    plain = functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        chunked = chunked_cross_entropy(hidden, weight, targets)
    assert chunked.item() == pytest.approx(plain.item(), rel=tolerance / 10)
    for ours, theirs in zip(
        *(torch.autograd.grad(loss / 3, (hidden, weight)) for loss in (chunked, plain)), strict=True
    ):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_the_loss_of_a_very_unlikely_token_is_finite():
    assert chunked_cross_entropy(torch.tensor([[200.0]]), torch.tensor([[1.0], [-1.0]]), torch.tensor([1])) == 400


def test_full_logits_never_exist():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, tokens = Transformer(shape_of("rope"), 3000), torch.randint(3000, (8, 256))
    with Largest() as largest:
        model.loss(tokens, torch.zeros(8, 256, 3), tokens).backward()
    assert 3000 < largest.size <= tokens.numel() * 3000 / 4


def test_variants_share_their_parameter_count_and_initial_weights():
    first, *others = (Transformer(shape_of(name), 100, seed=3).state_dict() for name in MATCHED)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    assert not torch.equal(Transformer(shape_of("rope"), 100, seed=4).embedding.weight, first["embedding.weight"])


@pytest.mark.parametrize("arguments", [("rope",), ("learned",), ("hierarchical", "model.axes.token.learnable=true")])
def test_the_predicted_parameter_count_is_the_real_one(arguments):
    shape = shape_of(*arguments)
    assert parameter_count(shape, 100) == sum(weight.numel() for weight in Transformer(shape, 100).parameters())


@pytest.mark.parametrize("name", ["rope", "sentence_axial", "hierarchical"])
def test_only_a_model_with_paragraph_planes_notices_that_coordinate(name):
    model, (tokens, coords) = sharp_model(name), window()
    edited = coords + torch.tensor([1, 0, 0]) * (torch.arange(200) >= 90)[:, None]
    same = torch.equal(model(tokens[None], coords[None]), model(tokens[None], edited[None]))
    assert same == (name != "hierarchical") == (not model.settings.sees("paragraph"))


@pytest.mark.parametrize("name", SCHEMES)
def test_with_one_layer_only_nope_cannot_tell_two_orders_apart(name):
    model, (tokens, coords) = sharp_model(name, layers=1), window(30)
    reordered = torch.cat((tokens[:-1].flip(0), tokens[-1:]))
    difference = (model(tokens[None], coords[None]) - model(reordered[None], coords[None]))[0, -1].abs().max()
    assert difference < 1e-5 if name == "nope" else difference > 1e-2


@pytest.mark.parametrize("heads", [8, 6])
def test_alibi_has_the_slopes_of_transformers(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    model, coords = sharp_model("alibi", heads=heads, width=48), window(9)[1][None]
    theirs = build_alibi_tensor(torch.ones(1, 9), heads, torch.float32)[:, 0]
    torch.testing.assert_close(model.positions.bias({"token": coords[..., 2]})[0, :, -1], theirs - theirs[:, -1:])


def test_a_learned_table_interpolates_and_refuses_to_run_past_its_end():
    scheme = sharp_model("learned").positions
    torch.testing.assert_close(
        scheme.embed({"token": torch.tensor([4.25])})[0], 0.75 * scheme.table[4] + 0.25 * scheme.table[5]
    )
    with pytest.raises(HropeError, match="0 to 255"):
        scheme.embed({"token": torch.tensor([256])})


@pytest.mark.parametrize("name", ["sinusoidal", "alibi"])
def test_a_default_dtype_of_bfloat16_rounds_no_frequency_or_slope(name):
    scheme, coords = sharp_model(name, heads=12, width=48).positions, {"token": torch.arange(200)[None]}
    exact = scheme.embed(coords), scheme.bias(coords)
    with HalfPrecision("bf16-true").forward_context():
        torch.testing.assert_close((scheme.embed(coords), scheme.bias(coords)), exact, atol=0, rtol=0)


def gradients(model, tokens, coords):
    model.zero_grad()
    torch.manual_seed(0)
    model.loss(tokens[None], coords[None], tokens[None]).backward()
    return [weight.grad.clone() for weight in model.parameters()]


def test_activation_checkpointing_changes_no_gradient():
    model = sharp_model("hierarchical", dropout=0.2).train()
    plain = gradients(model, *window())
    model.activation_checkpointing = True
    torch.testing.assert_close(gradients(model, *window()), plain)


@pytest.mark.parametrize("name", ["hierarchical", "alibi", "learned", "sinusoidal"])
def test_every_scheme_traces_as_one_graph(name):
    model, (tokens, coords) = sharp_model(name, layers=1).train(), window(16)
    model.activation_checkpointing = True
    torch._dynamo.reset()
    traced = torch.compile(model.hidden, fullgraph=True, backend="eager")
    torch.testing.assert_close(
        traced(tokens[None], coords[None]), model.hidden(tokens[None], coords[None]), atol=1e-4, rtol=0
    )


def test_the_gpu_path_compiles_whole_and_once_and_keeps_the_names(monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_HALF", None)
    model, (tokens, coords) = sharp_model("hierarchical", layers=1).train(), window(32)
    names, plain = list(model.state_dict()), gradients(model, tokens, 2 * coords)
    torch._dynamo.reset()
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # scalar code compiles much sooner
    model.compile_training()
    with torch.autocast("cpu", torch.bfloat16):
        gradients(model, tokens, coords + 1)
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled = gradients(model, tokens, 2 * coords)
    assert all((ours - theirs).norm() < 0.05 * theirs.norm() for ours, theirs in zip(compiled, plain, strict=True))
    assert list(model.state_dict()) == names


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
def test_the_cpu_kernels_give_the_loss_and_gradients_of_the_plain_ones(monkeypatch):
    model, (tokens, coords) = sharp_model("hierarchical", width=128).train(), window(300)
    found = {}
    for fast in (True, False):
        monkeypatch.setattr(kernels, "PREFER_ONEDNN", fast)
        monkeypatch.setattr(attention, "_KEY_BLOCK", 512 * fast)
        with torch.profiler.profile() as profile:
            found[fast] = [model.loss(tokens[None], coords[None], tokens[None]), *gradients(model, tokens, coords)]
        assert any("linear_pointwise" in event.name for event in profile.events()) == fast
    assert all((ours - plain).norm() < 1e-4 * plain.norm() for ours, plain in zip(*found.values(), strict=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize(("bias", "channels"), [(None, 16), (None, 24), ("fixed", 16), ("learned", 16)])
@pytest.mark.parametrize("time", [40, 300])
def test_each_fast_attention_and_its_gradients_equal_the_reference(dtype, tolerance, bias, channels, time):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 2, time, size, requires_grad=True) for size in (channels, channels, 16)]
    added = torch.randn(1, 2, time, time, requires_grad=bias == "learned")
    upstream = torch.randn(2, 2, time, 16)
    masked = (added if bias else torch.zeros(time, time)).masked_fill(torch.ones(time, time).triu(1) > 0, -torch.inf)
    logits = inputs[0] @ inputs[1].mT / 4 + masked
    plain = attention.plain_attention(logits, inputs[2])
    torch.testing.assert_close(plain, logits.exp() @ inputs[2] / logits.exp().sum(-1, keepdim=True))
    ours = attention.causal_attention(*(x.to(dtype) for x in inputs), masked if bias else None, 0.25).float()
    inputs += [added] * added.requires_grad
    found, expected = ([x, *torch.autograd.grad(x, inputs, upstream, retain_graph=True)] for x in (ours, plain))
    assert all((a - b).norm() < tolerance * b.norm() for a, b in zip(found, expected, strict=True))
