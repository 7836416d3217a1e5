import math
import os
import resource
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import hrope
from data_modules.datamodule import BatchPlan, CorpusDataModule
from helpers import (
    analyze,
    callbacks,
    logged_step,
    made_up_documents,
    manifest,
    metrics,
    settings_of,
    stop_at,
    wait_for,
    weights,
    write_lines,
)
from hrope.model.transformer import Transformer
from hrope.runs.folder import Inputs, RunFolder
from hrope.runs.identity import identity
from hrope.runs.run import find_runs
from hrope.training.job import train
from hrope.training.plan import plan_job

LONG = ["model=random_axial", "model.dropout=0.1", "steps=45", "checkpoint_every=4", "log_every=3", "validate_every=10"]
REPRODUCIBLE = ["step", "train_loss", "learning_rate", "grad_norm", "val_loss"]


def test_training_equals_a_plain_pytorch_loop(tiny, trained):
    options = [
        "steps=6",
        "optim.warmup_steps=2",
        "optim.clip=0.1",
        "micro_batch_size=2",
        "log_every=1",
        "validation_windows=null",
    ]
    folder, job = trained(*options), plan_job(settings_of(*tiny, *options))
    run, model = hrope.load_run(folder), Transformer(job.settings.model, 512)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    optimizer = torch.optim.AdamW(
        [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}], betas=(0.9, 0.95)
    )
    batches, losses = CorpusDataModule(job.store, run.labeller, BatchPlan(0, 256, 4, 4, 6), None).training, []
    for step, rate in enumerate([0.5, 1, *(0.1 + 0.45 * (1 + math.cos(math.pi * n / 4)) for n in (1, 2, 3, 4))]):
        tokens, coords, targets = batches[step]
        losses.append(functional.cross_entropy(model(tokens, coords).flatten(0, 1), targets.flatten()))
        optimizer.zero_grad()
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for group in optimizer.param_groups:
            group["lr"] = 5e-3 * rate
        optimizer.step()
    assert metrics(folder)["train_loss"].tolist() == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    torch.testing.assert_close(weights(folder), model.state_dict(), atol=2e-4, rtol=0)

    stream, total = job.store.split("validation").stream, 0.0
    for start in range(0, len(stream) - 1, 256):
        stop = min(start + 256, len(stream) - 1)
        tokens, coords = (
            torch.tensor(stream.tokens[start : stop + 1]).long(),
            torch.tensor(run.labeller(stream, start, stop, ())),
        )
        total += functional.cross_entropy(
            run.model(tokens[None, :-1], coords[None])[0], tokens[1:], reduction="sum"
        ).item()
    last, mean = metrics(folder).iloc[-1], total / (len(stream) - 1)
    expected = [mean, math.exp(mean), total / math.log(2) / job.store.info.splits["validation"].bytes]
    assert last[["val_loss", "val_perplexity", "val_bits_per_byte"]].tolist() == pytest.approx(expected, rel=3e-4)


def test_identity_follows_what_affects_the_result_and_nothing_else():
    def key(*overrides):
        return identity(settings_of("scale=tiny", *overrides), Inputs(corpus_fingerprint="0"))

    neutral = [
        "run_root=x",
        "cache_dir=y",
        "corpus.path=z",
        "trainer.devices=2",
        "micro_batch_size=1",
        "logger=none",
        "log_every=3",
    ]
    assert key(*neutral, "checkpoint_every=7", "snapshots=[1]", "model.axes.token.top=1.0") == key()
    changes = [
        "seed=1",
        "steps=9",
        "tag=a",
        "optim.lr=0.1",
        "model.indexing=nested",
        "model.axes.sentence.base=99",
        "trainer.precision=bf16-mixed",
    ]
    assert len({key(), *map(key, changes)}) == 1 + len(changes)


def test_a_setting_added_later_leaves_the_identity_alone_at_its_default():
    from hrope.config import OptimSettings, TrainSettings

    class LaterOptim(OptimSettings):
        epsilon: float = 1e-8

    class Later(TrainSettings):
        optim: LaterOptim

    today, inputs = settings_of("scale=tiny"), Inputs(corpus_fingerprint="0")
    data = today.model_dump()
    assert identity(Later(**data), inputs) == identity(today, inputs)
    assert identity(Later(**data | {"optim": data["optim"] | {"epsilon": 0.1}}), inputs) != identity(today, inputs)


