"""hrope-benchmark: its arms, its search, and its verdicts on a planted winner."""

import json
import os
import pickle
import re
import shutil
import signal
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import hrope
from helpers import Commands, manifest, wait_for
from hrope.analyses.task import accuracy_at_twice_the_size
from hrope.benchmark import plan, scores, summary, timing
from hrope.cli.benchmark import Request
from hrope.core.errors import HropeError
from hrope.evaluation import measurement
from hrope.evaluation.groups import DisplayNames
from hrope.evaluation.rows import COLUMNS, as_frame
from hrope.evaluation.verdicts import judge

IDEAS = """
import torch
import hrope

def first_of_paragraph(rng, size):
    "No token marks the boundary, so only a model with the true labels can know which token opens the paragraph."
    lengths = rng.integers(2, 5 * size, 2)
    first, second = (rng.integers(1, 9, n).tolist() for n in lengths)
    return [first, [*second, 0, second[0]]], [len(first) + len(second) + 1]

copy = first_of_paragraph

class ReadsFirst(hrope.Encoding):
    "Sends all attention to the first token of the query's paragraph."
    axes = ("paragraph",)

    def bias(self, coords):
        paragraph = coords["paragraph"]
        opens = torch.cat((torch.ones_like(paragraph[:, :1]), paragraph.diff()), dim=1) != 0
        return 20.0 * (opens[:, None, :] & (paragraph[:, :, None] == paragraph[:, None, :]))[:, None]

class Flat(hrope.encodings.Rope):
    pass

def successor(rng, size):
    "An untrained model repeats its input, so the answer is the next token id."
    token = int(rng.integers(1, 5))
    return [[token] * 3 * size + [token + 1]], [3 * size]

class Leaks(hrope.Encoding):
    def rotate(self, q, k, x, coords):
        return q + q.roll(-1, dims=2), k
"""
SMALL = "model.layers=1", "model.width=16", "optim.warmup_steps=2", "batch_size=16"
RATES = 1e-6, 0.02
PLANTED = (
    *("encoding=ideas.ReadsFirst", "task=ideas.first_of_paragraph", "corpus=null", "steps=30", *SMALL),
    *(f"optim.lr={RATES[0]},{RATES[1]}", "validate_every=30", "validation_windows=32"),
    *("evaluation.max_documents=100", "seed=0,1,2,3,4", "tune=null"),
)


def quickly():
    """Worker processes take longer to start than these runs take to measure, and no test needs exact speeds."""
    measurement._PARTS_PER_WORKER = 10**6
    timing._SECONDS_FOR_EACH_ARM = 0


