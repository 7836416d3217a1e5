"""Any encoding, ours or a user's: all paths through attention agree, and a user's is an ordinary run."""

import math

import pytest
import torch
from torch import nn

import hrope
from helpers import ROOT, analyze, callbacks, manifest, settings_of, stop_at, values, weights
from hrope.analyses import NAMES
from hrope.encodings import Rope, Shape
from hrope.encodings.build import Traits, find_traits
from hrope.encodings.rotary import extend
from hrope.model.capture import KVCache, ScoreFactors, after_prefix, log_attention_by_layer
from hrope.model.transformer import Transformer
from hrope.training.job import train
from hrope.training.optimizer import build_optimizer


class Everything(Rope):
    """It uses all three methods, wider queries, its input, dropout and an initialisation of its own."""

    axes = ("paragraph", "token")

    def __init__(self, shape, buckets=4, dropout=0.1):
        super().__init__(shape)
        self.table = nn.Parameter(torch.full((shape.heads, buckets), 0.25))
        self.first = nn.Embedding(shape.context, shape.width)
        self.gate = nn.Linear(shape.width, shape.heads)
        self.dropout = nn.Dropout(dropout)

    def embed(self, coords):
        return 0.02 * self.first(coords["paragraph"])

    def rotate(self, q, k, x, coords):
        return [torch.cat((part, part[..., :2].tanh()), dim=-1) for part in super().rotate(q, k, x, coords)]

    def logits(self, q, k, x, coords):
        back = (coords["paragraph"][:, :, None] - coords["paragraph"][:, None]).clamp(0, self.table.shape[1] - 1)
        gates = self.dropout(self.gate(x)).mT[:, :, None]
        return super().logits(q, k, x, coords) + self.table[:, back].transpose(0, 1) + gates


class Penalty(hrope.Encoding):
    """Every logit is 0 inside a paragraph, and `size` lower across a boundary."""

    axes = ("paragraph",)

    def __init__(self, shape, size=0.7):
        super().__init__(shape)
        self.size = size

    def logits(self, q, k, x, coords):
        across = coords["paragraph"][:, None, :, None] != coords["paragraph"][:, None, None, :]
        return 0 * q @ k.mT - self.size * across


class BySentence(Rope):
    axes = ("sentence", "token")

    def bias(self, coords):
        return -0.5 * (coords["sentence"][:, None, :, None] - coords["sentence"][:, None, None, :]).abs().sqrt()


class Windowed(BySentence):
    def mask(self, coords):
        return coords["sentence"][:, :, None] - coords["sentence"][:, None, :] < 4


class Narrow(hrope.Encoding):
    def rotate(self, q, k, x, coords):
        return q[..., :6] * (1 + coords["token"][:, None, :, None] % 3), k[..., :6]


class Peeks(Rope):
    def __init__(self, shape):
        super().__init__(shape)
        self.gain = nn.Parameter(torch.zeros(()))

    def rotate(self, q, k, x, coords):
        return super().rotate(q + self.gain * k.roll(-1, dims=2), k, x, coords)


class Centred(Rope):
    """Its logits are RoPE's, but an edit of later coordinates would turn the keys in a KV cache."""

    def rotation(self, coords):
        return super().rotation({"token": coords["token"] - coords["token"].amax(dim=1, keepdim=True)})


def own(name):
    return f"encoding={__name__}.{name}"


# The models that are left out differ from another only in their labels.
NAMED = [file.stem for file in sorted((ROOT / "conf/model").glob("*.yaml"))]
MODELS = [f"model={name}" for name in NAMED if not name.startswith(("random_", "periodic_", "hierarchical_"))]


