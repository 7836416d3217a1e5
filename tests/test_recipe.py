"""`recipe=fast`, and saving by the clock."""

import copy
from pathlib import Path

import pytest
import torch

import hrope
from helpers import analyze, callbacks, manifest, metrics, settings_of, stop_at, weights
from hrope.model.kernels import SquaredRelu
from hrope.model.transformer import Transformer
from hrope.training import recorder
from hrope.training.job import train
from hrope.training.optimizer import HAS_AMX, build_optimizer, learning_rate, orthogonalise

FAST = ["recipe=fast", "steps=8", "optim.warmup_steps=2", "model.context=64"]


@pytest.mark.parametrize("shape", [(3, 16, 48), (2, 48, 16)])
@pytest.mark.parametrize(("in_bfloat16", "tolerance"), [(False, 1e-4), (True, 0.03)])
def test_an_update_keeps_its_singular_vectors_and_gets_singular_values_near_one(
    shape, in_bfloat16, tolerance, monkeypatch
):
    monkeypatch.setattr("hrope.training.optimizer.HAS_AMX", in_bfloat16)
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 100
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ orthogonalise(matrices, 5) @ right.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(in_their_basis, values.diag_embed(), atol=tolerance, rtol=0)
    assert values.min() > 0.65 and values.max() < 1.25


def test_the_optimiser_equals_torchs_muon_on_the_blocks_and_adamw_on_the_rest():
    settings = settings_of("scale=tiny", *FAST, "model=learned", "optim.muon.rate=2", "optim.muon.adamw_rate=3")
    ours, own = Transformer(settings.model, 64), settings.optim.muon
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    blocks = [p for p in theirs.blocks.parameters() if p.ndim == 2]
    tables = [p for name, p in theirs.named_parameters() if p.ndim == 2 and not name.startswith("blocks")]
    groups = [{"params": tables}, {"params": [p for p in theirs.parameters() if p.ndim == 1], "weight_decay": 0}]
    optimizers = [
        build_optimizer(ours, settings.optim),
        torch.optim.Muon(blocks, 0.01, 0.1, own.momentum, ns_steps=own.iterations, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, 0.015, (0.9, 0.95), weight_decay=0.1),
    ]
    torch.manual_seed(0)
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert len(tables) == 2
    for name, expected in theirs.state_dict().items():
        error = (ours.state_dict()[name] - expected).norm() / (expected - start[name]).norm()
        assert error < (0.04 if any(p is theirs.get_parameter(name) for p in blocks) else 1e-5), name  # theirs is bf16


def test_the_rate_rises_stays_and_falls():
    shape = "optim.lr=1", "optim.warmup_steps=2", "optim.stable_fraction=0.5", "optim.final_lr_fraction=0"
    optim = settings_of("recipe=fast", *shape).optim
    rates = [learning_rate(step, 10, optim, optim.lr) for step in range(1, 11)]
    assert rates == [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]


def test_it_resumes_to_the_same_bits_and_two_processes_match_one(cli, tiny, trained, tmp_path):
    rounding = 3e-3 if HAS_AMX else 1e-3
    settings = settings_of(*tiny, *FAST, f"run_root={tmp_path}/stopped", callbacks(stop_at(3)))
    assert train(settings).exit_code == 143
    torch.testing.assert_close(weights(Path(train(settings).detail)), weights(trained(*FAST)), atol=0, rtol=0)
    cli("train", *tiny, *FAST, "trainer.devices=2", "checkpoint_every=null", "log_every=2").succeeded()
    torch.testing.assert_close(weights(*cli.runs()), weights(trained(*FAST)), atol=rounding, rtol=0)


def test_it_is_a_run_of_its_own_that_learns_sooner_and_can_be_compared(trained):
    folders = [
        trained(f"recipe={name}", "steps=20", "model.context=128", f"seed={n}")
        for name in ("standard", "fast")
        for n in (0, 1)
    ]
    assert "-tiny-seed0-" in folders[0].name and "-tiny-fast-seed0-" in folders[2].name
    (row,) = analyze(folders, "loss", compare="recipe").query("quantity == 'loss_contrast'").itertuples()
    assert (row.variant, row.baseline, row.model, row.note) == ("fast", "standard", "hierarchical [recipe=fast]", "")
    assert row.value < 0


def test_another_optimiser_is_refused_beside_muon():
    with pytest.raises(hrope.HropeError, match="would replace Muon"):
        hrope.build("recipe=fast", "+optim._target_=torch.optim.SGD")


@pytest.mark.parametrize(("seconds", "saves"), [(0, [1, 2, 4, 6]), (300, [6])])
def test_without_a_number_of_steps_the_clock_decides_when_to_save(tiny, tmp_path, monkeypatch, seconds, saves):
    steps, publish = [], recorder.Recorder.publish
    monkeypatch.setattr(recorder, "_SECONDS_BETWEEN_SAVES", seconds)
    monkeypatch.setattr(recorder.Recorder, "publish", lambda self, *a: steps.append(a[0].step) or publish(self, *a))
    options = "steps=6", "log_every=2", "validate_every=2", "checkpoint_every=null", f"run_root={tmp_path}"
    folder = Path(train(settings_of(*tiny, *options)).detail)
    assert steps == saves and manifest(folder)["status"] == "finished"
    assert hrope.load_run(folder, "best").step == metrics(folder).set_index("step")["val_loss"].idxmin()


def test_the_squared_relu_has_autograds_gradient():
    x = torch.randn(50, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.equal(SquaredRelu()(x), x.clamp(min=0) ** 2)
    assert torch.autograd.gradcheck(SquaredRelu(), x)