def test_kills_under_ddp_resume_to_the_same_bits(cli, tiny, tmp_path):
    small = "steps=32", "model.context=128", "validation_windows=1"
    arguments = "train", *tiny, *LONG, *small, "trainer.devices=2", "micro_batch_size=1"
    for step, number in ((3, signal.SIGTERM), (12, signal.SIGKILL)):
        command = cli(*arguments)
        wait_for(lambda: logged_step(tmp_path) >= step)  # noqa: B023
        os.killpg(command.pid, number)
        assert command.code == (-9 if number == signal.SIGKILL else 143), command.output
    assert "Resuming at step" in cli(*arguments).succeeded()
    cli(*arguments, "run_root=straight").succeeded()
    (folder,), (straight,) = cli.runs(), (tmp_path / "straight").iterdir()
    torch.testing.assert_close(weights(folder), weights(straight), atol=0, rtol=0)
    np.testing.assert_allclose(metrics(folder)[REPRODUCIBLE], metrics(straight)[REPRODUCIBLE], rtol=1e-6)


def test_a_killed_run_resumes_to_the_same_bits(cli, tiny, trained, tmp_path):
    for step, number in ((1, signal.SIGKILL), (10, signal.SIGTERM), (18, signal.SIGINT), (27, signal.SIGKILL)):
        command = cli("train", *tiny, *LONG)
        wait_for(lambda: logged_step(tmp_path) >= step)  # noqa: B023
        os.kill(command.pid, number)
        assert command.code == (-9 if number == signal.SIGKILL else 128 + number), command.output
        (folder,) = cli.runs()
        if number != signal.SIGKILL:
            assert manifest(folder)["status"] == "interrupted" and manifest(folder)["step"] >= step
    assert "Resuming at step" in cli("train", *tiny, *LONG).succeeded()
    straight = trained(*LONG)
    for name in ("last", "best"):
        torch.testing.assert_close(weights(folder, name), weights(straight, name), atol=0, rtol=0)
    pd.testing.assert_frame_equal(metrics(folder)[REPRODUCIBLE], metrics(straight)[REPRODUCIBLE], check_exact=True)
    assert manifest(folder)["status"] == "finished" and not list(folder.glob(".*.partial"))


def test_a_finished_run_is_skipped_and_two_processes_never_share_one(cli, tiny, tmp_path):
    first = cli("train", *tiny, *LONG)
    wait_for(lambda: logged_step(tmp_path))
    os.kill(first.pid, signal.SIGSTOP)
    assert "Another process is training" in cli("train", *tiny, *LONG, before=without_patience).failed()
    os.kill(first.pid, signal.SIGCONT)
    first.succeeded()
    (folder,) = cli.runs()
    written = (folder / "last.safetensors").stat().st_mtime_ns
    assert "Already finished" in cli("train", *tiny, *LONG).succeeded()
    assert (folder / "last.safetensors").stat().st_mtime_ns == written


def without_patience():
    import hrope.runs.folder

    hrope.runs.folder._LOCK_SECONDS = 0.1


