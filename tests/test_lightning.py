"""Lightning's habits: callbacks, optimisers and loggers by config, and a Trainer of one's own."""

import logging
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.nn import functional

import hrope
from data_modules.datamodule import BatchPlan, CorpusDataModule
from helpers import analyze, callbacks, manifest, metrics, settings_of, stop_at, weights
from hrope.model.transformer import Transformer
from hrope.training.job import train
from hrope.training.plan import plan_job

DROPOUT = ["model=random_axial", "model.dropout=0.1", "steps=6", "micro_batch_size=2", "model.context=32"]
# No validation can improve on the first by 100, so this stops at the third.
EARLY = "EarlyStopping,monitor:val_loss,patience:2,min_delta:100"


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def own_trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**quiet | {"accelerator": "cpu", "max_epochs": 1} | options)


def test_early_stopping_finishes_a_run_of_its_own_at_that_step_also_across_a_resume(tiny, trained, tmp_path):
    options = "steps=20", "validate_every=2", "snapshots=[6]", "micro_batch_size=2", "model.context=64"
    settings = settings_of(*tiny, *options, f"run_root={tmp_path}", callbacks(EARLY, stop_at(4)))
    assert [train(settings).status for _ in range(3)] == ["interrupted", "finished", "skipped"]
    (folder,), whole = tmp_path.iterdir(), trained(*options)
    assert (manifest(folder)["step"], metrics(folder)["step"].tolist()) == (6, [1, 2, 4, 6])
    same(weights(folder), weights(whole / "snapshots", "step-6"))

    (folder / "last.safetensors").unlink()
    assert train(settings).status == "finished" and hrope.load_run(folder).step == 6
    rows = analyze([folder, whole], "loss").query("quantity == 'loss'")  # they are not pooled as two seeds
    assert sorted(rows["step"]) == [6, 20] and rows["model"].str.contains("EarlyStopping").sum() == 1


def test_callbacks_that_only_watch_leave_the_run_as_it_is(tiny, trained, tmp_path):
    options = "steps=6", "validate_every=2", "log_every=2", "micro_batch_size=2", "model.context=32"
    watching = callbacks("LearningRateMonitor", "ModelCheckpoint,monitor:val_loss,save_top_k:2", "TQDMProgressBar")
    sanity = "+trainer.num_sanity_val_steps=1"
    folder = Path(train(settings_of(*tiny, *options, watching, sanity, f"run_root={tmp_path}")).detail)
    assert folder.name == trained(*options).name
    same(weights(folder), weights(trained(*options)))
    rows = metrics(folder)
    assert rows["step"].tolist() == [1, 2, 4, 6] and rows["lr-AdamW/pg1"][1:].equals(rows["learning_rate"][1:])
    kept = sorted(folder.glob("checkpoints/*.ckpt"))
    assert [path.name for path in kept] == ["epoch=0-step=4.ckpt", "epoch=0-step=6.ckpt"]
    for path in (kept[-1], folder / "resume.pt"):
        same(hrope.LanguageModel.load_from_checkpoint(path).model.state_dict(), weights(folder))


def test_a_users_callback_logs_at_the_right_step_and_its_source_is_part_of_the_run(cli, tiny, tmp_path):
    code = """import pytorch_lightning as pl
class Mine(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.log("updates", float(trainer.global_step))
        trainer.should_stop |= trainer.global_step == {last}
"""
    for last in (3, 1):  # it asks in the middle of a step, which is completed first
        (tmp_path / "mine.py").write_text(code.format(last=last) + "#" * last)
        cli("train", *tiny, "steps=9", "log_every=1", "micro_batch_size=2", callbacks("mine.Mine")).succeeded()
    assert sorted(manifest(folder)["step"] for folder in cli.runs()) == [1, 3]
    for folder in cli.runs():
        assert metrics(folder)["updates"].tolist() == metrics(folder)["step"].tolist()
        assert manifest(folder)["status"] == "finished" and metrics(folder)["val_loss"].notna().iloc[-1]


