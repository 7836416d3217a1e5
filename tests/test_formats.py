"""Every later release must open the folders in tests/formats. Add new ones; never rewrite these."""

import json
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load, load_file

import hrope
from data_modules.build.cache import cached_stores
from helpers import ROOT, as_text, made_up_documents, manifest, metrics, weights, write_lines
from hrope.config import TrainSettings
from hrope.runs.folder import read_manifest
from hrope.training.job import train

VERSIONS = sorted((ROOT / "tests/formats").iterdir())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def old(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "old")


def settings_of_run(folder, store):
    config = json.loads((folder / "run.json").read_text())["config"]
    return TrainSettings(**config | {"run_root": str(folder.parent), "corpus": {"store": str(store)}})


def test_an_old_run_gives_the_numbers_that_it_gave(old, monkeypatch):
    (folder,), expected = (old / "finished").iterdir(), json.loads((old / "expected.json").read_text())
    run = hrope.load_run(folder)
    tokens, coords = run.encode(expected["text"])
    assert (tokens.tolist(), coords.tolist()) == (expected["tokens"], expected["coords"])
    assert run.model(tokens[None], coords[None])[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)
    if manifest(folder)["format_version"] < 3:  # their recorded loss leaves out windows under 64 tokens
        monkeypatch.setattr("hrope.analyses.loss.HeldOutLoss.reads_short_windows", False)
    assert hrope.analyze(folder, "loss")["value"][0] == pytest.approx(expected["loss"], rel=1e-6)


def test_an_old_store_still_gives_the_old_identity_and_an_old_checkpoint_resumes(old):
    (finished,), (interrupted,) = (old / "finished").iterdir(), (old / "interrupted").iterdir()
    assert train(settings_of_run(finished, old / "store")).status == "skipped"
    assert train(settings_of_run(interrupted, old / "store")).detail == str(interrupted)
    torch.testing.assert_close(*(load_file(f / "last.safetensors") for f in (interrupted, finished)), atol=1e-4, rtol=0)
    resumed, straight = (
        pd.read_csv(folder / "metrics.csv")["train_loss"].tolist() for folder in (interrupted, finished)
    )
    assert resumed == pytest.approx(straight, rel=1e-5)


def test_old_checkpoints_load_and_vouch_for_old_weights(old):
    (folder,) = (old / "finished").iterdir()
    original = load(content := (folder / "last.safetensors").read_bytes())
    if manifest(folder)["format_version"] > 1:
        loaded = hrope.LanguageModel.load_from_checkpoint(folder / "resume.pt").model
        torch.testing.assert_close(loaded.state_dict(), original, atol=0, rtol=0)
    (folder / "last.safetensors").write_bytes(content[:-400] + bytes(400))
    with pytest.raises(hrope.HropeError, match="is damaged"):
        hrope.load_run(folder)
    assert train(settings_of_run(folder, old / "store")).status == "finished"
    torch.testing.assert_close(weights(folder), original, atol=0, rtol=0)


def test_a_stored_run_on_a_task_gives_the_accuracy_that_it_gave(tmp_path):
    old = shutil.copytree(ROOT / "tests/formats/3", tmp_path / "old")
    expected = json.loads((old / "expected.json").read_text())["task_accuracy"]
    for _ in ("as stored", "measured again"):
        table = hrope.analyze(old / "task").query("quantity == 'accuracy' and run == ''")
        assert table["value"].tolist() == pytest.approx(expected, abs=0.005)
        shutil.rmtree(next(old.glob("task/*/measurements")))


def test_a_released_model_with_a_flat_control_gains_partial_rope(tmp_path):
    (file,) = (ROOT / "tests/formats/1/finished").glob("*/run.json")
    (tmp_path / "run.json").write_text(file.read_text().replace('"controls": []', '"controls": ["rope"]'))
    assert read_manifest(tmp_path).config.model.controls == ("rope", "partial_rope")


def test_a_released_run_keeps_the_rules_that_cut_its_text(trained):
    (folder,) = (ROOT / "tests/formats/1/finished").iterdir()
    sentences = [hrope.load_run(f).encode("वह गया। हम रहे।")[1][-1, 1].item() for f in (folder, trained())]
    assert sentences == [0, 1]


