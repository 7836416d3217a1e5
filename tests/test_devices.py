"""What hrope does on a GPU, tried on mock devices."""

import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import hrope
from benchmarks import gpu_check
from helpers import callbacks, logged_step, manifest, metrics, settings_of, stop_at, wait_for, weights
from hrope.analyses import NAMES
from hrope.config import TrainSettings
from hrope.encodings import pope
from hrope.evaluation import attention
from hrope.evaluation.cost import training_bytes
from hrope.model.transformer import Transformer
from hrope.training.hardware import choose_hardware, fits_in_memory, micro_batch_size, peak_flops
from hrope.training.job import train
from hrope.training.plan import Outcome
from mock_gpu import mock_gpu
from tiny_models import llama2_tokenizer, save_model

PROBED = ["model=random_axial", "probe_documents=4", "steps=6", "validate_every=3", "log_every=1", "batch_size=2"]
LEARNED = ["step", "train_loss", "grad_norm", "val_loss", "well_u_min", "well_depth_within", "well_depth_true"]
T4 = {"name": "Tesla T4", "capability": (7, 5), "memory": 16e9}
EVERY_ANALYSIS = {name: {} for name in NAMES} | {
    "well": {"min_pairs": 5, "min_documents": 2},
    "dose": {"displacements": 3},
    "shuffle": {"permutations": 1},
    "length": {"factor": 1},
    "retrieval": {"factor": 0.5, "span": 8},
    "geometry": {"points": 12, "ladders": 2},
}


pytestmark = pytest.mark.usefixtures("messages")


def train_in(root, *overrides):
    """With a stop and a resume in the middle."""
    settings = settings_of(*overrides, f"run_root={root}", callbacks(stop_at(4)))
    assert train(settings).exit_code == 143
    return Path(train(settings).detail)


def analyses_on(device, folders, place):
    for folder in folders:
        shutil.copytree(folder, place / folder.name)
    table = hrope.analyze(place, EVERY_ANALYSIS, device=device, max_documents=4, bootstrap_draws=10, workers=1)
    # Geometry's fits amplify rounding without bound; what it measures on the device is kept.
    measured = table["quantity"].isin(["norm", "relative_norm", "agreement", "design_spectrum"])
    return table[(table["analysis"] != "geometry") | measured].reset_index(drop=True)


def check_training_against_the_cpu(kind, tiny, tmp_path):
    with mock_gpu(kind) as gpu:
        folder = train_in(tmp_path / "gpu", *tiny, *PROBED)
    assert gpu.operations

    reference = Path(train(settings_of(*tiny, *PROBED, f"run_root={tmp_path}/cpu")).detail)
    half = kind == "cuda"
    assert manifest(folder)["precision"] == ("bf16-mixed" if half else "32-true")
    assert manifest(folder)["status"] == "finished"
    untrained = hrope.load_run(reference, checkpoint=0).model.state_dict()
    for name, expected in weights(reference).items():  # against how far training has moved each tensor
        error = (weights(folder)[name] - expected).norm() / (expected - untrained[name]).norm()
        assert error < (0.2 if half else 0.01), name
    assert metrics(folder)["well_u_min"].count() == metrics(folder)["well_depth_within"].count() == 2
    np.testing.assert_allclose(metrics(folder)[LEARNED], metrics(reference)[LEARNED], atol=0.02 if half else 1e-4)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_default_training_and_a_resume_match_the_cpu(kind, tiny, tmp_path, messages):
    check_training_against_the_cpu(kind, tiny, tmp_path)
    assert ("Training eagerly" in messages.text) == (kind == "cuda")  # the mock has no compiler


def test_a_device_on_which_one_matrix_does_not_learn_fails_that_test(tiny, tmp_path, monkeypatch):
    step = torch.optim.AdamW.step

    def without_one_gradient(optimizer, closure):
        loss = closure()
        if not (matrix := optimizer.param_groups[0]["params"][-4]).is_cpu:
            matrix.grad = None
        step(optimizer)
        return loss

    monkeypatch.setattr(torch.optim.AdamW, "step", without_one_gradient)
    with pytest.raises(AssertionError, match=r"blocks\.1\."):
        check_training_against_the_cpu("cuda", tiny, tmp_path)


