"""`repeat=`: a colleague trains a study again from its folders alone."""

import json
import shutil

import pytest
import torch

import hrope
from helpers import manifest, weights, write_prose
from hrope.cli.arguments import parse_arguments
from hrope.cli.train import train

ENCODING = """
import hrope
from lab_constants import SLOPE

class Slanted(hrope.encodings.Rope):
    def bias(self, coords):
        return SLOPE * (coords["token"][:, None, None] - coords["token"][:, None, :, None]).float()
"""


def test_a_study_with_two_versions_of_a_users_code_gives_its_weights_again(cli, tiny, tmp_path):
    (tmp_path / "lab_ideas.py").write_text(ENCODING)
    options = *tiny, "model.context=32", "model.dropout=0.1", "encoding=lab_ideas.Slanted", "run_root=theirs"
    for slope in (0.5, 0.125):
        (tmp_path / "lab_constants.py").write_text(f"SLOPE = {slope}\n")
        cli("train", *options).succeeded()
    (tmp_path / "lab_ideas.py").unlink()
    (tmp_path / "lab_constants.py").write_text("raise SystemExit('a namesake of mine')\n")

    assert "allow_code=true" in cli("train", "repeat=theirs", "logger=none").failed() and not cli.runs()
    cli("train", "repeat=theirs", "allow_code=true", "logger=none").succeeded()
    theirs = sorted(tmp_path.glob("theirs/*"))
    assert [folder.name for folder in cli.runs()] == [folder.name for folder in theirs] and len(theirs) == 2
    for original, again in zip(theirs, cli.runs(), strict=True):
        torch.testing.assert_close(weights(again), weights(original), atol=0, rtol=0)
        assert (again / "code/lab_constants.py").read_text() == (original / "code/lab_constants.py").read_text()
        assert "encoding=lab_ideas.Slanted" in manifest(original)["command"]
        assert manifest(again)["command"].endswith("repeat=theirs allow_code=true logger=none")


def test_what_would_make_another_run_is_named_before_anything_is_trained(trained, prose, tmp_path):
    folder = shutil.copytree(trained(), tmp_path / "theirs" / trained().name)

    def repeat(*overrides):
        return train(parse_arguments([f"repeat={folder.parent}", f"run_root={tmp_path}/mine", *overrides]))

    def refuses(message, *overrides):
        with pytest.raises(hrope.HropeError, match=message):
            repeat(*overrides)

    refuses("steps would make it another run", "steps=9")
    refuses("another folder with run_root=", f"run_root={folder.parent}")
    refuses("The corpus differs", f"corpus.path={write_prose(tmp_path / 'other.jsonl', count=40, seed=3)}")
    data = manifest(folder)
    data["config"]["corpus"]["path"] = str(tmp_path / "gone.jsonl")
    (folder / "run.json").write_text(json.dumps(data))
    refuses(r"cannot be repeated.*gone\.jsonl")
    assert repeat(f"corpus.path={prose}", "dry_run=true") == (0, [])
    data["config"]["trainer"]["profiler"] = {"_target_": "pytorch_lightning.profilers.SimpleProfiler"}
    (folder / "run.json").write_text(json.dumps(data))
    refuses("allow_code=true", f"corpus.path={prose}")
    assert not (tmp_path / "mine").exists()


def test_more_validations_change_no_weight_and_make_no_other_model(trained):
    runs = [trained(), trained("validate_every=1", "probe_documents=2")]
    torch.testing.assert_close(*map(weights, runs), atol=0, rtol=0)
    assert hrope.load_run(runs[0]).description == hrope.load_run(runs[1]).description