@pytest.mark.parametrize("block", [[], ["block=llama", "model.kv_heads=1", "model.qk_norm=true"]], ids=["gpt", "llama"])
@pytest.mark.parametrize("choice", [*MODELS, *map(own, ("Everything", "BySentence", "Narrow", "Windowed"))])
def test_every_path_through_attention_equals_the_encodings_own_methods(choice, block):
    model = Transformer(settings_of("scale=tiny", choice, *block).model, 100).eval().requires_grad_(False)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    tokens, coords = torch.randint(100, (1, 150)), torch.arange(150)[None, :, None] // torch.tensor([40, 10, 1])
    later = torch.ones(150, 150).triu(1) > 0

    def reference(coords):
        """The states, logits and weights of each layer, by the definition."""
        named = {axis: coords[..., list(model.settings.axes).index(axis)] for axis in model.encoding().axes}
        added = model.encoding().embed(named)
        x = model.embedding(tokens) + (0 if added is None else added)
        for layer, block in enumerate(model.blocks):
            encoding, (q, k, v) = model.encoding(layer), block.project(normed := block.attention_norm(x))
            logits = encoding.logits(*encoding.rotate(q, k, normed, named), normed, named)
            hidden = later if encoding.mask(named) is None else later | ~encoding.mask(named)[:, None]
            attention = logits.masked_fill(hidden, -math.inf).softmax(-1)
            x = block.update(x, attention @ v)
            yield x, logits.tril(), attention

    def close(ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=1e-4)

    states, logits, attention = map(torch.cat, zip(*reference(coords), strict=True))
    assert attention[:, :, -1].max() > 2 / 150  # it is far from uniform
    close(torch.cat(list(model.residual_stream(tokens, coords))[1:]), states)
    cache = KVCache(keeps_logits=True)
    close(torch.cat([layer.exp() for layer in log_attention_by_layer(model, tokens, coords, 0, cache)]), attention)
    factors = ScoreFactors(cache.logits, model)
    close(sum(factors.parts().values()).tril(), logits)
    close(factors.log_attention(1, range(70, 73)).exp(), attention[1, :, 70:73, :73])

    edited = coords + torch.tensor([2, 1, 0]) * (torch.arange(150) >= 15)[:, None]
    states, _, attention = map(torch.cat, zip(*reference(edited), strict=True))
    cached = [layer.exp() for layer in log_attention_by_layer(model, tokens, edited, 15, cache)]
    close(torch.cat(cached), attention[:, :, 15:])
    continuation = after_prefix(model, tokens[0, :15], coords[0, :15])
    close(torch.cat(list(continuation(tokens[:, 15:], edited[:, 15:]))[1:]), states[:, 15:])


@pytest.mark.parametrize(
    ("choice", "traits"),
    [
        ("model=sentence_axial", Traits(("sentence", "token"), ("sentence", "token"), is_scalable=True)),
        ("model=learned", Traits((), ("token",), True)),
        ("model=sinusoidal", Traits((), ("token",), True)),
        ("model=nope", Traits()),
        (own("Everything"), Traits(("token",), ("token",), indexes_a_table=True, is_scalable=True)),
        (own("Penalty"), Traits(interpolates=False)),
    ],
)
def test_what_an_encoding_takes_is_found_by_trial(choice, traits):
    settings = settings_of("scale=tiny", choice).model
    assert find_traits(settings, None) == traits


@pytest.mark.parametrize("recipe", ["standard", "fast"])
def test_an_encoding_keeps_its_initialisation_and_gets_neither_weight_decay_nor_muon(recipe):
    settings = settings_of("scale=tiny", own("Everything"), f"recipe={recipe}")
    model, again, other = (Transformer(settings.model, 100, seed=seed) for seed in (1, 1, 2))
    first, second = model.positions
    assert first.table.eq(0.25).all() and first.first.weight.std() > 0.9
    assert torch.equal(first.gate.weight, again.positions[0].gate.weight)
    assert not any(torch.equal(first.gate.weight, each.gate.weight) for each in (second, other.positions[0]))
    groups = build_optimizer(model, settings.optim).param_groups
    assert set(model.positions.parameters()) < set(groups[-1]["params"]) and groups[-1]["weight_decay"] == 0
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))