def test_every_analysis_matches_the_cpu(sharp, tmp_path):
    folders = [sharp(f"model={model}") for model in ("hierarchical", "learned", "alibi")]
    expected = analyses_on("cpu", folders, tmp_path / "cpu")
    for kind in ("cuda", "mps"):
        with mock_gpu(kind) as gpu:
            table = analyses_on("auto", folders, tmp_path / kind)
        assert gpu.operations
        assert set(table.dropna(subset="value")["analysis"]) == set(NAMES) - {"task"}  # see test_tasks.py
        assert gpu_check.largest_difference(table, expected) < 1e-3


@pytest.mark.parametrize(
    ("kind", "name", "fault", "message"),
    [
        ("mps", "summing_device", lambda device: device, "float64"),
        ("cuda", "_pairs", lambda context, device: torch.tril_indices(context, context, -1).int(), "mixes"),
    ],
)
def test_a_planted_device_fault_fails_that_test(kind, name, fault, message, sharp, tmp_path, monkeypatch):
    monkeypatch.setattr(f"hrope.analyses.well.fits.{name}", fault)
    folder = sharp("model=hierarchical")
    with mock_gpu(kind), pytest.raises((TypeError, RuntimeError), match=message):
        analyses_on("auto", [folder], tmp_path / kind)


def enter_cuda():
    global _gpu  # it must not be collected
    _gpu = mock_gpu("cuda")
    _gpu.__enter__()


def test_on_cuda_a_sigterm_to_the_whole_process_group_saves(cli, tiny, tmp_path):
    command = cli("train", *tiny, "steps=100000", "validate_every=1000", "log_every=1", before=enter_cuda)
    wait_for(lambda: logged_step(tmp_path) > 1)
    assert len(command.living()) > 1  # the loader has a worker
    os.killpg(command.pid, signal.SIGTERM)
    assert command.code == 143, command.output
    assert manifest(*cli.runs())["status"] == "interrupted" and hrope.load_run(*cli.runs()).step > 1
    wait_for(lambda: not command.living(), 30)


def test_deterministic_training_can_probe_the_well_on_cuda(tiny, tmp_path):
    settings = settings_of(*tiny, "probe_documents=4", "+trainer.deterministic=true", f"run_root={tmp_path}")
    try:
        with mock_gpu("cuda"):
            assert metrics(Path(train(settings).detail))["well_u_min"].count() == 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_t4_trains_in_float16_and_clips_the_true_gradient(tiny, trained, tmp_path):
    options = "steps=6", "log_every=1", "optim.clip=0.1", "micro_batch_size=2", "model.context=16", "validate_every=3"
    with mock_gpu("cuda", **T4):
        folder = train_in(tmp_path, *tiny, *options)
    assert manifest(folder)["precision"] == "16-mixed"
    columns = ["train_loss", "grad_norm", "val_loss"]
    np.testing.assert_allclose(metrics(folder)[columns], metrics(trained(*options))[columns], rtol=0.01)


@pytest.mark.parametrize(("overflows", "status"), [(2, "finished"), (1000, "failed")])
def test_float16_skips_an_overflowing_step_but_not_all_of_them(tiny, tmp_path, monkeypatch, overflows, status):
    loss, calls = Transformer.loss, iter(range(10_000))

    def overflowing(model, *batch):
        result = loss(model, *batch)
        if result.requires_grad and next(calls) < overflows:
            result.register_hook(lambda gradient: gradient * torch.inf)
        return result

    monkeypatch.setattr(Transformer, "loss", overflowing)
    options = "trainer.precision=16", "steps=20", "validate_every=20", "model.context=16", f"run_root={tmp_path}"
    try:
        train(settings_of(*tiny, *options))
    except hrope.HropeError as error:
        assert "no longer finite" in str(error)
    (folder,) = tmp_path.iterdir()
    assert (manifest(folder)["status"], manifest(folder)["precision"]) == (status, "16-mixed")
    assert metrics(folder)["grad_norm"].max() < 10 or status == "failed"