def read(folder):
    table = pd.read_csv(folder / "reports/benchmark/results.csv")
    return table.fillna(dict.fromkeys(("run", "control", "verdict", "question"), ""))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A benchmark that was stopped during its search and continued, with the output of both commands."""
    cli = Commands(folder := tmp_path_factory.mktemp("benchmark"))
    (folder / "ideas.py").write_text(IDEAS)
    try:
        stopped = cli("benchmark", *PLANTED)
        wait_for(lambda: any(folder.glob("benchmark_runs/*/last.safetensors")) or not stopped.process.is_alive())
        stopped.process.terminate()
        assert stopped.code == 128 + signal.SIGTERM, stopped.output
        return folder, stopped.output, cli("benchmark", *PLANTED, before=quickly).succeeded()
    finally:
        cli.end_all()


def test_a_planted_winner_is_found_and_its_control_is_not(planted):
    folder, first, second = planted
    assert first.index("no fault found") < first.index(" 14 ") < first.index("Searching")
    assert 0 < int(re.search(r"(\d+) are left", " ".join(second.split()))[1]) < 14

    table = read(folder)
    assert tuple(table.columns) == COLUMNS
    gaps = table.query("verdict != ''").set_index(["model", "control"])
    assert set(gaps["quantity"]) == {"mean_accuracy_gap"} and set(gaps["n_seeds"]) == {5}
    assert gaps["verdict"]["ReadsFirst", "rope"] == gaps["verdict"]["ReadsFirst", "random_ReadsFirst"] == "yes"
    assert gaps["verdict"]["random_ReadsFirst", "rope"] != "yes" and len(gaps) == 3
    assert re.search(r"\n  1\. ReadsFirst .* \d of 5 +\+0\.\d+ \[.*\] .* better\n +less random_.* better\n", second)
    assert re.search(r"ReadsFirst +optim.lr=0.02\n +optim.lr is the highest that was tried", second)
    ranks = table.query("quantity == 'rank'").set_index("model")["value"]
    assert (ranks["ReadsFirst"], ranks["rope"]) == (1, 2) and "hrope-train" not in second
    for name in ("figures/benchmark.png", "figures/benchmark.pdf", "tables/benchmark.tex"):
        assert (folder / "reports/benchmark" / name).stat().st_size
    page = (folder / "reports/benchmark/report.html").read_text()
    assert (
        "Is the encoding better than the baseline?" in page
        and "figures/benchmark.pdf" in page
        and "not matched" not in page
    )

    # The score is the mean over the sizes and the fresh seeds, and never holds the seed of the search.
    runs = {path.name: manifest(path)["config"] for path in (folder / "benchmark_runs").iterdir()}
    trained = sorted((config["seed"], config["optim"]["lr"]) for config in runs.values())
    assert trained == sorted(3 * [*((100, rate) for rate in RATES), *((seed, RATES[1]) for seed in range(5))])
    each = table.query("quantity == 'accuracy' and run != ''")
    assert {runs[name]["seed"] for name in each["run"]} == {0, 1, 2, 3, 4}
    means = table.query("quantity == 'mean_accuracy' and run == ''").set_index("model")["value"]
    assert means.to_dict() == pytest.approx(each.groupby("model")["value"].mean().to_dict())
    solved = table.query("quantity == 'seeds_solved'").set_index("model")["value"]
    assert (
        solved.to_dict() == (each.query("x == 1").set_index("model")["value"] >= 0.95).groupby("model").sum().to_dict()
    )
    assert solved["ReadsFirst"] > solved["rope"]
    assert means["ReadsFirst"] > 0.9 > 0.5 > means["rope"]
    counted = {config["model"]["name"] for config in runs.values()}, table.query("quantity == 'parameters'")["value"]
    assert counted[0] == {"rope", "hierarchical", "random_axial"}
    assert set(counted[1]) == {manifest(folder / "benchmark_runs" / name)["parameters"] for name in runs}


def test_only_a_missing_run_goes_to_the_launcher_and_a_diverged_arm_keeps_its_label(planted, cli, tmp_path):
    shutil.copytree(planted[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".log*"))
    for path in tmp_path.glob("benchmark_runs/random_ReadsFirst-*-seed100-*"):
        diverged = {"status": "failed", "has_diverged": True}
        (path / "run.json").write_text(json.dumps(manifest(path) | diverged))
    shutil.rmtree(*tmp_path.glob("benchmark_runs/ReadsFirst-*-seed3-*"))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("benchmark_runs/*/*.safetensors")}
    labels = "labels={ReadsFirst:Ours,random_ReadsFirst:Control,rope:RoPE,first_of_paragraph:Opening}"
    output = cli(
        "benchmark", *PLANTED, labels, "hydra/launcher=submitit_local", "logger=wandb", before=quickly
    ).succeeded()
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert len(list(tmp_path.glob("benchmark_runs/.sweeps/*/.submitit/*/*_submitted.pkl"))) == 1
    assert "1 are left" in " ".join(output.split()) and re.search(r"Control +diverged", output)
    assert "Accuracy on Opening" in output and re.search(r"less RoPE .*\n.*\n  1\. Ours .* better\n", output)
    logged = tmp_path.glob("reports/benchmark/wandb/offline-run-*/files/media/images/figures/benchmark*.png")
    assert len(list(logged)) == 1
    now = read(tmp_path)
    then = read(planted[0]).query("model == 'ReadsFirst' and control == 'rope'")
    assert now.query("model == 'Ours' and control == 'RoPE'")["value"].tolist() == then["value"].tolist()
    assert set(now["control"]) == {"", "RoPE"} and set(now["corpus"]) == {"Opening"}


def test_a_damaged_run_is_named_and_not_left_out(planted, cli, tmp_path):
    shutil.copytree(planted[0], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".log*"))
    (damaged,) = tmp_path.glob("benchmark_runs/rope-*-seed1-*")
    (damaged / "best.safetensors").rename(damaged / "last.safetensors")
    data = manifest(damaged)
    data["config"]["model"]["axes"]["token"]["base"] = 3
    (damaged / "run.json").write_text(json.dumps(data))
    assert f"{damaged.name}/last.safetensors, the model does not give" in cli("benchmark", *PLANTED).failed()


def without_pictures():
    """The figures are still drawn, but laying them out takes seconds."""
    from matplotlib.figure import Figure

    quickly()
    Figure.savefig = lambda *_, **__: None


def test_each_arms_losses_are_one_family_and_a_control_waits_for_a_win(cli, tmp_path, prose):
    text = "task=null", "corpus=text", f"corpus.path={prose}", "scale=tiny", "model.context=32", "steps=3", *SMALL
    few = "optim.lr=0.001,0.01", "seed=0,1", "evaluation.max_documents=12", "validation_windows=4", "tune=null"
    output = cli("benchmark", "model=rope_2d,learned", *text, *few, before=without_pictures).succeeded()
    table = read(tmp_path)
    tested = table.dropna(subset="p_value").sort_values("p_value")
    pairs = set(product(("rope_2d", "learned"), ("loss_gap", "best_loss_beyond_gap")))
    assert set(zip(tested["model"], tested["quantity"], strict=True)) == pairs
    for _, own in tested.groupby("model"):
        by_hand = np.maximum.accumulate(own["p_value"] * np.arange(len(own), 0, -1)).clip(upper=1)
        assert own["p_holm"].tolist() == pytest.approx(by_hand.tolist())
    assert "yes" not in set(tested.query("model == 'rope_2d'")["verdict"])
    assert not list(tmp_path.glob("benchmark_runs/random_*"))
    beyond = table.query("quantity.str.contains('loss_beyond') and model == 'learned' and control == run == ''")
    beyond = beyond.set_index("quantity")["value"]
    assert np.isnan(beyond["loss_beyond"]) and beyond["best_loss_beyond"] == beyond["loss_beyond_interpolated"]
    assert "hrope-evaluate runs=benchmark_runs_trend trend=steps baseline=rope" in output
    losses = table.query("analysis == quantity == 'loss' and run != ''").groupby("model")["value"].agg(list)
    gap = tested.query("model == 'learned' and quantity == 'loss_gap'").iloc[0]
    assert gap.value == pytest.approx(np.mean(losses["learned"]) - np.mean(losses["rope"]))
    assert gap.ci_high - gap.value >= stats.sem(np.subtract(losses["learned"], losses["rope"]))


@pytest.mark.parametrize(
    ("quantity", "higher", "lower"),
    [("mean_accuracy", "yes", "no"), ("saved_near", "yes", "no"), ("loss", "no", "yes")],
)
def test_better_means_a_higher_accuracy_but_a_lower_loss(quantity, higher, lower):
    def judged(question, value, p, p_beyond=1):
        margin = {"margin": 2, "p_beyond": p_beyond}
        gap = {"quantity": f"{quantity}_gap", "value": value, "ci_low": -2, "ci_high": 2, "p": p, "status": "ok"}
        arms = {"model": "a", "control": "b", "sides": frozenset(), "flags": (), "stands_alone": True}
        rows = as_frame([gap | arms | {"x_title": "", "is_task": False, "needs_seeds": False} | margin])
        return judge(rows, [replace(question, differences={("", f"{quantity}_gap", "a", "b")})])["verdict"].item()

    for question in summary.QUESTIONS:
        verdicts = [judged(question, *case) for case in ((1, 0.01), (-1, 0.01), (1, 0.051))]
        assert verdicts == [higher, lower, "not significant"]
        assert judged(question, 1, 0.01, p_beyond=0.04) == "equivalent"
        assert judged(replace(question, least_tests=6), 1, 0.01, p_beyond=0.01) == "not significant"


def with_a_planted_leaderboard():
    """RoPE's entry has a hopeless learning rate, and scores that the runs will not bear out."""
    without_pictures()
    setting = json.dumps({"optim.lr": RATES[0], "model.axes.token.base": 100})
    lines = {"model": ["rope", "cope", "fox"], "value": [0.9, 1.01, 0.5], "lowest": 0.8, "highest": 1}
    published = pd.DataFrame(lines | {"corpus": "successor", "quantity": "mean_accuracy", "setting": setting})
    Request._published = lambda *_: published