def test_max_time_interrupts_each_start_and_changes_no_bit(tiny, trained, tmp_path):
    settings = settings_of(*tiny, *DROPOUT, "+trainer.max_time={milliseconds:1}", f"run_root={tmp_path}")
    assert [train(settings).status for _ in range(6)] == ["interrupted"] * 5 + ["finished"]
    (folder,) = tmp_path.iterdir()
    same(weights(folder), weights(trained(*DROPOUT)))
    assert metrics(folder)["step"].tolist() == metrics(trained(*DROPOUT))["step"].tolist()


@pytest.mark.parametrize(
    ("schedule", "factors"), [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 0.7, 0.4, 0.1])]
)
def test_sgd_under_each_schedule_equals_a_plain_loop_across_a_resume(tiny, tmp_path, schedule, factors):
    options = "+optim._target_=torch.optim.SGD", "+optim.momentum=0.9", "optim.lr=0.5", "optim.warmup_steps=2"
    more = f"optim.schedule={schedule}", "steps=5", "optim.clip=null", f"run_root={tmp_path}", callbacks(stop_at(3))
    settings = settings_of(*tiny, *options, *more)
    assert [train(settings).status for _ in range(2)] == ["interrupted", "finished"]
    job = plan_job(settings)
    model = Transformer(settings.model, 512)
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (2, 1)]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    labeller = hrope.load_run(job.folder).labeller
    batches = CorpusDataModule(job.store, labeller, BatchPlan(0, 256, 4, 4, 5), None).training
    for step, factor in enumerate(factors):
        tokens, coords, targets = batches[step]
        optimizer.zero_grad()
        functional.cross_entropy(model(tokens, coords).flatten(0, 1), targets.flatten()).backward()
        for group in optimizer.param_groups:
            group["lr"] = 0.5 * factor
        optimizer.step()
    torch.testing.assert_close(weights(job.folder), model.state_dict(), atol=1e-5, rtol=0)


def slow_vectors(groups, lr):
    groups[1]["lr"] = lr / 10
    return torch.optim.SGD(groups, lr=lr)


