"""`tune=`: each model at its own best value, on planted searches."""

import json
import shutil

import pandas as pd
import pytest
import torch

import hrope
from helpers import FEW, ROOT, analyze, as_text, made_up_documents, manifest, settings_of, values, weights, write_lines
from hrope.cli import commands
from hrope.core.seeds import digest
from hrope.runs.weights import Weights
from hrope.training.job import train

MODELS = ("hierarchical", "random_axial")
DIVERGED = {"status": "failed", "has_diverged": True}


@pytest.fixture(scope="module")
def originals(trained):
    return dict(zip(MODELS, (trained(), trained("model=random_axial")), strict=True))


@pytest.fixture
def plant(originals, tmp_path):
    """A copy of a run that claims other settings and a validation loss. `noise` spoils its weights, by `draw`."""

    def make(model, lr, seed, loss=1.0, noise=0.01, draw=None, config=(), original=None, **fields):
        original = original or originals[model]
        data = manifest(original) | {"last_validation_loss": loss, "best_validation_loss": loss} | fields
        data["config"] |= {"seed": seed, "optim": data["config"]["optim"] | {"lr": lr}} | dict(config)
        data["identity"] = digest(data["config"])[:10]
        folder = tmp_path / "runs" / f"{model}-{lr}-{seed}-{data['identity']}"
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns("measurements", "resume.pt", "best.*"))
        (folder / "run.json").write_text(json.dumps(data))
        generator = torch.Generator().manual_seed(seed if draw is None else draw)
        tensors = {name: t + noise * torch.randn(t.shape, generator=generator) for name, t in weights(original).items()}
        for name in ("last", "best"):
            Weights(tensors, data["step"]).save(folder / f"{name}.safetensors")
        return folder

    return make


@pytest.fixture
def tuned(tmp_path):
    return lambda analysis="loss", tune="optim.lr", **more: analyze(tmp_path / "runs", analysis, tune=tune, **more)


def one(table, quantity):
    (row,) = table[table["quantity"] == quantity].itertuples()
    return row


def test_the_choice_follows_the_validation_text_where_the_test_text_says_the_opposite(tiny, tmp_path):
    """The test split has a digit after each word, so the more a model learns from the rest, the worse it does there."""
    (texts := tmp_path / "texts").mkdir()
    prose = list(map(as_text, made_up_documents(12)))
    odd = [" ".join(f"{word}{index % 10}" for index, word in enumerate(text.split()[:60])) for text in prose[10:]]
    for split, documents in (("train", prose[:8]), ("validation", prose[8:10]), ("test", odd)):
        write_lines(texts / f"{split}.jsonl", [{"text": text} for text in documents])
    common = *tiny, f"corpus.path={texts}", "steps=12", "model.context=32", f"run_root={tmp_path}/runs"
    for lr in (1e-6, 0.01):
        train(settings_of(*common, f"optim.lr={lr}"))
    table = analyze(tmp_path / "runs", "loss", tune="optim.lr")
    assert len(list(tmp_path.glob("runs/*/measurements"))) == 1
    on_test = analyze(tmp_path / "runs", "loss").query("quantity == 'loss'").set_index("model")["value"]
    assert on_test["hierarchical [optim.lr=1e-06]"] < on_test["hierarchical [optim.lr=0.01]"] - 0.1
    assert one(table, "best_validation_loss").x == 0.01
    assert one(table, "loss").value == on_test["hierarchical [optim.lr=0.01]"]


def test_two_models_that_tie_at_their_own_best_values_have_no_winner(plant, tuned, tmp_path):
    """Both have the same three sets of weights at their best value, under other seeds, and spoilt ones elsewhere."""
    for tag, best in (("a", 0.001), ("b", 0.01)):
        for lr in (0.001, 0.01):
            for seed in range(3):
                spoilt, draw = lr != best, (seed + (tag == "b")) % 3
                plant(MODELS[0], lr, seed, 1 + spoilt, 0.5 if spoilt else 0.01, draw, config={"tag": tag})
    at_one_rate = analyze(tmp_path / "runs/*-0.001-*", "loss", compare="tag")
    assert one(at_one_rate, "loss_contrast").verdict == "no"  # b is worse at that rate
    row = one(tuned(compare="tag"), "loss_contrast")
    assert row.verdict == "not significant" and row.value == pytest.approx(0, abs=1e-9)
    assert "seeds that chose a best value are measured too" in row.note