def test_a_users_encoding_resumes_exactly_and_needs_permission_to_load(tiny, trained, tmp_path):
    options = own("Everything"), "+model.encoding.buckets=3", "steps=6", "model.context=64"
    settings = settings_of(*tiny, *options, f"run_root={tmp_path}", callbacks(stop_at(3)))
    assert [train(settings).status for _ in range(2)] == ["interrupted", "finished"]
    (folder,), straight = tmp_path.iterdir(), trained(*options)
    torch.testing.assert_close(weights(folder), weights(straight), atol=0, rtol=0)
    assert "Everything" in folder.name and weights(folder)["positions.1.table"].ne(0.25).sum() == 2 * 3
    for load in (hrope.load_run, lambda f, **allow: hrope.LanguageModel.load_from_checkpoint(f / "resume.pt", **allow)):
        with pytest.raises(hrope.HropeError, match="allow_code"):
            load(folder)
        assert torch.equal(load(folder, allow_code=True).model.positions[1].table, weights(folder)["positions.1.table"])
    run = hrope.load_run(folder, allow_code=True)
    assert list(run.scores(*run.encode("Bane tiso.\n\nKura."))) == ["content", "position"]
    assert run.generate("Bane", max_tokens=3).startswith("Bane")


def test_ddp_gives_the_same_weights(cli, tiny, trained, tmp_path):
    options = own("Everything"), "+model.encoding.dropout=0", "model.context=16"
    cli("train", *tiny, *options, "run_root=two", "trainer.devices=2").succeeded()
    torch.testing.assert_close(weights(*(tmp_path / "two").iterdir()), weights(trained(*options)), atol=2e-4, rtol=0)


def test_a_fixed_penalty_comes_back_as_the_depth_beside_its_matched_control(trained):
    runs = [trained(own("Penalty"), f"model={name}") for name in ("hierarchical", "random_axial")]
    table = analyze(runs, {"well": {"min_documents": 2}}, allow_code=True)
    assert values(table, "depth_within") == pytest.approx([-0.7, -0.7], abs=1e-4)
    (gap,) = table.query("quantity == 'gap_true'").itertuples()
    assert gap.value < -0.4 and "not matched" not in gap.note


def test_the_control_of_an_encoding_gets_random_labels_on_the_axis_that_it_reads(trained):
    real, control = (
        hrope.load_run(trained(own("BySentence"), "model.context=64", *model), allow_code=True)
        for model in ([], ["model=random_axial"])
    )
    ours, theirs = (next(window for window in run.windows() if window.start) for run in (real, control))
    assert torch.equal(ours.coords[:, 1], ours.true["sentence"] - ours.true["sentence"][0])
    assert not torch.equal(theirs.coords[:, 1], ours.coords[:, 1]) and theirs.coords[0, 1] == 0
    assert not control.sees("paragraph") and torch.equal(theirs.coords[:, 2], torch.arange(len(theirs.tokens)))
    assert manifest(real.folder)["parameters"] == manifest(control.folder)["parameters"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([own("Narrow"), "model=random_axial"], "no labels to replace"),
        ([own("Penalty"), "+model.encoding.sise=1"], "rejects its settings.*sise"),
        ([own("Penalty"), "model=alibi"], "an encoding of its own"),
        ([own("Penalty"), "model.axes.token.base=10"], "no effect on that encoding"),
        ([own("Peeks")], "later tokens"),
        ([own("Centred")], "angles that depend on later coordinates"),
        (["encoding=torch.nn.ReLU"], "no subclass of hrope.Encoding"),
        (["encoding=nowhere.Bias"], "Could not load"),
    ],
)
def test_an_encoding_that_cannot_be_used_gets_the_cause(tiny, overrides, message):
    with pytest.raises(hrope.HropeError, match=message):
        hrope.build(*tiny, "model.context=16", *overrides)