def test_a_users_optimiser_keeps_its_learning_rates(tiny, trained):
    options = f"+optim._target_={__name__}.slow_vectors", "log_every=1", callbacks("LearningRateMonitor")
    rows = metrics(trained(*options))
    np.testing.assert_allclose(rows[["lr-SGD/pg1", "lr-SGD/pg2"]], np.outer([0.25, 0.5, 0.75, 1], [5e-3, 5e-4]))

    class Mine(hrope.LanguageModel):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.123)

    built, data = hrope.build(*tiny)
    trainer = own_trainer()
    trainer.fit(Mine(built.model, built.optim, built.plan), data)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.123


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+optim._target_=torch.optim.SGD", "+optim.momentun=0.9"], "momentun"),
        (["+optim._target_=torch.optim.SGD", "optim.betas=[0.8,0.9]"], "betas"),
        (["+optim._target_=torch.optim.Rprop"], "optim.weight_decay=0"),
        (["+optim._target_=torch.optim.SDG"], "Could not load _target_"),
        ([callbacks("EarlyStopping,monitr:val_loss")], "monitr"),
        ([callbacks("torch.nn.ReLU")], "is no pytorch_lightning.Callback"),
        (["+trainer.limit_test_batches=3"], "no effect"),
        (["+trainer.profiler=simpel"], "Lightning rejects"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused_and_leaves_no_run(tiny, tmp_path, overrides, message):
    with pytest.raises(hrope.HropeError, match=message):
        train(settings_of(*tiny, *overrides, f"run_root={tmp_path}"))
    assert not list(tmp_path.iterdir())


def test_a_mistyped_monitor_names_the_metrics(tiny, tmp_path):
    with pytest.raises(hrope.HropeError, match=r"val_los`.*`val_loss`"):
        train(settings_of(*tiny, callbacks("EarlyStopping,monitor:val_los"), f"run_root={tmp_path}"))


def test_tensorboard_gets_the_rows_of_metrics_csv_across_a_resume(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = settings_of(*tiny, "logger=tensorboard", "log_every=1", callbacks(stop_at(2)), f"run_root={tmp_path}")
    assert [train(settings).status for _ in range(2)] == ["interrupted", "finished"]
    (folder,) = tmp_path.iterdir()
    events, rows = EventAccumulator(str(folder / "tensorboard")).Reload(), metrics(folder).set_index("step")
    for name in ("train_loss", "val_loss"):
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(
            rows[name].dropna().to_dict()
        )


def test_fast_dev_run_leaves_nothing_and_the_profiler_is_shown(cli, tiny, tmp_path):
    options = "trainer.fast_dev_run=2", "logger=tensorboard", "trainer.precision=16-mixed", "trainer.profiler=simple"
    output = cli(
        "train", *tiny, "steps=1000", "micro_batch_size=1", "model.context=16", *options, callbacks("ModelCheckpoint")
    ).succeeded()
    assert "step 2/2" in output and " val " in output and "16-mixed" in output and "nothing was kept" in output
    assert "Profiler Report" in output and "training_step" in output and "GPU available" not in output
    assert not list(tmp_path.glob("[!.]*"))


def test_ones_own_trainer_gives_the_commands_weights_and_losses(tiny, trained, tmp_path):
    module, data = hrope.build(*tiny, *DROPOUT)
    trainer = own_trainer(logger=CSVLogger(tmp_path, "", ""), log_every_n_steps=1)
    trainer.fit(module, data)
    folder = trained(*DROPOUT)
    same(module.model.state_dict(), weights(folder))
    for name in ("val_loss", "val_bits_per_byte"):
        assert metrics(tmp_path)[name].iloc[-1] == pytest.approx(metrics(folder)[name].iloc[-1])
    assert metrics(tmp_path)["train_loss"].count() == 6
    (part,) = own_trainer(limit_val_batches=1).validate(module, data, verbose=False)
    assert "val_bits_per_byte" not in part and part["val_perplexity"] == pytest.approx(math.exp(part["val_loss"]))


@pytest.mark.filterwarnings("error:.*not resumable")
def test_ones_own_trainer_resumes_exactly_and_its_checkpoint_loads(tiny, trained, tmp_path):
    options = *DROPOUT, "model.axes.paragraph.base=auto"
    saving = ModelCheckpoint(tmp_path, "mine", every_n_train_steps=4)
    own_trainer(enable_checkpointing=True, callbacks=[saving]).fit(*hrope.build(*tiny, *options))
    module, data = hrope.build(*tiny, *options)
    own_trainer().fit(module, data, ckpt_path=tmp_path / "mine.ckpt")
    same(module.model.state_dict(), weights(trained(*options)))

    loaded = hrope.LanguageModel.load_from_checkpoint(tmp_path / "mine.ckpt").eval()
    run = hrope.load_run(trained(*options, "snapshots=[4]", "tag=kept"), 4)
    tokens, coords = run.encode("Bane tiso kura.\n\nNene baba.")
    same(loaded(tokens[None], coords[None]), run.model(tokens[None], coords[None]))


def test_ones_own_trainer_decides_accumulation_clipping_and_length(tiny, trained):
    module, data = hrope.build(*tiny)
    own_trainer(accumulate_grad_batches=2, gradient_clip_val=0.01).fit(module, data)
    same(module.model.state_dict(), weights(trained("micro_batch_size=2", "optim.clip=0.01")))
    with pytest.raises(hrope.HropeError, match="multiple of 3"):
        own_trainer(accumulate_grad_batches=3).fit(*hrope.build(*tiny))

    module, data = hrope.build(*tiny, "optim.schedule=constant", "optim.warmup_steps=0")
    own_trainer(max_epochs=None, max_steps=7).fit(module, data)  # beyond steps=4 come new batches
    same(module.model.state_dict(), weights(trained("optim.schedule=constant", "optim.warmup_steps=0", "steps=7")))


def fit_on_two_processes():
    module, data = hrope.build(*sys.argv[1:])
    own_trainer(devices=2, strategy="ddp_fork").fit(module, data)
    torch.save(module.model.state_dict(), "weights.pt")
    sys.exit(0)


def test_ones_own_trainer_shares_the_same_batches_over_its_devices(cli, tiny, trained, tmp_path):
    cli("train", *tiny, before=fit_on_two_processes).succeeded()
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), weights(trained()), atol=2e-4, rtol=0)