def stop_at_step_two(tiny, tmp_path, monkeypatch):
    settings = settings_of(*tiny, f"run_root={tmp_path}/runs")
    with monkeypatch.context() as patch:
        patch.setattr("hrope.training.loggers.ProgressDisplay.show", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert train(settings).exit_code == 143
    return settings, plan_job(settings).folder


def test_a_damaged_checkpoint_is_noticed_and_nothing_is_touched(tiny, tmp_path, monkeypatch):
    settings, folder = stop_at_step_two(tiny, tmp_path, monkeypatch)
    assert torch.load(folder / "resume.pt", weights_only=True)["step"] == 2
    content = bytearray((folder / "resume.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "resume.pt").write_bytes(content)
    before = {file: file.read_bytes() for file in folder.glob("[!.]*.*")}
    with pytest.raises(hrope.HropeError, match=r"resume\.pt is damaged.*delete it"):
        train(settings)
    assert {file: file.read_bytes() for file in folder.glob("[!.]*.*")} == before


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))  # the weights fit, the checkpoint does not


def test_a_full_disk_gets_a_message_and_spoils_nothing(cli, tiny, trained, tmp_path, monkeypatch):
    _, folder = stop_at_step_two(tiny, tmp_path, monkeypatch)
    saved = (folder / "resume.pt").read_bytes()
    output = cli("train", *tiny, before=limit_file_size).failed()
    assert "Could not write" in output and "resume.pt" in output and (folder / "resume.pt").read_bytes() == saved
    cli("train", *tiny).succeeded()
    torch.testing.assert_close(weights(folder), weights(trained()), atol=0, rtol=0)


def test_a_run_resumes_with_another_micro_batch(tiny, trained, tmp_path):
    options = ["steps=9", "validate_every=3", "log_every=2", "model.context=32"]
    for micro, status in ((1, "interrupted"), (4, "interrupted"), (2, "finished")):
        stops = callbacks(stop_at(3), stop_at(5))  # at a validation, and between two
        settings = settings_of(*tiny, *options, f"run_root={tmp_path}", f"micro_batch_size={micro}", stops)
        assert train(settings).status == status
    (folder,) = tmp_path.iterdir()
    np.testing.assert_allclose(metrics(folder)[REPRODUCIBLE], metrics(trained(*options))[REPRODUCIBLE], rtol=1e-4)


@pytest.mark.parametrize("damage", ["emptied", "one bit", "its step", "another run's"])
def test_damaged_last_weights_are_refused_and_come_back_from_the_checkpoint(tiny, trained, tmp_path, damage):
    folder = shutil.copytree(trained(), tmp_path / trained().name)
    content = (folder / "last.safetensors").read_bytes()
    (folder / "last.safetensors").write_bytes(
        {
            "emptied": b"",
            "one bit": content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
            "its step": content.replace(b'"step":"4"', b'"step":"3"'),
            "another run's": (trained("seed=1") / "last.safetensors").read_bytes(),
        }[damage]
    )
    for use in (hrope.load_run, lambda folder: analyze(folder, "loss")):
        with pytest.raises(hrope.HropeError, match=r"last\.safetensors (is.* damaged|holds the weights of another)"):
            use(folder)
    assert train(settings_of(*tiny, f"run_root={tmp_path}")).status == "finished"
    torch.testing.assert_close(weights(folder), weights(trained()), atol=0, rtol=0)


def test_a_seed_counts_once_however_its_precision_was_named(tiny, trained, tmp_path):
    assert trained() == trained("trainer.precision=32")
    for order in (["trainer.precision=32"], [], ["seed=1"]):  # the default cannot know that it will get float32
        train(settings_of(*tiny, *order, f"run_root={tmp_path}"))
    assert len(list(tmp_path.iterdir())) == 3 and set(analyze(tmp_path, "loss")["n_seeds"]) == {2}


@pytest.mark.parametrize("stray", ["metrics.csv", "run.json", "last.safetensors"])
def test_a_stray_file_hides_no_run_below_it(trained, tmp_path, stray):
    folder = shutil.copytree(trained(), tmp_path / "old/first" / trained().name)
    for above in folder.parents[:3]:
        (above / stray).write_text("mine")
    runs, left_out = find_runs([str(tmp_path)], "last", False)
    assert [run.folder for run in runs] == [folder] and len(left_out) == (0 if stray == "metrics.csv" else 3)


def signal_before_the_ranks_meet():
    from hrope.training.fit import Training

    announce = Training._announce
    Training._announce = lambda *arguments: (signal.raise_signal(signal.SIGTERM), announce(*arguments))[1]


def signal_as_lightning_starts():
    from hrope.training.module import LanguageModel

    LanguageModel.on_validation_start = lambda self: self.global_rank and signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("moment", [signal_before_the_ranks_meet, signal_as_lightning_starts])
def test_a_signal_to_one_rank_at_the_start_stops_them_all(cli, tiny, moment):
    command = cli("train", *tiny, "steps=9999", "trainer.devices=2", "trainer.num_sanity_val_steps=1", before=moment)
    assert command.code == 143, command.output
    assert (manifest(*cli.runs())["status"], manifest(*cli.runs())["step"]) == ("interrupted", 1)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_weights(tiny, tmp_path, monkeypatch):
    loss, calls = Transformer.loss, iter(range(1, 100))
    monkeypatch.setattr(
        Transformer, "loss", lambda *arguments: loss(*arguments) * (math.nan if next(calls) == 3 else 1)
    )
    with pytest.raises(hrope.HropeError, match=r"no longer finite at step 4.*weights of step 2"):
        train(settings_of(*tiny, f"run_root={tmp_path}", "checkpoint_every=2"))
    (folder,) = tmp_path.iterdir()
    assert (manifest(folder)["status"], hrope.load_run(folder).step) == ("failed", 2)
    assert all(weight.isfinite().all() for weight in weights(folder).values())


def test_best_weights_and_the_warnings_of_many_passes_and_overfitting(cli, tiny, tmp_path):
    """The training text lacks every letter of the validation text, so learning it must raise the validation loss."""
    rows = [
        {"split": split, "paragraphs": [[" ".join(paragraph).translate(letters)] for paragraph in document]}
        for split, letters in (("train", {}), ("validation", {code: code + 0x3E0 for code in range(32, 127)}))
        for document in made_up_documents(1)
    ]
    corpus = "corpus=segmented", f"corpus.path={write_lines(tmp_path / 'two_scripts.jsonl', rows)}"
    options = [*corpus, "model.context=64", "steps=80", "validate_every=10"]
    output = cli("train", *tiny, *options).succeeded()
    assert "passes over" in output and "overfitted" in output and "tokens/s" in output and " left" in output
    (folder,) = cli.runs()
    rows = metrics(folder)
    assert hrope.load_run(folder, "best").step == rows["step"][rows["val_loss"].idxmin()] < 80


def test_hours_on_a_cpu_are_announced_before_the_first_step(cli, tiny):
    command = cli("train", *tiny, "steps=100000000", "trainer.accelerator=cpu")
    wait_for(lambda: "step 1/" in command.output)
    assert "hours on this CPU. scale=laptop" in command.output.partition("step 1/")[0]


def test_two_processes_match_one(cli, tiny, trained):
    options = ["model=random_axial", "steps=6", "log_every=1", "model.context=64"]
    options.append("validation_windows=7")  # seven do not share out evenly
    cli("train", *tiny, *options, "trainer.devices=2", "micro_batch_size=1", "trainer.accelerator=cpu").succeeded()
    (folder,), single = cli.runs(), trained(*options)
    assert folder.name == single.name
    np.testing.assert_allclose(metrics(folder)[REPRODUCIBLE], metrics(single)[REPRODUCIBLE], rtol=1e-5)
    torch.testing.assert_close(weights(folder), weights(single), atol=2e-4, rtol=0)


def test_two_nodes_meet_and_stop_together(cli, tiny, tmp_path):
    from hrope.training.processes import free_port

    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    arguments = "train", *tiny, "steps=100000", "trainer.num_nodes=2", "trainer.accelerator=cpu"
    nodes = [cli(*arguments, **meeting, NODE_RANK=str(rank)) for rank in range(2)]
    wait_for(lambda: logged_step(tmp_path))
    os.kill(nodes[1].pid, signal.SIGTERM)
    assert [node.code for node in nodes] == [143, 143]
    assert manifest(*cli.runs())["status"] == "interrupted" and manifest(*cli.runs())["step"] >= 1


def test_bf16_training_stays_close_to_float32(trained):
    half = trained("trainer.precision=bf16-mixed")
    assert manifest(half)["precision"] == "bf16-mixed"
    assert 0 < abs(metrics(half)["val_loss"].iloc[-1] - metrics(trained())["val_loss"].iloc[-1]) < 0.02


def test_learnable_frequencies_move_without_decay_are_logged_and_can_start_from_another_run(trained):
    options = ["model.axes.paragraph.learnable=true", f"init_from={trained()}", "snapshots=[0]"]
    folder = trained(*options)
    start, end = hrope.load_run(folder, 0), hrope.load_run(folder)
    torch.testing.assert_close(start.model.embedding.weight, weights(trained())["embedding.weight"], atol=0, rtol=0)
    assert not torch.equal(start.frequencies()["paragraph"], end.frequencies()["paragraph"])
    assert (
        metrics(folder).iloc[-1][["frequency/paragraph/0", "frequency/paragraph/1"]].tolist()
        == end.frequencies()["paragraph"].tolist()
    )
    groups = torch.load(folder / "resume.pt", weights_only=True)["optimizer_states"][0]["param_groups"]
    assert [(group["weight_decay"], len(group["params"])) for group in groups] == [(0.1, 9), (0, 5 + 1)]
    with pytest.raises(hrope.HropeError, match="another tokenizer"):
        trained(f"init_from={trained()}", "corpus.max_tokens=5000")


def test_a_moved_run_needs_no_store_and_a_prepared_store_no_corpus(tiny, trained, tmp_path):
    store = shutil.copytree(plan_job(settings_of(*tiny)).store.folder, tmp_path / "store")
    outcome = train(
        settings_of(*(o for o in tiny if "corpus" not in o), f"corpus.store={store}", f"run_root={tmp_path}")
    )
    assert outcome.detail.endswith(trained().name)
    shutil.rmtree(store)
    run = hrope.load_run(shutil.move(outcome.detail, tmp_path / "moved"))
    tokens, coords = run.encode("Bane tiso kura. Nene baba.\n\nMelso.")
    assert run.decode(tokens) == "Bane tiso kura. Nene baba.\n\nMelso." and not run.model.training
    assert coords[:, :2].unique(dim=0).tolist() == [[0, 0], [0, 1], [1, 2]] and coords[0, 2] == 0
    assert run.model(tokens[None], coords[None]).shape == (1, len(tokens), 512)
    torch.testing.assert_close(run.attention(tokens, coords).sum(-1), torch.ones(2, 2, len(tokens)))
    assert all(torch.equal(window.coords, window.true_coords) for window in run.windows("test"))


def test_a_job_that_waited_for_the_lock_does_not_train_a_finished_run_again(tiny, tmp_path, monkeypatch):
    settings = settings_of(*tiny, f"run_root={tmp_path}")
    lock = RunFolder.lock

    def after_another_job(files):
        monkeypatch.setattr(RunFolder, "lock", lock)
        assert train(settings).status == "finished"
        return lock(files)

    monkeypatch.setattr(RunFolder, "lock", after_another_job)
    assert train(settings).status == "skipped"
