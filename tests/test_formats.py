"""Every later release must open the folders in tests/formats. Add new ones; never rewrite these."""

import json
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import hrope
from helpers import ROOT
from hrope.config import TrainSettings
from hrope.training.job import train

VERSIONS = sorted((ROOT / "tests/formats").iterdir())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def old(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "old")


def settings_of_run(folder, store):
    config = json.loads((folder / "run.json").read_text())["config"]
    return TrainSettings(**config | {"run_root": str(folder.parent), "corpus": {"store": str(store)}})


def test_an_old_run_gives_the_numbers_that_it_gave(old):
    (folder,), expected = (old / "finished").iterdir(), json.loads((old / "expected.json").read_text())
    run = hrope.load_run(folder)
    tokens, coords = run.encode(expected["text"])
    assert (tokens.tolist(), coords.tolist()) == (expected["tokens"], expected["coords"])
    assert run.model(tokens[None], coords[None])[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-5)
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
