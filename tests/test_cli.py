import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hrope
from helpers import ROOT, settings_of
from hrope.cli import commands, train
from hrope.cli.arguments import parse_arguments, parse_folders
from hrope.cli.compose import compose, plain, sweep_axes


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("train stpes=3", "Did you mean 'steps'?"),
        ("train +stpes=3", "Did you mean 'steps'?"),
        ("train lr=3", "Did you mean 'optim.lr'?"),
        ("train model.axes.paragraph.tpo=2", "Did you mean 'model.axes.paragraph.top'?"),
        ("train +model.axes.token.tpo=2", "Did you mean 'model.axes.token.top'?"),
        ("train model=hierachical", "Did you mean 'hierarchical'? Choices: alibi, auto_2d, bipe"),
        ("train modle=rope", "Did you mean 'model'?"),
        ("train -m model=rope,rnadom_axial", "Did you mean 'random_axial'?"),
        ("train -m +sweep=papr", "Did you mean 'paper'?"),
        ("train sweep=paper", "+sweep="),
        ("train hydra/launcher=joblib hydra.launcher.njobs=2", "Did you mean 'hydra.launcher.n_jobs'?"),
        ("train --config-dir", "expected one argument"),
        ("evaluate split=test,both", "needs -m"),
        ("evaluate model=rope", "Unknown key 'model'"),
        ("evaluate corpus.path=books", "needs a corpus to be chosen"),
        ("train seed=0,1", "Add -m"),
        ("train --steps=3", "without dashes"),
        ("train steps=(", "Cannot read"),
        ("train steps=0", "steps=0 should be greater than 0"),
        ("train steps=many", "valid integer"),
        ("train model.indexing=flat", "'nested' or 'global'"),
        ("train model.axes.paragraph.rule=rand", "'real', 'continued', 'random'"),
        ("train model.heads=7", "model.heads can be: 1, 2, 4, 8"),
        ("train model.axes.token.share=0.75", "add up to more than 1"),
        ("train model.axes.token.share=0.4", "multiple of 0.03125"),
        ("train micro_batch_size=5", "one of: 1, 2, 4, 8, 16"),
        ("train trainer.max_steps=5", "Use steps"),
        ("train trainer.devcies=2", "Did you mean 'trainer.devices'?"),
        ("train trainer.precision=64", "'16-mixed'"),
        ("train +optim.momentun=0.9", "Choices: optim._target_, optim.betas"),
        ("train optim.schedule=constant optim.final_lr_fraction=0", "would do nothing"),
        ("train trainer.callbacks=[EarlyStopping]", "needs a _target_"),
        ("evaluate logger=tensorboard", "is for training"),
        ("train corpus=text", "corpus.path="),
        ("train corpus.path=nowhere", "does not exist"),
        ("train corpus.store=nowhere corpus.headings=drop", "no effect on a prepared store"),
        ("train corpus=hub", "corpus.id="),
        ("evaluate runs=2024", "runs=2024 does not exist"),
        ("evaluate runs=.", "No finished run"),
        ("evaluate analysis=[wel]", "Did you mean 'well'?"),
        ("evaluate analysis.well.min_pair=5", "Did you mean 'analysis.well.min_pairs'?"),
        ("evaluate analysis.well.estimator=binned", "'exact' or 'linear'"),
        ("evaluate analysis=[shuffle] analysis.well.min_pairs=5", "needs well among"),
        ("evaluate split=train", "'test', 'validation' or 'both'"),
        ("prepare corpus.encoding=klingon", "no such encoding"),
        ("prepare corpus.encoding=base64", "no such encoding"),
        ("prepare corpus.vocab_size=10000000000", "less than or equal to 1048576"),
        ("train model.width=1000000", "less than or equal to 32768"),
        ("train batch_size=1000000000", "less than or equal to 65536"),
        ("evaluate bootstrap_draws=1000000000", "less than or equal to 100000"),
        ("evaluate analysis.shuffle.permutations=1000000000", "less than or equal to 1000"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(tmp_path, monkeypatch, capfd, arguments, expected):
    name, *overrides = arguments.split()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *overrides])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for state in ("handlers", "propagate", "level"):  # a command sets these
        monkeypatch.setattr(log := logging.getLogger("hrope"), state, getattr(log, state))
    with pytest.raises(SystemExit, match="1"):
        (train.main if name == "train" else getattr(commands, name))()
    (message,) = (line for line in "".join(capfd.readouterr()).splitlines() if not line.startswith("Preparing"))
    assert message.startswith("Error: ") and expected in message
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("typed", "offered"), [("model=peri", "model=periodic_axial"), ("optim.sch", "optim.schedule=")]
)
def test_tab_completion_in_bash(typed, offered):
    script = f"""eval "$(hrope-train -sc install=bash)"
        COMP_LINE='hrope-train {typed}'; COMP_POINT=${{#COMP_LINE}}; COMP_CWORD=1
        hydra_bash_completion; echo "${{COMPREPLY[@]}}" """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == [offered]