def test_a_search_on_one_seed_then_fresh_seeds_in_every_output(plant, tmp_path, capsys):
    fresh = []
    for model, losses, noise in zip(MODELS, ([3, 2, 4], [4, 3, 2]), (0.01, 0.5), strict=True):
        for lr, loss in zip((0.001, 0.003, 0.01), losses, strict=True):
            plant(model, lr, 0, loss, noise)
            fresh += [plant(model, lr, seed, 9, noise) for seed in (1, 2, 3) if loss == 2]
    alone = one(analyze(fresh, "loss"), "loss_gap")
    assert alone.verdict == "not comparable" and "tune=optim.lr" in alone.note

    words = [f"runs={tmp_path}/runs", f"out={tmp_path}/out", "analysis=loss", "tune=optim.lr", "logger=none"]
    words += [f"{key}={value}" for key, value in FEW.items()]
    assert commands.evaluate.__wrapped__([*words, "labels={hierarchical:'<Ours>'}"]) == 0
    table = pd.read_csv(tmp_path / "out/results.csv").query("run.isna()")
    gap = one(table, "loss_gap")
    assert (gap.verdict, gap.n_seeds, gap.model) == ("yes", 3, "<Ours>")
    assert [gap.value, gap.ci_low, gap.ci_high] == pytest.approx([alone.value, alone.ci_low, alone.ci_high])
    assert gap.note.count("that was tried") == 1 and "optim.lr of random_axial on text is the highest" in gap.note
    assert "equally" not in gap.note and "measured too" not in gap.note
    assert values(table, "validation_loss") == [3, 2, 4, 4, 3, 2]
    assert table.query("quantity == 'best_validation_loss'")["x"].tolist() == [0.003, 0.01]
    page, search = ((tmp_path / "out" / name).read_text() for name in ("report.html", "tables/search.tex"))
    for text in (capsys.readouterr().out, page, search):
        assert "best, at the edge of the grid, measured on seeds 1,2,3" in text
    assert "<Ours>" not in page and (tmp_path / "out/figures/search.pdf").exists()


def test_values_are_compared_on_the_seeds_that_all_have(plant, tuned):
    plant(MODELS[0], 0.001, 0, 2.0)
    plant(MODELS[0], 0.001, 1, 9.0)  # a hard seed, which the other value was spared
    plant(MODELS[0], 0.01, 0, 3.0)
    table = tuned()
    assert values(table, "validation_loss") == [2, 3] and one(table, "best_validation_loss").x == 0.001
    assert one(table, "loss").n_seeds == 2  # one fresh seed alone could give no verdict
    plant(MODELS[0], 0.1, 7, 0.5)
    with pytest.raises(hrope.HropeError, match=r"no seed is finished at all of them: .*optim\.lr=0\.1 has \[7\]"):
        tuned()


def test_a_diverged_or_unfinished_run_neither_wins_nor_vanishes(plant, tuned, tiny, tmp_path):
    for seed in (0, 1):
        plant(MODELS[0], 0.001, seed, 5.0)
        plant(MODELS[0], 0.003, seed, 4.0)
        plant(MODELS[0], 0.01, seed, 1.0, **DIVERGED if seed else {})
        plant(MODELS[0], 0.03, seed, 0.5, status="failed" if seed else "interrupted", error="No space left")
    plant(MODELS[0], 0.003, 2, 0.1, **DIVERGED)
    plant(MODELS[1], 0.003, 0, **DIVERGED)
    with pytest.raises(hrope.HropeError, match="finite"):
        train(settings_of(*tiny, f"run_root={tmp_path}/runs", "optim.lr=1e30"))
    plant(MODELS[0], 1e30, 1, **DIVERGED)
    table = tuned()
    statuses = table.query("quantity == 'validation_loss'")["status"].tolist()
    assert statuses == ["ok", "ok", "diverged", "unfinished", "diverged", "diverged"]
    assert one(table, "best_validation_loss").x == 0.003
    note = one(table, "loss").note
    assert "unfinished runs at optim.lr=0.03" in note and "the seeds [2] diverged" in note and "beyond" not in note