def test_rope_with_another_base_is_never_better_even_than_a_badly_tuned_rope(cli, tmp_path):
    (tmp_path / "ideas.py").write_text(IDEAS)
    trial = "encoding=ideas.Flat", "+model.encoding.base=37", "task=ideas.successor", *PLANTED[2:-1]
    output = cli("benchmark", *trial, before=with_a_planted_leaderboard).succeeded()
    table = read(tmp_path)
    gaps = table.query("quantity == 'mean_accuracy_gap'").set_index("control")
    assert gaps["value"]["rope"] > 0.3
    twin = gaps.loc["rope as in Flat [base=37]"]
    assert (twin["value"], twin["verdict"]) == (0, "equivalent") and "yes" not in set(table["verdict"])
    settings = table.query("quantity == 'setting'").set_index("model")["variant"].map(json.loads)
    assert settings["rope as in Flat [base=37]"] == {"optim.lr": RATES[1], "model.axes.token.base": 37}
    assert not list(tmp_path.glob("benchmark_runs/rope-*seed100*")) and "from the leaderboard" in output

    ranks = table.query("quantity == 'rank'").set_index("model")["value"]
    assert ranks["Flat [base=37]"] == 2
    assert "The best of 4 is cope" in output and "disagrees with the leaderboard" in " ".join(output.split())


