"""The audit finds a planted fault of each kind, and passes honest encodings that look suspicious."""

import math
import random
import sys
from dataclasses import replace
from functools import lru_cache

import pytest
import torch
from torch import nn

import hrope
from hrope import Encoding, HropeError
from hrope.audit import require_sound
from hrope.cli import commands
from hrope.config import ModelSettings
from hrope.encodings import Alibi, Learned, Rope, Shape
from hrope.encodings.build import encoding_maker

SHAPE = Shape(layer=0, layers=1, heads=2, head_dim=8, width=16, context=48)


def planted(base=Encoding, state=None, term=None, axes=("paragraph", "token"), **methods):
    """An encoding with the attributes that `state(shape)` gives, whose logits add `term(self, q, k, x, coords)`."""

    def __init__(self, shape):
        base.__init__(self, shape)
        for name, value in (state(shape) if state else {}).items():
            setattr(self, name, value)

    if term:
        methods["logits"] = lambda s, q, k, x, c: base.logits(s, q, k, x, c) + term(s, q, k, x, c)
    return type("Planted", (base,), {"__init__": __init__, "axes": axes, **methods})


def by_key(values):
    """[batch, time] as a term of the logits."""
    return values[:, None, None, :]


def ahead(values):
    """Each token gets the next one's value."""
    return nn.functional.pad(values[:, 1:], (0, 1))


def peek(x):
    return by_key(ahead(x[..., 0]))


def distance(coords, axis="token"):
    return (coords[axis][:, None, :, None] - coords[axis][:, None, None, :]).float()


def gate(value, kind=nn.Parameter):
    return lambda shape: {"gate": kind(torch.tensor(value))}


def turn(values, angles):
    a, b = values.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