def test_unequal_searches_a_tie_of_values_and_the_validation_split_are_flagged(plant, tuned):
    for seed in (0, 1):
        plant(MODELS[0], 0.001, seed)
        plant(MODELS[0], 0.003, seed)
        plant(MODELS[1], 0.01, seed)
    table = tuned(split="validation", checkpoint=[0, "last"]).query("quantity == 'loss_gap'")
    assert table["status"].tolist() == ["ok", "ok"]
    for words in ("not searched equally", "no search of random_axial", "has no winner", "split=validation measures"):
        assert table["note"].str.contains(words).all()


def test_several_settings_are_searched_together(plant, tuned):
    for model, best in zip(MODELS, ((0.001, 8), (0.01, 4)), strict=True):
        for lr, steps in ((0.001, 4), (0.001, 8), (0.01, 4)):
            loss = 1 if (lr, steps) == best else 2
            plant(model, lr, 0, loss, config={"steps": steps}, step=steps, best_validation_loss=lr * steps)
    table = tuned(tune=["optim.lr", "steps"], checkpoint="last")
    assert one(table, "loss_gap").status == "ok"
    chosen = table.query("quantity == 'best_validation_loss'")["variant"].tolist()
    assert chosen == ["optim.lr=0.001, steps=8", "optim.lr=0.01, steps=4"]
    at_best = tuned(tune=["optim.lr", "steps"], checkpoint="best").query("quantity == 'best_validation_loss'")
    assert set(at_best["variant"]) == {"optim.lr=0.001, steps=4"}


def test_a_setting_below_the_tuned_one_that_was_not_searched_is_no_excuse(plant, tuned):
    for model, decay in zip(MODELS, (0.1, 0.0), strict=True):
        for lr in (0.001, 0.01):
            plant(model, lr, 0, lr, config={"optim": {"lr": lr, "weight_decay": decay}})
    row = one(tuned(tune="optim"), "loss_gap")
    assert row.verdict == "not comparable" and "differ in optim.weight_decay;" in row.note


def test_a_recipe_is_tuned_with_all_the_settings_that_it_gives(plant, tuned):
    fast = {"recipe_name": "fast", "optim": {"lr": 0.01, "schedule": "linear", "muon": {"rate": 2}}}
    for model, loss in zip(MODELS, (1, 3), strict=True):
        plant(model, 0.01, 0, 2, config={"optim": {"lr": 0.01}})
        plant(model, 0.01, 0, loss, config=fast)
    table = tuned(tune="recipe")
    assert table.query("quantity == 'best_validation_loss'")["variant"].tolist() == ["recipe=fast", "recipe=standard"]
    assert (one(table, "loss_gap").status, one(table, "loss_gap").model) == ("ok", "hierarchical")


def test_runs_on_a_task_are_tuned_too(plant, tuned):
    (original,) = (ROOT / "tests/formats/3/task").iterdir()
    for lr, loss in ((0.001, 3), (0.003, 1), (0.01, 2)):
        plant("on_task", lr, 0, loss, original=original)
    fresh = [plant("on_task", 0.003, seed, original=original) for seed in (1, 2)]
    table = tuned("task")
    assert one(table, "best_validation_loss").x == 0.003
    assert values(table, "accuracy") == values(analyze(fresh, "task"), "accuracy") != []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tune": "corpus.vocab_size"}, "losses per token do not compare"),
        ({"tune": ["optim.lr", "model.context"]}, "losses per token do not compare"),
        ({"tune": "seed"}, "Seeds are pooled"),
        ({"tune": "optim", "compare": "optim.lr"}, "Give one of the two"),
        ({"tune": "optim.lr"}, "no model has runs at two values"),
        ({"tune": "lr"}, r"The runs differ in: .*optim\.lr"),
    ],
)
def test_a_search_that_cannot_be_made_is_refused(plant, tuned, settings, message):
    plant(MODELS[0], 0.001, 0)
    plant(MODELS[1], 0.01, 0)
    with pytest.raises(hrope.HropeError, match=message):
        tuned(**settings)