def test_the_accuracy_at_twice_the_size_chooses_among_runs_that_solve_a_task(planted, monkeypatch):
    monkeypatch.chdir(planted[0])
    monkeypatch.syspath_prepend(planted[0])
    monkeypatch.setattr(plan, "accuracy_at_twice_the_size", lambda run: -run.settings.optim.lr)
    assert Request(list(PLANTED)).entries(DisplayNames())[0].chosen == {"optim.lr": RATES[1]}
    monkeypatch.setattr(plan, "SOLVED", 0)
    assert Request(list(PLANTED)).entries(DisplayNames())[0].chosen == {"optim.lr": RATES[0]}

    (folder,) = planted[0].glob("benchmark_runs/rope-*-seed0-*")
    table = hrope.analyze(folder, "task", split="validation", max_documents="all", allow_code=True, bootstrap_draws=0)
    at_twice = table.query("quantity == 'accuracy' and x == 2")["value"].iloc[0]
    assert accuracy_at_twice_the_size(hrope.load_run(folder, allow_code=True)) == pytest.approx(at_twice)


def test_a_leak_stops_it_before_any_training(cli, tmp_path):
    (tmp_path / "ideas.py").write_text(IDEAS)
    assert "later" in cli("benchmark", "encoding=ideas.Leaks", "task=copy", "corpus=null").failed()
    assert not (tmp_path / "benchmark_runs").exists() and not (tmp_path / "reports").exists()


