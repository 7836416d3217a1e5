"""The real wandb client: offline, and against the server on loopback."""

import json
import os
import re
import signal
import subprocess

import pandas as pd
import pytest
import yaml

from helpers import ROOT, callbacks, logged_step, manifest, metrics, settings_of, stop_at, wait_for
from services import API_KEY


@pytest.fixture
def logged_in(cli, services):
    cli.program("wandb", "login", "--host", services.url, API_KEY)
    return services


def test_an_offline_sweep_is_viewed_and_synced_with_one_command_each(cli, tiny, logged_in):
    cli.program("wandb", "offline")
    sweep = "-m", "logger=wandb", "probe_documents=8", "optim.lr=0.001,0.002", "seed=0,1"
    output = cli("train", *tiny, *sweep, WANDB_PROJECT="mine", WANDB_TAGS="night").succeeded()
    assert not logged_in.runs and "wandb leet runs/wandb" in output and "wandb sync runs/wandb/offline-run-*" in output

    listed = json.loads(cli.program("wandb", "leet", "runs", "runs/wandb"))["runs"]
    assert sorted(run["name"].split()[0] for run in listed) == [folder.name for folder in cli.runs()]
    history = cli.program("wandb", "leet", "history", "runs/wandb", "--run", listed[0]["run_id"], "--keys", "val_loss")
    assert str(manifest(cli.folder / "runs" / listed[0]["name"].split()[0])["last_validation_loss"]) in history

    cli.program("wandb", "sync", *cli.folder.glob("runs/wandb/offline-run-*"))
    groups = {}
    for run in logged_in.runs.values():
        folder = cli.folder / "runs" / run.config["folder"]
        expected = metrics(folder)
        assert len(run.history) == len(expected) and expected.iloc[-1].notna().all()
        assert {key: run.history[-1][key] for key in expected} == pytest.approx(expected.iloc[-1].to_dict())
        assert run.config["model"] == manifest(folder)["config"]["model"] and run.exit_codes == [0]
        assert run.fields["project"] == "mine" and {"night", "hierarchical"} <= set(run.fields["tags"])
        rate = f"optim.lr={run.config['optim']['lr']}"
        assert rate in run.fields["groupName"] and rate in run.fields["displayName"]
        groups.setdefault(run.fields["groupName"], set()).add(run.config["seed"])
    assert list(groups.values()) == [{0, 1}, {0, 1}]


def test_online_a_resumed_job_continues_its_wandb_run(cli, tiny, logged_in):
    arguments = "train", *tiny, "logger=wandb", "steps=9", "log_every=1", callbacks(stop_at(3), stop_at(6))
    assert cli(*arguments, "logger.mode=offline").code == 143
    assert cli(*arguments).code == 143
    cli(*arguments).succeeded()
    (run,), (folder,) = logged_in.runs.values(), cli.runs()
    assert [row["step"] for row in run.history] == list(range(1, 10)) and run.exit_codes == [143, 0]
    assert [row["train_loss"] for row in run.history] == pytest.approx(metrics(folder)["train_loss"].tolist())


def test_without_a_login_each_segment_is_an_offline_run_with_its_own_id(cli, tiny, services):
    arguments = "train", *tiny, "logger=wandb", callbacks(stop_at(2))
    first = cli(*arguments, WANDB_BASE_URL=services.url)
    assert first.code == 143 and "wandb login" in first.output
    cli(*arguments, WANDB_BASE_URL=services.url).succeeded()
    segments = json.loads(cli.program("wandb", "leet", "runs", "runs/wandb"))["runs"]
    assert sorted(run["exit_code"] for run in segments) == [0, 143] and len({run["run_id"] for run in segments}) == 2
    assert not services.runs


def panel_keys(view):
    """By section, the key that each panel of a saved workspace shows."""
    sections = {}
    for section in view["section"]["panelBankConfig"]["sections"]:
        pattern = r'"(?:metrics|mediaKeys)": \["(.*?)"|"tableKey", (?:"fields": \[\], )?"value": "(.*?)"|"val": "(.*?)"'
        found = (re.findall(pattern, json.dumps(panel))[-1] for panel in section["panels"])
        sections[section["name"]] = list(map("".join, found))
    return sections


