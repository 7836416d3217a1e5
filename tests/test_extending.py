"""A user's own axes, rules, corpora and analyses: from the examples, and from the installed wheel."""

import doctest
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch

import hrope
from data_modules.settings import CorpusSettings
from helpers import ROOT, analyze, as_text, made_up_documents, values
from hrope import config
from hrope.analyses import NAMES, analysis_class
from hrope.core.settings import Settings
from hrope.model.pretrained import Pretrained
from hrope.training.options import TrainerOptions


@pytest.fixture
def extension(tmp_path):
    shutil.copytree(ROOT / "examples/extension", tmp_path, dirs_exist_ok=True)
    return tmp_path / "my_ideas.py"


def test_the_example_runs_and_edited_code_is_never_stale(cli, extension, tmp_path):
    train = "train", "--config-dir", "conf", "model=coarse", "corpus=docstrings", "scale=tiny", "steps=2", "logger=none"
    evaluate = "evaluate", "--config-dir", "conf", "analysis=[own_paragraph]", "logger=none", "max_documents=6"
    cli(*train).succeeded()
    assert "Already finished" in cli(*train).succeeded()
    (folder,) = cli.runs()
    assert "allow_code=true" in cli(*evaluate).failed()
    with pytest.raises(hrope.HropeError, match="allow_code"):
        hrope.load_run(folder).encode("Some text.")
    assert "my_ideas" not in sys.modules
    cli(*evaluate, "allow_code=true").succeeded()
    share = pd.read_csv(tmp_path / "reports/latest/results.csv").iloc[0]
    assert (share["analysis"], share["quantity"]) == ("own_paragraph", "share") and 0 < share["ci_low"] < share[
        "ci_high"
    ] < 1

    extension.write_text(extension.read_text().replace("// size", "// (size + 1)"))
    assert "Training" in cli(*train).succeeded() and len(cli.runs()) == 2
    assert cli(*evaluate, "allow_code=true").succeeded().count("coarse [paragraph.rule.source=") >= 2


def test_an_edited_analysis_or_corpus_is_computed_again(cli, trained, tmp_path):
    found = []
    for constant in (1, 22):
        measure = f"def measure(run, window):\n    return {{'n': {constant}}}\n"
        code = f"{measure}\ndef read(path):\n    return ['Text.'] * {constant}\n"
        (tmp_path / "mine.py").write_text(code)
        cli(
            "evaluate", f"runs={trained()}", "analysis=loss", "+analysis.mine._target_=mine.measure", "logger=none"
        ).succeeded()
        table = pd.read_csv(tmp_path / "reports/latest/results.csv")
        cli("prepare", "corpus=text", "corpus.source={_target_:mine.read}", "scale=tiny", "dump=d.jsonl").succeeded()
        found.append(
            (table[table["quantity"] == "n"]["value"].iloc[0], len((tmp_path / "d.jsonl").read_text().splitlines()))
        )
    assert found == [(1, 1), (22, 22)]


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs/extending.md").read_text()
    assert all(f"hrope.{name}" in manual for name in hrope.__all__)