def along_heads(self, q, k, x, coords):
    angles = torch.arange(q.shape[1])[:, None, None] * 0.5 ** torch.arange(q.shape[-1] // 2)
    return turn(q, angles), turn(k, angles)


def chunk_means(self, q, k, x, coords):
    chunk = coords["token"] // 4
    return by_key(((chunk[:, :, None] == chunk[:, None, :]) * x[:, None, :, 0]).sum(-1) * (coords["token"] >= 28))


def running_mean(self, q, k, x, coords):
    term = by_key(x[..., 0]) * self.gate.clone()
    self.gate.lerp_(x.detach().mean(), 0.1)
    return term


def with_loss(loss):
    return planted(state=gate(1.0), rotate=lambda s, q, k, x, c: s.add_loss(loss(s, x)) or (q, k))


def stale(self, coords):
    return self.cache.setdefault(coords["paragraph"].shape, distance(coords, "paragraph"))


def counting(self, q, k, x, coords):
    self.step += 1
    return self.gate * distance(coords) / self.step


def only_float32(self, q, k, x, coords):
    assert x.dtype == torch.float32
    return by_key(self.map(x.float())[..., 0] + x.mean(1)[:, :1] * self.leak) * by_key(x[..., 1])


def solved(self, q, k, x, coords):
    w = nn.functional.normalize(x, dim=-1)
    return torch.linalg.solve_triangular((w @ w.mT).tril(-1), w @ w.mT, upper=False, unitriangular=True)[:, None]


def random_positions(self, coords):
    positions = coords["token"]
    if self.training:
        positions = torch.randperm(4 * self.shape.context)[: positions.shape[1]].sort().values.expand_as(positions)
    return self.rotary.rotation(positions[..., None])


@lru_cache
def ramp(time):
    return torch.arange(time).float().sqrt()


def convolution(padding):
    return planted(
        state=lambda shape: {"conv": nn.Conv1d(shape.width, 1, 3)},
        term=lambda s, q, k, x, c: s.conv(nn.functional.pad(x.mT, padding))[:, None],
    )


def adding(term, state=None):
    return planted(term=term, state=state)


LATER = "`logits` leaks from later tokens, through x"
FAULTY = {
    "next token": (adding(lambda s, q, k, x, c: peek(x)), LATER),
    "queries": (planted(rotate=lambda s, q, k, x, c: (q - q.mean(2, True), k)), "`rotate` leaks.*tokens, through q"),
    "softmax over all keys": (adding(lambda s, q, k, x, c: (q @ k.mT).softmax(-1)), "later tokens, through k"),
    "centred convolution": (convolution((1, 1)), LATER),
    "embed": (
        planted(embed=lambda s, c: ahead(c["paragraph"])[..., None].float().expand(-1, -1, s.shape.width)),
        "`embed` leaks from later coordinates, through paragraph",
    ),
    "embed and logits": (
        planted(
            embed=lambda s, c: ahead(c["paragraph"])[..., None] * torch.ones(16), term=lambda s, q, k, x, c: peek(x)
        ),
        f"(?s)2 faults.*`embed` leaks.*{LATER}",
    ),
    "bias": (
        planted(Rope, bias=lambda s, c: distance(c) / (1 + c["paragraph"][:, -1, None, None, None])),
        "`bias` leaks from later coordinates",
    ),
    "bias before logits": (
        planted(Rope, bias=lambda s, c: (1 + distance(c)) * by_key(ahead(c["paragraph"])), term=lambda *_: 0),
        ", `bias` leaks from later coordinates",
    ),
    "rotation": (
        planted(Rope, rotation=lambda s, c: s.rotary.rotation(ahead(c["paragraph"])[..., None]), term=lambda *_: 0),
        "`rotation` leaks from later coordinates",
    ),
    "batch": (adding(lambda s, q, k, x, c: by_key(x[..., 0].roll(1, 0))), "other examples of the batch, through x"),
    "batch size": (adding(lambda s, q, k, x, c: distance(c) / len(x)), "alone in the batch"),
    "zero parameter": (
        adding(lambda s, q, k, x, c: s.gate * peek(x), gate(0.0)),
        f"1 fault:\n.*{LATER}.*initial values",
    ),
    "negative only": (adding(lambda s, q, k, x, c: (-s.gate).relu() * peek(x), gate(0.0)), LATER),
    "saturated": (adding(lambda s, q, k, x, c: s.gate.sigmoid() * peek(x), gate(-200.0)), LATER),
    "zero buffer": (adding(lambda s, q, k, x, c: s.gate * peek(x), gate(0.0, nn.Buffer)), f"{LATER}.*buffers"),
    "late step": (adding(lambda s, q, k, x, c: (s.gate > 500) * peek(x), gate(0, nn.Buffer)), LATER),
    "training": (adding(lambda s, q, k, x, c: s.training * peek(x)), "Seen in training mode"),
    "evaluation": (adding(lambda s, q, k, x, c: (not s.training) * peek(x)), "Seen in evaluation mode"),
    "gradients": (adding(lambda s, q, k, x, c: q.requires_grad * peek(x)), LATER),
    "autocast": (adding(lambda s, q, k, x, c: torch.is_autocast_enabled("cpu") * peek(x)), f"{LATER}.*bf16"),
    "one head": (adding(lambda s, q, k, x, c: torch.tensor([0, 1])[:, None, None] * peek(x)), LATER),
    "one position": (adding(lambda s, q, k, x, c: by_key(c["token"] == 13) * peek(x)), LATER),
    "long windows": (adding(lambda s, q, k, x, c: (x.shape[1] > 40) * peek(x)), "windows of 48 tokens"),
    "late chunks": (adding(chunk_means), LATER),
    "argmax": (adding(lambda s, q, k, x, c: by_key(c["token"] == x[..., 0].argmax(1, True))), LATER),
    "tiny": (adding(lambda s, q, k, x, c: 1e-8 * peek(x.detach())), LATER),
    "tiny in float32": (adding(only_float32, lambda s: {"map": nn.Linear(s.width, 1), "leak": 1e-6}), LATER),
    "behind dropout": (adding(lambda s, q, k, x, c: nn.functional.dropout(peek(x))), LATER),
    "now and then": (adding(lambda s, q, k, x, c: (torch.rand(()) < 0.1) * peek(x)), LATER),
    "batch norm": (
        adding(lambda s, q, k, x, c: s.norm(x.mT)[:, :1, None], lambda s: {"norm": nn.BatchNorm1d(s.width)}),
        "(?s)raises ValueError.*other examples of the batch",
    ),
    "backward": (adding(lambda s, q, k, x, c: peek(x - x.detach())), "backward pass"),
    "backward at a key of little weight": (
        adding(lambda s, q, k, x, c: (peek(x - x.detach()) - 99) * (distance(c) == 0)),
        "backward pass",
    ),
    "parameter's gradient": (
        adding(lambda s, q, k, x, c: (s.gate - s.gate.detach()) * peek(x), gate(1.0)),
        "backward pass",
    ),
    "running mean": (adding(running_mean, gate(0.0, nn.Buffer)), "keeps state"),
    "stale cache": (planted(state=lambda shape: {"cache": {}}, bias=stale), "`bias` keeps state"),
    "stale cache of the class": (planted(cache={}, bias=stale), "keyed by shape"),
    "unseeded": (adding(lambda s, q, k, x, c: random.random() * distance(c)), "randomness"),
    "length": (planted(bias=lambda s, c: distance(c) / c["token"].shape[1]), "`bias` leaks the window's length"),
    "along the heads": (planted(rotate=along_heads), "`rotate` rotates along the heads' axis"),
    "shape": (planted(bias=lambda s, c: distance(c)[:, 0]), r"`bias` returns float32 of the shape \[7, 24, 24\]"),
    "integers": (planted(bias=lambda s, c: distance(c).long()), "`bias` returns int64"),
    "no pair": (planted(rotate=lambda s, q, k, x, c: q), "must return q and k"),
    "no result": (planted(logits=lambda s, q, k, x, c: None), "`logits` returns None"),
    "infinite": (planted(Rope, bias=lambda s, c: 1 / distance(c)), "`bias` gives a non-finite attention logit"),
    "no key left": (planted(bias=lambda s, c: distance(c).log()), "non-finite attention logit"),
    "overflow above the diagonal": (
        adding(lambda s, q, k, x, c: (-s.gate * distance(c)).exp(), gate(2.5)),
        "non-finite gradient for the parameter gate.*48 tokens",
    ),
    "in place": (planted(rotate=lambda s, q, k, x, c: (q.mul_(2), k)), "`rotate` changes its input q in place"),
    "coords in place": (adding(lambda s, q, k, x, c: by_key(c["token"].add_(1))), r"coords\['token'\] in place"),
    "undeclared": (planted(bias=lambda s, c: distance(c, "sentence")), "`bias` reads the axis 'sentence'"),
    "undeclared get": (planted(embed=lambda s, c: c.get("sentence")), "`embed` reads the axis 'sentence'"),
    "undeclared in": (adding(lambda s, q, k, x, c: "line" in c), "reads the axis 'line'"),
    "axes": (planted(axes="token"), "`axes` is 'token'"),
    "short table": (
        adding(lambda s, q, k, x, c: by_key(torch.zeros(40)[c["paragraph"]])),
        r"raises IndexError at .*test_audit.py:\d+",
    ),
    "one token": (adding(lambda s, q, k, x, c: 0 * x[0, 1, 0]), "windows of 1 token"),
    "mask that looks ahead": (
        planted(
            Rope, mask=lambda s, c: (ahead(c["paragraph"]) == c["paragraph"])[..., None] | (distance(c)[:, 0] == 0)
        ),
        "`mask` leaks from later coordinates, through paragraph",
    ),
    "mask by the length": (
        planted(Rope, mask=lambda s, c: distance(c)[:, 0] <= c["token"].shape[1] // 2),
        "`mask` leaks the window's length",
    ),
    "mask of floats": (planted(mask=lambda s, c: distance(c)[:, 0]), "`mask` returns float32.*must return booleans"),
    "mask that hides all": (planted(Rope, mask=lambda s, c: distance(c)[:, 0] > 0), "`mask` gives a non-finite"),
    "added loss of the batch": (with_loss(lambda s, x: (s.gate * x.mean() - 1).square()), "which examples share"),
    "summed added loss": (with_loss(lambda s, x: (s.gate + x).square().sum()), "`add_loss` gets a value that depends"),
    "infinite added loss": (with_loss(lambda s, x: s.gate + math.inf), "`add_loss` gets a value that is not finite"),
    "added loss without a slope": (with_loss(lambda s, x: (s.gate - 1).sqrt()), "non-finite gradient"),
    "added loss of no tensor": (with_loss(lambda s, x: 0.5), "`add_loss` or `log` raises"),
    "constructor": (planted(state=lambda shape: 1 / 0), r"`__init__` raises ZeroDivisionError at .*test_audit.py"),
}
HONEST = {
    "dropout": adding(lambda s, q, k, x, c: nn.functional.dropout(by_key(x[..., 0]), 0.5, s.training)),
    "random positions": planted(Rope, rotation=random_positions),
    "causal convolution": convolution((2, 0)),
    "cumulative sum": adding(lambda s, q, k, x, c: by_key(x[..., 0].sigmoid().log().cumsum(1))),
    "sum from the end": adding(lambda s, q, k, x, c: by_key(x[..., 0].float().flip(1).cumsum(1).flip(1))),
    "triangular solve": adding(solved),
    "sliding window": planted(bias=lambda s, c: torch.where(distance(c, "paragraph") > 1, -math.inf, 0.0)),
    "NaN above the diagonal": planted(bias=lambda s, c: distance(c).sqrt()),
    "row constant": adding(lambda s, q, k, x, c: -(q @ k.mT).amax(-1, True)),
    "row constant that overflows": adding(
        lambda s, q, k, x, c: (s.gate * q @ k.mT / 8).exp().sum(-1, True).log(), gate(1.0)
    ),
    "common rotation": planted(rotate=lambda s, q, k, x, c: tuple(turn(v, q.mean((2, 3), True)) for v in (q, k))),
    "wider": planted(rotate=lambda s, q, k, x, c: (torch.cat([q, q.sin()], -1), torch.cat([k, k.cos()], -1))),
    "mask and index buffers": adding(
        lambda s, q, k, x, c: by_key(x[..., 0] @ s.mask[: x.shape[1], : x.shape[1]].T + s.index[c["token"]]),
        lambda s: {"mask": nn.Buffer(torch.ones(s.context, s.context).tril()), "index": nn.Buffer(torch.arange(48))},
    ),
    "mask of documents": planted(
        Rope, axes=("document", "token"), mask=lambda s, c: distance(c, "document")[:, 0] == 0
    ),
    "added loss that predicts": with_loss(lambda s, x: (s.gate * x[..., 0] - ahead(x[..., 1])).square()),
    "step counter": adding(counting, lambda s: gate(0.0)(s) | {"step": 0}),
    "cached table": adding(lambda s, q, k, x, c: ramp(x.shape[1]) + x.mean()),
    "only float32": adding(only_float32, lambda s: {"map": nn.Linear(s.width, 1), "leak": 0.0}),
    "positive parameter": adding(lambda s, q, k, x, c: s.gate.log() * distance(c), gate(2.0)),
}


@pytest.mark.parametrize("case", FAULTY)
def test_a_planted_fault_is_named(case):
    cls, message = FAULTY[case]
    with pytest.raises(HropeError, match=message):
        require_sound(cls, SHAPE, case)


@pytest.mark.parametrize("case", HONEST)
def test_an_honest_encoding_passes_and_leaves_the_random_state(case):
    before = torch.get_rng_state()
    require_sound(HONEST[case], SHAPE, case)
    assert torch.get_rng_state().equal(before)
    assert torch.get_default_dtype() == torch.float32


def test_a_fault_of_one_layer_is_reported_for_that_layer_alone():
    cls = adding(lambda s, q, k, x, c: (s.shape.layer == 1) * peek(x))
    with pytest.raises(HropeError, match=f"Planted has 1 fault:\n- In layer 1, {LATER}"):
        hrope.check_encoding(cls, replace(SHAPE, layers=3, context=8))


def test_a_leak_at_one_late_position_is_found_and_two_faults_are_both_named():
    with pytest.raises(HropeError, match=LATER):
        hrope.check_encoding(adding(lambda s, q, k, x, c: by_key(c["token"] == 36) * peek(x)), SHAPE)
    with pytest.raises(HropeError, match=f"(?s)2 faults.*input x in place.*{LATER}"):
        hrope.check_encoding(adding(lambda s, q, k, x, c: peek(x.mul_(2))), SHAPE)


def test_the_report_finds_idle_parameters_and_absolute_positions():
    class Absolute(Learned):
        axes, shared = ("paragraph", "token"), False

        def __init__(self, shape, buckets):
            super().__init__(shape)
            self.outer, self.inner = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(buckets))

        def bias(self, coords):
            return self.outer * self.inner[distance(coords, "paragraph").long().clamp(0, len(self.inner) - 1)]

    report = hrope.check_encoding(Absolute, replace(SHAPE, layers=2), buckets=5)
    assert report.parameters == 2 * (48 * 16 + 1 + 5)
    assert report.without_gradient == {"table": [1]}
    assert report.shift_invariant == {"paragraph": True, "token": False}
    assert report.cost.saved_bytes > report.rope_cost.saved_bytes > 0
    assert 0 < report.rope_cost.bf16_error < 0.05
    assert "table (layer 1)" in str(report)


def test_a_parameter_that_only_the_added_loss_trains_is_not_idle():
    assert not hrope.check_encoding(HONEST["added loss that predicts"], SHAPE).without_gradient


def test_only_a_class_can_be_checked():
    with pytest.raises(HropeError, match="an instance of Alibi"):
        hrope.check_encoding(Alibi(SHAPE))


BUILT_IN = {name: cls for name, cls in vars(hrope.encodings).items() if hasattr(cls, "axes")}
BUILT_IN["Axial"] = encoding_maker(ModelSettings(heads=2, width=16))


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_encoding_is_sound(name):
    require_sound(BUILT_IN[name], replace(SHAPE, layers=2, context=16), name)


SMALL = ["scale=tiny", "model.layers=1", "model.context=16"]
IDEAS = """import hrope
class Scaled(hrope.Encoding):
    def __init__(self, shape, ahead=0):
        super().__init__(shape)
        self.ahead = int(ahead)
    def rotate(self, q, k, x, coords):
        return q, k.roll(-self.ahead, 2)
"""


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["nope"], 0, "nope: no fault found"),
        (["audited.Scaled", "+model.encoding.ahead=1"], 1, "`rotate` leaks from later tokens, through k"),
        (["audited.Scaled", "+model.encoding.ahead=far"], 1, "audited.py:5: invalid literal"),
        (["audited.Missing"], 1, "Could not load"),
        (["unimportable.Scaled"], 1, "unimportable.py:2: name 'torch' is not defined"),
        (["audited.py"], 1, "Name the class"),
        (["coep"], 1, "Unknown model"),
        ([], 1, "Name an encoding"),
    ],
)
def test_the_command(arguments, code, said, tmp_path, monkeypatch, capsys, caplog):
    (tmp_path / "audited.py").write_text(IDEAS)
    (tmp_path / "unimportable.py").write_text("import hrope\ntorch.zeros(1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["hrope-check", *arguments, *SMALL])
    with pytest.raises(SystemExit) as stop:
        commands.check()
    assert stop.value.code == code
    assert said in "".join(capsys.readouterr()) + caplog.text