def test_at_the_compilers_limit_auto_trains_eagerly_and_true_says_what_to_do(tiny, trained, messages):
    """The real compiler, with the limit on its variants of one function already reached."""
    import pytorch_lightning as pl

    module, data = hrope.build(*(option for option in tiny if option.startswith(("scale", "corpus", "steps"))))
    module.compiled = True
    trainer = pl.Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
    with torch._dynamo.config.patch(recompile_limit=0), pytest.raises(hrope.HropeError, match=r"Limit.*compile=false"):
        trainer.fit(module, data)


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "auto", 989.4e12),
        ("NVIDIA L40S", "auto", 362e12),
        ("NVIDIA L4", "auto", 121e12),
        ("NVIDIA L4", "32-true", "measured"),
        ("NVIDIA RTX A4000", "auto", "measured"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "auto", "measured"),
    ],
)
def test_mfu_is_a_share_of_this_gpus_own_peak(name, precision, peak):
    with mock_gpu("cuda", name):
        found = peak_flops(choose_hardware(settings_of(f"trainer.precision={precision}")))
    assert found == (1e12 if peak == "measured" else peak)


@pytest.mark.parametrize(("scale", "memory", "fits"), [("125m", 16e9, True), ("1b", 80e9, True), ("1b", 24e9, False)])
def test_the_large_scales_recompute_only_what_would_not_fit(scale, memory, fits):
    settings = settings_of(f"scale={scale}")
    with mock_gpu("cuda", memory=memory):
        size = training_bytes(
            settings.model,
            50_257,
            micro_batch_size(settings, choose_hardware(settings), 50_257),
            "bf16-mixed",
        )
        assert settings.activation_checkpointing == "auto" and fits_in_memory(size, torch.device("cuda")) == fits


@pytest.mark.parametrize(("memory", "recomputes"), [(80e9, False), (1e6, True)])
def test_auto_recomputation_reaches_the_model(tiny, tmp_path, monkeypatch, memory, recomputes):
    calls = []
    monkeypatch.setattr("hrope.model.transformer.checkpoint", lambda block, *a, **_: calls.append(1) or block(*a))
    with mock_gpu("cuda", memory=memory):
        train(settings_of(*tiny, "steps=1", "activation_checkpointing=auto", f"run_root={tmp_path}"))
    assert bool(calls) == recomputes


def test_gpu_check_at_a_tiny_size(tiny, capsys):
    assert gpu_check.main(tiny, 8) == 0 and "no GPU" in capsys.readouterr().out
    with mock_gpu("cuda"):
        code = gpu_check.main([*tiny, "model.context=128", "batch_size=2", "validate_every=8"], 8)
    table = capsys.readouterr().out
    assert code == 0 and table.count(" ok ") == 11 and table.count("%") == 8 and "H100" in table, table