def test_build_works_inside_a_hydra_program_and_names_what_it_cannot_use(tiny, caplog, monkeypatch):
    import hydra

    monkeypatch.setattr(logging.getLogger("hrope"), "propagate", True)
    with hydra.initialize(version_base="1.3"):
        assert hrope.build(*tiny, "trainer.devices=2", "seed=3")[0].plan.seed == 3
        assert hydra.compose(overrides=["+mine=1"]) == {"mine": 1}
    assert "no use for logger" in caplog.text and "trainer.devices" in caplog.text


class Changes(pl.Callback):
    """Changes the model in a way that its weights do not hold."""

    def __init__(self, how):
        self.how = how

    def setup(self, trainer, module, stage):
        if self.how == "hook":
            module.model.embedding.register_forward_hook(lambda _, __, states: states.flip(-1))
        if self.how == "layer":
            module.model.final_norm = torch.nn.Sequential(module.model.final_norm, torch.nn.Tanh())
        if self.how == "class":
            torch.nn.LayerNorm.forward = lambda _, states: states

    def on_validation_batch_start(self, trainer, module, batch, *_):
        if self.how == "batch":
            batch.targets.fill_(5)


@pytest.mark.parametrize(("how", "evidence"), [("hook", "reloaded"), ("batch", "reloaded"), ("layer", "no longer fit")])
def test_a_change_that_the_weights_do_not_hold_fails_the_run_at_its_first_validation(tiny, tmp_path, how, evidence):
    options = "steps=1000", "validate_every=2", callbacks(f"{__name__}.Changes,how:{how}"), f"run_root={tmp_path}"
    with pytest.raises(hrope.HropeError, match=rf"Changes\(how={how}\) changed the model.*{evidence}"):
        train(settings_of(*tiny, *options))
    (folder,) = tmp_path.iterdir()
    assert manifest(folder)["status"] == "failed" and not list(folder.glob("*.safetensors"))


def test_a_run_that_patched_a_class_is_refused_where_that_patch_is_absent(trained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.LayerNorm, "forward", torch.nn.LayerNorm.forward)
        folder = trained(callbacks(f"{__name__}.Changes,how:class"))
        assert hrope.load_run(folder).step == 4
    for use in (hrope.load_run, lambda folder: analyze(folder, "loss")):
        with pytest.raises(hrope.HropeError, match="does not give the outputs that it gave in training"):
            use(folder)


def test_averaged_weights_are_the_ones_that_are_saved_and_restored(tiny, trained, tmp_path):
    options = "steps=6", "validate_every=4", "snapshots=[1,2,3,4,5,6]", "model.context=32"
    settings = settings_of(*tiny, *options, f"run_root={tmp_path}", callbacks("WeightAveraging", stop_at(2)))
    assert [train(settings).status for _ in range(2)] == ["interrupted", "finished"]
    (folder,), raw = tmp_path.iterdir(), [weights(trained(*options) / "snapshots", f"step-{n}") for n in range(1, 7)]
    (folder / "last.safetensors").unlink()
    train(settings)
    for name, steps in (("snapshots/step-3", 3), ("snapshots/step-4", 4), ("best", 6), ("last", 6)):
        mean = {key: torch.stack([each[key] for each in raw[:steps]]).mean(dim=0) for key in raw[0]}
        torch.testing.assert_close(weights(folder, name), mean)


def test_a_finished_run_is_trained_further_as_a_new_one(trained, tmp_path):
    first = shutil.copytree(trained("steps=20"), tmp_path / "first")
    further = trained(f"init_from={first}", "seed=1", "optim.warmup_steps=0", "optim.lr=5e-4")
    assert metrics(further)["val_loss"].iloc[-1] < metrics(first)["val_loss"].iloc[-1]


def test_lightnings_banners_are_hidden_but_not_what_a_callback_says(cli, tiny):
    output = cli("train", *tiny, callbacks("ModelCheckpoint,monitor:val_loss,verbose:true")).succeeded()
    assert "'val_loss' reached" in output
    assert "GPU available" not in output and "Tip" not in output and "Trainer.fit" not in output