@pytest.fixture
def entries(tmp_path, monkeypatch):
    (tmp_path / "arm_ideas.py").write_text(IDEAS)
    monkeypatch.syspath_prepend(tmp_path)
    base = "task=copy", "corpus=null", "seed=0,1", "optim.lr=0.1,0.2"
    return lambda *words, labels=None: Request([*base, *words]).entries(DisplayNames(labels))


def test_an_encodings_own_settings_reach_only_it_and_all_others_reach_every_arm(entries):
    found = entries("encoding=arm_ideas.Flat", "+model.encoding.base=50,500", "model=rope_2d", "model.layers=3")
    models = {entry.arm.name: entry.settings.model for entry in found}
    assert list(models) == ["rope", "Flat [base=50]", "Flat [base=500]", "rope_2d", "random_rope_2d"]
    assert [model.encoding and model.encoding.model_extra["base"] for model in models.values()] == [
        *(None, 50, 500, 100, 100)
    ]
    assert {model.layers for model in models.values()} == {3}
    assert [entry.arm.control for entry in found] == ["", "", "", "random_rope_2d", ""]


def test_the_check_of_a_win_gives_rope_the_winners_learning_rate_and_its_own_base(entries, prose):
    found = entries("model=hierarchical", "task=null", "corpus=text", f"corpus.path={prose}", "scale=tiny")
    best = {"optim.lr": 0.1, "model.axes.token.base": 1000}, {"optim.lr": 0.2, "model.axes.token.base": 100}
    rope, winner = (replace(entry, grid=[values]) for entry, values in zip(found, best, strict=False))
    win = {"model": "hierarchical", "corpus": winner.corpus, "question": summary.AGAINST_BASELINE.text}
    rows = pd.DataFrame([win | {"verdict": "yes"}])
    _, ours, ropes, _ = map(str.split, summary.Benchmark(entries=[rope, winner]).checks_of_wins(rows))
    assert {"model=hierarchical", "++optim.lr=0.2", "++model.axes.token.base=100"} <= set(ours)
    assert {"model=rope", "++optim.lr=0.2", "++model.axes.token.base=1000"} <= set(ropes)


def test_a_users_setting_and_a_built_ins_are_searched_with_the_learning_rate(entries):
    own = "encoding=arm_ideas.Flat", "+model.encoding.base=50,500", "tune=model.encoding.base"
    baseline, flat, rope = entries(*own, "model=rope", "baseline=fox")
    tried = [(job.settings.optim.lr, job.settings.model.encoding.base) for job in flat.search_jobs]
    assert (flat.arm.name, tried) == ("Flat", [(0.1, 50), (0.1, 500), (0.2, 50), (0.2, 500)])
    assert {job.settings.model.encoding.gate_bias for job in baseline.search_jobs} == {0, 5}
    assert len({job.settings.model.axes["token"].base for job in rope.search_jobs}) == 4
    assert [len(entry.grid) for entry in entries("model=fox", "model.encoding.gate_bias=3")] == [8, 2]
    assert [len(entry.grid) for entry in entries("model=rope_2d,random_rope_2d")] == [8, 6, 6]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "Name an encoding"),
        (("model=rope",), "is the baseline"),
        (("model=fox", "task=null"), "nothing to train on"),
        (("model=fox", "steps=1,2"), "give it one value"),
        (("model=fox", "graft=x"), "has no setting graft"),
        (("model=fox", "repeat=runs"), "has no setting repeat"),
        (("model=fox", "optim.lr=0.1"), "two learning rates"),
        (("model=fox", "seed=0,102"), "without the search's .100"),
        (("model=rope", "model.axes.token.base=10000"), "would be the same runs"),
        (("model=fox", "tune=model.encoding.gate_bias"), "needs the values"),
        (("model=cope", "baseline=cope"), "cope is the baseline"),
        (("model=fox", "scale=laptop"), "no effect with corpus=null"),
        (("model=fox", "task=copy,arm_ideas.copy"), "the same short name"),
    ],
)
def test_a_trial_that_would_mislead_is_refused(entries, words, message):
    with pytest.raises(HropeError, match=message):
        entries(*words)