def test_a_compiled_step_has_the_eager_gradients(monkeypatch):
    """The tracer is what an encoding's code can upset; the kernels behind it are tested with the built-in one."""
    model, compile = Transformer(settings_of("scale=tiny", own("Everything")).model, 100), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *given, **options: compile(*given, **options, backend="aot_eager"))
    monkeypatch.setattr(
        Everything, "logits", lambda *a, inner=Everything.logits: inner(*a) * (a[4]["token"].max().item() > 0)
    )
    tokens, coords = torch.arange(20)[None], torch.arange(20)[None, :, None] // torch.tensor([8, 4, 1])
    found = []
    for compiled in (False, True):
        model.compile_training(compiled)
        torch.manual_seed(0)
        found.append(torch.autograd.grad(model.hidden(tokens, coords)[..., 0].sum(), model.positions[1].table))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(("context", "base"), [(256, 1e4), (8192, 5e5)])
def test_ntk_scaling_and_yarn_have_the_frequencies_and_the_sharpening_of_transformers(context, base):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    def theirs(kind, factor, **options):
        rope = {"rope_type": kind, "rope_theta": base, "factor": factor, "original_max_position_embeddings": context}
        config = LlamaConfig(
            hidden_size=64, num_attention_heads=1, max_position_embeddings=context, rope_parameters=rope
        )
        return ROPE_INIT_FUNCTIONS[kind](config, "cpu", **options)

    encoding = Rope(Shape(0, 1, 1, 64, 64, context), base)
    plain, coords = encoding.frequencies()["token"], {"token": torch.tensor([[3]])}
    for scaling, (frequencies, length) in {
        "ntk": theirs("dynamic", 1.0, seq_len=4 * context),
        "yarn": theirs("yarn", 4.0),
    }.items():
        with extend([encoding], scaling, 4, {"token": context}):
            torch.testing.assert_close(encoding.frequencies()["token"], frequencies, rtol=1e-5, atol=0)
            torch.testing.assert_close(encoding.rotation(coords).cos.flatten(), length * (3 * frequencies).cos())
    assert torch.equal(encoding.frequencies()["token"], plain) and encoding.rotation(coords).cos.max() <= 1


def test_every_analysis_measures_an_encoding_or_says_why_not_and_classes_can_be_compared(trained):
    choices = own("Everything"), own("BySentence"), "model=t5", "model=rope"
    runs = [trained(choice, "model.context=64") for choice in choices]
    chosen = {name: {} for name in NAMES} | {
        "dose": {"displacements": 3},
        "shuffle": {"permutations": 1},
        "length": {"factor": 2},
        "retrieval": {"factor": 1, "span": 8},
        "geometry": {"points": 12, "ladders": 2},
    }
    table = analyze(runs, chosen, allow_code=True, max_documents=3, compare="model", baseline="rope")
    skipped = table[table["status"] == "not_applicable"]
    assert (skipped["note"] != "").all() and len(table.groupby(["analysis", "model"])) >= 4 * (len(NAMES) - 2)
    assert set(skipped.query("analysis == 'geometry'")["model"]) == {"t5"}
    beyond = table[table["quantity"].str.fullmatch("loss_beyond(_interpolated|_ntk|_yarn)?")]
    measured = beyond.dropna(subset="value").groupby("model")["value"].nunique()
    assert measured.to_dict() == {"rope": 4, "t5": 1, "BySentence": 4, "Everything": 4}  # its table has room
    compared = table[table["quantity"].isin(["loss_gap", "loss_contrast"])]
    assert set(compared["variant"]) == {"", "t5", "Everything", "BySentence"}
    assert len(compared) == 6 and "not comparable" not in set(compared["verdict"])
    by_class = analyze(runs[:2], "loss", allow_code=True, max_documents=3, compare="encoding")
    assert by_class.query("quantity == 'loss_contrast'")[["variant", "verdict"]].to_numpy().tolist() == [
        ["Everything", "too little data"]
    ]