@pytest.mark.parametrize("name", hrope.__all__)
def test_the_example_in_each_public_docstring_runs(name, trained, prose, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = {"hrope": hrope, "np": np, "pl": pl, "torch": torch, "folder": trained(), "texts": prose}
    examples = doctest.DocTestParser().get_doctest(getattr(hrope, name).__doc__, known, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


def test_every_setting_is_explained_where_it_is_declared():
    kinds = [*(k for k in vars(config).values() if isinstance(k, type) and issubclass(k, Settings)), TrainerOptions]
    for kind in (*kinds, *map(analysis_class, NAMES)):
        for name, field in kind.model_fields.items():
            source = "".join(inspect.getsource(base) for base in kind.__mro__ if issubclass(base, Settings))
            is_table = isinstance(field.default, Settings) or name == "target"  # whose own fields are explained
            assert is_table or re.search(
                rf"# .*\n    {name}: |\n    {name}: .*  # ", re.sub(r"(?m)(?<=\S)  # .*", "  # ", source)
            ), name


def test_the_example_analysis_runs_on_a_pretrained_model(prose, monkeypatch):
    """Its value equals the same share of the attention that transformers itself returns."""
    monkeypatch.syspath_prepend(ROOT / "examples/extension")
    monkeypatch.delitem(sys.modules, "my_ideas", raising=False)
    name, corpus = "distilbert/distilgpt2", {"path": str(prose), "max_tokens": 1000}
    chosen = {"mine": {"_target_": "my_ideas.own_paragraph"}}
    table = analyze(None, chosen, pretrained=name, corpus=corpus, pretrained_context=64, max_documents=1)
    del sys.modules["my_ideas"]
    subject = Pretrained(name, 64, CorpusSettings(**corpus))
    window = next(subject.windows())
    with torch.no_grad():
        attention = torch.cat(subject.model(window.tokens[None], output_attentions=True).attentions).mean(dim=(0, 1))
    same = window.true["paragraph"][:, None] == window.true["paragraph"]
    assert not same.all() and values(table, "share") == pytest.approx([(attention * same).sum().item() / 64])


def test_the_installed_wheel_studies_a_fourth_axis_in_an_empty_folder(tmp_path):
    def run(*command, **options):
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)  # the sdist, then its wheel
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"hrope", "data_modules"}
    assert {"hrope/py.typed", "hrope/conf/sweep/paper.yaml"} <= set(names)

    # The dependencies come from this environment by a plain path, which does not bring the checkout along.
    venv.create(tmp_path / "env", symlinks=True)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "env/bin/python",
        "install",
        "--no-deps",
        "--no-index",
        wheel,
    )
    (next(tmp_path.glob("env/lib/*/site-packages")) / "dependencies.pth").write_text(
        str(Path(torch.__file__).parents[1])
    )
    work = tmp_path / "work"
    (work / "pages").mkdir(parents=True)
    for number, document in enumerate(made_up_documents(100)):
        sections = (f"## Part\n\n{as_text(document[n : n + 2])}\n\n" for n in range(0, len(document), 2))
        (work / f"pages/{number}.md").write_text("".join(sections))
    shutil.copytree(ROOT / "examples/extension/conf", work / "conf")
    place = {"cwd": work, "env": {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}}
    assert str(tmp_path / "env") in run(
        tmp_path / "env/bin/python", "-c", "import hrope; print(hrope.__file__)", **place
    )
    study = (
        "+sweep=laptop",
        "model=sections,random_sections",
        "seed=0",
        "scale=tiny",
        "steps=4",
        "corpus=text",
        "corpus.path=pages",
    )
    assert "2 finished" in run(
        tmp_path / "env/bin/hrope-train", "-m", "--config-dir", "conf", *study, "logger=none", **place
    )
    options = (
        "analysis=[well]",
        "analysis.well.axis=section",
        "analysis.well.min_documents=3",
        "logger=none",
        "workers=1",
    )
    run(tmp_path / "env/bin/hrope-evaluate", *options, **place)
    gaps = pd.read_csv(work / "reports/latest/results.csv").query("control == 'random_sections'").set_index("quantity")
    assert gaps.loc["gap_u_min", ["axis", "status"]].tolist() == ["section", "ok"]
    assert "not comparable" not in set(gaps["verdict"])
    assert len(json.loads(next(work.glob("runs/sections*/run.json")).read_text())["config"]["model"]["axes"]) == 4


def test_a_module_that_was_edited_after_its_import_is_not_run_under_the_new_hash(tmp_path, monkeypatch):
    from hrope.core.plugins import Plugin

    monkeypatch.syspath_prepend(tmp_path)
    (source := tmp_path / "edited_idea.py").write_text("def rule():\n    return 1\n")
    assert __import__("edited_idea").rule() == 1
    source.write_text("def rule():\n    return 22\n")
    plugin = Plugin(_target_="edited_idea.rule")
    plugin.source_digest()
    loaded = plugin.load().func
    plugin.source_digest()
    assert loaded() == 22 and plugin.load().func is loaded