def test_an_evaluation_logs_its_findings_and_the_dashboard_shows_what_was_logged(cli, tiny, trained, logged_in):
    assert "Check the entity, the project" in cli("dashboard", "team").failed()
    folders = [trained(*model, *seed) for model in ([], ["model=random_axial"]) for seed in ([], ["seed=1"])]
    arguments = f"runs=[{','.join(map(str, folders))}]", "analysis=[loss,well]", "workers=1", "bootstrap_draws=20"
    assert "Warning: wandb" not in cli("evaluate", *arguments, "max_windows=1").succeeded()
    table = pd.read_csv(cli.folder / "reports/latest/results.csv")
    for run in logged_in.runs_of("results"):
        own = table[(table["run"] == run.config["folder"]) & table["x"].isna()].set_index("quantity")["value"]
        assert [run.history[0][key] for key in ("loss/loss", "well/u_min")] == pytest.approx(
            [own["loss"], own["u_min"]]
        )
    (study,) = logged_in.runs_of("evaluate")
    gaps = table.dropna(subset=["control", "verdict", "value"])
    assert len(gaps) >= 3 and len(logged_in.runs_of("results")) == 4
    for row in gaps.itertuples():
        name = f"{row.analysis}/{row.quantity}/text/hierarchical less random_axial"
        for column in ("value", "ci_low", "ci_high", "p_value", "p_holm", "verdict"):
            assert study.history[0][f"{name}/{column}"] == pytest.approx(getattr(row, column))
    assert 3 < study.history[0]["findings"]["nrows"] < 20

    cli("train", *tiny, "logger=wandb", callbacks("LearningRateMonitor"), "log_every=1").succeeded()
    cli("dashboard", "team").succeeded()
    sections = panel_keys(*logged_in.views)
    assert list(sections) == ["Findings", "Loss", "Other curves", "In detail"]  # the run had no probe of the well
    assert sections["Findings"] == ["findings", "charts/gaps_table", "charts/well_table", "figures/within"]
    (training,) = logged_in.runs_of("train")
    logged = {key for row in training.history for key in row if key[0] != "_"} - {"step", "tokens", "epoch"}
    assert set(sections["Loss"] + sections["Other curves"]) == logged and any(key[:3] == "lr-" for key in logged)
    assert set(sections["In detail"]) <= study.history[0].keys()


def test_under_an_agent_the_metric_and_the_whole_config_arrive_even_from_a_finished_run(cli, tiny, logged_in):
    """The variables and the file are those that `wandb agent` gives to each of its jobs."""
    chosen = {"model": "random_axial", "corpus": "text"}
    (cli.folder / "chosen.yaml").write_text(yaml.safe_dump({key: {"value": value} for key, value in chosen.items()}))
    agent = {"WANDB_SWEEP_ID": "grid", "WANDB_SWEEP_PARAM_PATH": "chosen.yaml", "WANDB_PROJECT": "swept"}
    for name, news in (("first", "Training"), ("again", "Already finished")):
        command = cli("train", *tiny, "logger=wandb", "model=random_axial", **agent, WANDB_RUN_ID=name)
        assert news in command.succeeded()
        run, expected = logged_in.runs[name], manifest(*cli.runs())
        assert run.series("val_loss") == {4: expected["last_validation_loss"]}
        assert (run.fields["sweep"], run.fields["project"], run.config["model"]) == ("grid", "swept", "random_axial")
        assert run.config["settings"]["model"] == expected["config"]["model"]


def test_the_wandb_sweep_file_passes_arguments_that_we_accept():
    sweep = yaml.safe_load((ROOT / "sweeps/wandb/sweep.yaml").read_text())
    assert sweep["command"][-1] == "${args_no_hyphens}"
    chosen = (f"{key}={spec.get('value') or spec['values'][-1]}" for key, spec in sweep["parameters"].items())
    assert settings_of(*chosen).model.name == "random_axial"


def test_wandb_dying_in_mid_run_does_not_end_it(cli, tiny, tmp_path):
    command = cli("train", *tiny, "logger=wandb", "steps=40", "log_every=1", before=short_wandb_waits)
    wait_for(lambda: logged_step(tmp_path))
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,comm="], capture_output=True, text=True).stdout
    helpers = [
        int(pid)
        for pid, parent, name, *_ in map(str.split, table.splitlines())
        if int(parent) == command.pid and "wandb" in name
    ]
    os.kill(*helpers, signal.SIGKILL)
    assert "wandb" in command.succeeded().partition("Warning")[2] and manifest(*cli.runs())["status"] == "finished"


def short_wandb_waits():
    from hrope.runs import tracking

    tracking._START_SECONDS = tracking._FINISH_SECONDS = 3


def test_a_login_without_a_server_falls_back_to_offline(cli, tiny, services):
    login = {"WANDB_API_KEY": API_KEY, "WANDB_BASE_URL": "http://127.0.0.1:9"}
    output = cli("train", *tiny, "logger=wandb", before=short_wandb_waits, **login).succeeded()
    assert "Could not start wandb online" in output and "wandb sync" in output


def test_the_dashboard_asks_for_a_login(cli, services):
    assert "wandb login" in cli("dashboard", "team").failed()


@pytest.mark.parametrize("scale", sorted(file.stem for file in ROOT.glob("conf/scale/*.yaml")))
def test_every_scale_logs_ten_validations(scale):
    settings = yaml.safe_load((ROOT / f"conf/scale/{scale}.yaml").read_text())
    assert settings["steps"] // settings["validate_every"] >= 10