def test_a_run_on_the_old_segments_can_be_finished_from_its_store(cli, tmp_path):
    rows = [{"text": as_text(document).replace(". ", ".[1] ")} for document in made_up_documents(40)]
    command = ["train", "scale=tiny", "corpus=text", "logger=none", "steps=4", "probe_documents=0", "cache_dir=cache"]
    corpus = f"corpus.path={write_lines(tmp_path / 'a.jsonl', rows)}"
    cli(*command, corpus, before=as_released_and_stopped).failed()
    (earlier,) = cli.runs()
    assert "Resuming" not in cli(*command, corpus).succeeded() and len(cli.runs()) == 2
    (store,) = cached_stores(manifest(earlier)["corpus_fingerprint"], tmp_path / "cache")
    assert "Resuming" in cli(*command, f"corpus.store={store}").succeeded()
    assert manifest(earlier)["status"] == "finished"


def as_released_and_stopped():
    from benchmarks.gpu_check import StopAt
    from data_modules.build import cache
    from data_modules.segment import sentences
    from hrope.training.module import LanguageModel

    sentences.RULES = cache._READER_REVISION = 1
    LanguageModel.configure_callbacks = lambda _: [StopAt(2)]


def test_a_run_that_format_1_left_in_mid_step_resumes_as_the_changelog_says(cli, tmp_path):
    """It was killed at step 9, two steps after its checkpoint, with gradient accumulation."""
    shutil.copytree(ROOT / "tests/formats/1", tmp_path, dirs_exist_ok=True)
    command = """train model=random_axial scale=tiny corpus=text corpus.store=store logger=none run_root=killed
        model.layers=1 model.heads=1 model.width=16 model.context=64 steps=14 micro_batch_size=2 validate_every=4
        checkpoint_every=7 log_every=3 probe_documents=0"""
    (folder,), expected = (tmp_path / "killed").iterdir(), tmp_path / "killed_expected"
    assert "Resuming at step 7" in cli(*command.split(), "model.indexing=nested").succeeded()
    torch.testing.assert_close(weights(folder), weights(expected), atol=1e-4, rtol=0)
    columns = ["step", "train_loss", "learning_rate", "grad_norm", "val_loss"]
    pd.testing.assert_frame_equal(metrics(folder)[columns], metrics(expected)[columns], rtol=1e-4)


@pytest.mark.parametrize(
    ("file", "edit"),
    [
        ("run.json", lambda data: data.update(format_version=99)),
        ("run.json", lambda data: data["config"].update(colour="red")),
        ("run.json", lambda data: data["config"]["optim"].update(epsilon=1e-8)),
        ("run.json", lambda data: data["config"]["model"]["axes"]["token"].update(rule="spiral")),
        ("corpus/store.json", lambda data: data["settings"].update(language="hi")),
    ],
)
def test_a_file_from_a_newer_release_is_not_called_damaged(old, file, edit):
    (folder,) = (old / "finished").iterdir()
    data = json.loads((folder / file).read_text())
    edit(data)
    (folder / file).write_text(json.dumps(data))
    with pytest.raises(hrope.HropeError, match="written by a newer hrope") as caught:
        hrope.load_run(folder)
    assert "damaged" not in str(caught.value) and "delete" not in str(caught.value)


def logits_of(run):
    tokens, coords = run.encode(json.loads((ROOT / "tests/formats/3/expected.json").read_text())["text"])
    return run.model(tokens[None], coords[None])[0, -1, :8].tolist()


def test_a_stored_run_loads_from_its_own_copy_of_the_code():
    (folder,), expected = (ROOT / "tests/formats/4/own_code").iterdir(), ROOT / "tests/formats/4/expected.json"
    found = logits_of(hrope.load_run(folder, allow_code=True))
    assert found == pytest.approx(json.loads(expected.read_text())["own_code_logits"], abs=1e-5)


def test_a_run_of_format_3_loads_with_the_users_unchanged_files(tmp_path, monkeypatch):
    (folder,) = (ROOT / "tests/formats/3/own_code").glob("*/")
    (code,) = (ROOT / "tests/formats/4/own_code").glob("*/code")  # both were trained with these files
    monkeypatch.syspath_prepend(mine := shutil.copytree(code, tmp_path / "mine"))
    expected = json.loads((folder.parent / "logits.json").read_text())
    assert logits_of(hrope.load_run(folder, allow_code=True)) == pytest.approx(expected, abs=1e-5)
    (mine / "tilted.py").write_text((mine / "tilted.py").read_text() + "# an edit\n")
    with pytest.raises(hrope.HropeError, match="has changed since"):
        hrope.load_run(folder, allow_code=True)