def test_help_lists_the_choices_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "train.py", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "hydra" in imported
    assert "random_axial" in result.stdout and "sweep: atlas" in result.stdout and "torch" not in imported


@pytest.mark.parametrize("multirun", [[], ["-m"]])
def test_odd_paths_and_names_stay_text(cli, tiny, prose, tmp_path, multirun):
    source = shutil.copy(prose, tmp_path / "é=[a, b] ${x}'~.jsonl")
    root = "2024 (é)=${y}"
    cli("train", *multirun, *tiny, f"corpus.path={source}", f"run_root={root}", "tag=007").succeeded()
    assert len(list((tmp_path / root).glob("hierarchical-text-tiny-007-seed0-*"))) == 1
    cli("evaluate", f"runs={root}", "analysis=loss", "out=1e3", "logger=none").succeeded()
    assert (tmp_path / "1e3/report.html").exists()


def test_any_letter_can_stand_in_a_table_or_a_list():
    given = parse_arguments(["labels={größe:Größe,0.1:全局 😀,a:'ü, ö'}", "logger.tags=[été]", "baseline=größe"])
    settings = plain(compose("evaluate", given.overrides))
    assert settings["labels"] == {"größe": "Größe", 0.1: "全局 😀", "a": "ü, ö"}
    assert (settings["logger"]["tags"], settings["baseline"]) == (["été"], "größe")


def test_a_folder_may_look_like_a_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1/run").mkdir(parents=True)
    words = ["lr=0.1", "lr=*/run", "runs=a", "b/c=d", "json=true", "out=exported/"]
    assert parse_folders(words, "") == (["lr=0.1", "lr=*/run", "a", "b/c=d"], {"json": "true", "out": "exported/"})


def test_null_in_a_swept_path_unsets_it():
    axes = sweep_axes(parse_arguments(["-m", "init_from=null,runs/a b"]).overrides)
    assert [plain(compose("train", [value]))["init_from"] for value in axes["init_from"]] == [None, "runs/a b"]


def test_the_quick_scale_brings_its_recipe_unless_another_is_named():
    assert settings_of("scale=quick").optim.muon and not settings_of("recipe=standard", "scale=quick").optim.muon
    assert plain(compose("prepare", ["scale=quick"]))["scale_name"] == "quick"


def test_a_terminal_that_cannot_show_the_text_gets_escapes(cli, prose):
    assert "\\xb6" in cli("prepare", "corpus=text", f"corpus.path={prose}", "scale=tiny", before=ascii_only).succeeded()


def ascii_only():
    sys.stdout.reconfigure(encoding="ascii", errors="strict")


def test_a_wandb_agents_none_is_null_unless_it_is_quoted():
    given = ["tag=None", "micro_batch_size=None", "encoding=None", "corpus.revision=None", "model.name='None'"]
    settings = plain(compose("train", parse_arguments(given).overrides))
    assert settings == plain(compose("train", ["corpus.revision=null", "model.name='None'", "tag=null"]))
    assert sweep_axes(parse_arguments(["-m", "tag=None,Nonesuch"]).overrides)["tag"] == ["tag=null", "tag='Nonesuch'"]


def test_glob_sweeps_over_a_groups_choices_with_the_users_own_and_over_tasks():
    words = ["-m", "model=glob(*s,exclude=random*)", "task=glob(co*)", "-cd", str(ROOT / "examples/extension/conf")]
    axes = sweep_axes(parse_arguments(words).overrides)
    assert (axes["model"], axes["task"]) == (["model=sections"], ["task=copy", "task=count"])
    with pytest.raises(hrope.HropeError, match="matches nothing"):
        sweep_axes(["seed=glob(*)"])