def test_a_label_must_name_an_arm_and_must_not_join_two(entries):
    with pytest.raises(HropeError, match="Did you mean 'fox'"):
        entries("model=fox", labels={"foxx": "FoX"})
    with pytest.raises(HropeError, match="the same name"):
        entries("model=fox,cope", labels={"fox": "cope"})


def test_steps_on_a_gpu_are_timed_in_another_process(entries, monkeypatch):
    found = pickle.loads(pickle.dumps(entries("encoding=arm_ideas.Flat", *SMALL)))  # as they travel there
    rope, flat = timing.apart(timing.speeds, found)
    assert rope.value == 1 and 0 < flat.low < flat.high
    monkeypatch.setattr(timing, "choose_device", lambda *_: "cuda")
    assert timing.apart(lambda _: os.getpid(), [SimpleNamespace(settings=found[0].settings)]) != os.getpid()


def test_only_a_trial_at_the_leaderboards_settings_takes_the_baselines_values_from_it(entries):
    rates = "optim.lr=0.001,0.003,0.01"
    rope, changed = entries("model=cope", "model.encoding.positions=16", rates, "run_root=elsewhere")
    assert (len(rope.grid), len(changed.grid), rope.search_jobs) == (1, 3, [])
    assert rope.grid[0] in plan.grid_of({"optim.lr": [0.001, 0.003, 0.01]} | rope.arm.searched)
    assert set(rope.published["corpus"]) == {"copy"} and {"rope", "cope"} <= set(rope.published["model"])
    for other in ("steps=601", "model.layers=3", "task=arm_ideas.copy", "optim.lr=0.001,0.01"):
        rope, _ = entries("model=fox", rates, other)
        assert rope.published.empty and len(rope.grid) > 4


def test_a_large_search_on_a_task_passes_over_values_that_only_some_seeds_solve(entries, monkeypatch):
    """The highest learning rate carries furthest, but fails at one seed. The base 100 comes next."""
    rope, fox = entries("model=fox", "optim.lr=0.1,0.2,0.3")
    assert (len(rope.search_jobs), len(fox.search_jobs)) == (36, 6)
    settings = {job.folder: job.settings for job in rope.search_jobs}

    def planted(folder):
        config = settings[folder]
        accuracy = 0.5 if (config.optim.lr, config.seed) == (0.3, 102) else 1
        last = {"last_validation_loss": 1 - accuracy, "last_validation_accuracy": accuracy}
        return SimpleNamespace(config=config, status="finished", has_diverged=False, **last)

    monkeypatch.setattr(plan, "read_manifest", planted)
    monkeypatch.setattr(plan, "load_run", lambda folder, **_: settings[folder])
    monkeypatch.setattr(
        plan, "accuracy_at_twice_the_size", lambda run: run.optim.lr + 0.01 * (run.model.axes["token"].base == 100)
    )
    assert rope.chosen == {"optim.lr": 0.2, "model.axes.token.base": 100}


def test_a_control_that_is_on_trial_itself_does_not_join_again_after_a_win(entries, monkeypatch):
    won = pd.DataFrame({"model": ["rope_2d"], "control": "rope", "corpus": "copy"})
    monkeypatch.setattr(scores, "score", lambda *_: SimpleNamespace(rows=won))
    monkeypatch.setattr(scores, "wins", lambda rows: rows)
    assert [entry.arm.name for entry in scores.needed_controls(entries("model=rope_2d"), None)] == ["random_rope_2d"]
    assert scores.needed_controls(entries("model=rope_2d,random_rope_2d"), None) == []