def test_gpu_check_notices_a_graft_in_half_precision(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(TrainSettings, "precision", "auto")
    with mock_gpu("cuda"):
        (check,) = gpu_check.run_checks(tmp_path, [*tiny, "model.context=128"], 2, only="graft")
    assert not check.passed and check.detail.startswith("bf16-mixed"), check


def test_a_graft_that_once_got_half_precision_by_default_is_not_reused(tiny, tmp_path, monkeypatch):
    base = save_model(tmp_path / "base", "gpt_neox", llama2_tokenizer(), eos_token_id=2)
    options = *tiny, f"graft={base}", "corpus.max_tokens=2000", "steps=1", f"run_root={tmp_path}/runs"
    with mock_gpu("cuda"):
        with monkeypatch.context() as patch:
            patch.setattr(TrainSettings, "precision", "auto")
            old = train(settings_of(*options)).detail
        new = train(settings_of(*options)).detail
        assert [manifest(Path(folder))["precision"] for folder in (old, new)] == ["bf16-mixed", "32-true"]
        assert train(settings_of(*options)) == Outcome("skipped", new)
        assert train(settings_of(*options, "trainer.precision=bf16-mixed")) == Outcome("skipped", old)


def test_the_chosen_gpu_is_the_one_that_is_named_and_timed(monkeypatch):
    chosen = []
    with mock_gpu("cuda"), monkeypatch.context() as patch:
        patch.setattr("torch.cuda.device_count", lambda: 3)
        patch.setattr("torch.cuda.set_device", chosen.append)
        patch.setattr("torch.cuda.get_device_name", lambda device=None: f"Card {device.index if device else 0}")
        patch.setattr("hrope.training.hardware.matmul_flops", lambda device, _: 10 + device.index)
        hardware = choose_hardware(settings_of("trainer.devices=[2]"))
        assert (hardware.name, peak_flops(hardware), chosen) == ("Card 2", 12, [2])
        with pytest.raises(hrope.HropeError, match="needs more GPUs"):
            choose_hardware(settings_of("trainer.devices=[3]"))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_half_precision_is_refused_on_an_apple_gpu_whose_attention_would_see_later_tokens(precision, monkeypatch):
    settings = settings_of(f"trainer.precision={precision}")
    with mock_gpu("mps"):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
        assert choose_hardware(settings).precision == precision
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
        assert choose_hardware(settings_of()).precision == "32-true"
        with pytest.raises(hrope.HropeError, match="sees later tokens"):
            choose_hardware(settings)


def test_a_spawned_loader_maps_the_corpus_instead_of_getting_a_copy(tiny):
    _, data = hrope.build(*tiny)
    sent = pickle.dumps(data)
    assert len(sent) < data.store.split("validation").stream.tokens.nbytes / 5
    torch.testing.assert_close(pickle.loads(sent).training[3], data.training[3])


def test_gpu_check_notices_a_device_that_computes_wrongly(tiny, tmp_path, monkeypatch):
    log_mean = attention.log_mean_attention

    def wrong_on_the_device(layers):
        return log_mean(layer * (1 if layer.is_cpu else 2) for layer in layers)

    monkeypatch.setattr(attention, "log_mean_attention", wrong_on_the_device)
    with mock_gpu("mps"):
        checks = gpu_check.run_checks(tmp_path, [*tiny, "model.context=128", "batch_size=2"], 2)
        assert [next(checks).passed, next(checks).passed] == [True, False]


def test_no_operation_gets_an_input_that_apples_gpu_may_scramble(tiny, tmp_path, monkeypatch):
    seen = []

    def watched(function, is_safe):
        def call(x, *arguments, **options):
            seen.append(is_safe(x, options))
            return function(x, *arguments, **options)

        return call

    for name in ("softmax", "log_softmax"):
        monkeypatch.setattr(torch, name, watched(getattr(torch, name), lambda x, o: x.is_cpu or o.get("out") is None))
    monkeypatch.setattr(pope, "softplus", watched(pope.softplus, lambda x, _: x.is_contiguous()))
    with mock_gpu("mps"):
        train(settings_of(*tiny, "model=pope", f"run_root={tmp_path}"))
    assert seen and all(seen)


def test_masks_and_tables_that_run_out_give_the_cpus_results(trained, tmp_path):
    own = ("encoding=test_masks.Planted", "+model.encoding.window=30"), ("encoding=test_reach.Short",)
    chosen = {name: EVERY_ANALYSIS[name] for name in ("well", "dose", "interventions", "heads")} | {"length": {}}
    folders = [trained(*each, "model.context=64") for each in own]

    def analysed_on(device):
        for folder in folders:
            shutil.copytree(folder, tmp_path / device / folder.name, ignore=shutil.ignore_patterns("measurements"))
        few = {"max_documents": 3, "bootstrap_draws": 0, "workers": 1, "allow_code": True}
        return hrope.analyze(tmp_path / device, chosen, device=device, **few)

    expected = analysed_on("cpu")
    assert "no positions" in " ".join(expected["note"])
    for kind in ("cuda", "mps"):
        with mock_gpu(kind):
            assert gpu_check.largest_difference(analysed_on(kind), expected) < 1e-3
