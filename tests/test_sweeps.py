import json
import os
import signal
import struct
import subprocess

import pandas as pd
import pytest
import yaml

from helpers import ROOT, settings_of, wait_for

ENDLESS = ["seed=0,1,2", "steps=100000", "checkpoint_every=1000"]
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


def manifests(cli):
    return [json.loads((folder / "run.json").read_text()) for folder in cli.runs()]


def training(cli):
    return sum(len((folder / "metrics.csv").read_text().splitlines()) > 1 for folder in cli.runs())


def test_a_failing_job_stops_no_other_and_the_table_tells(cli, tiny):
    cli("train", *tiny, "seed=1").succeeded()
    output = cli("train", "-m", *tiny, "optim.lr=1e30,0.005", "seed=0,1").failed()
    assert "1 finished, 1 skipped, 2 failed" in output and "no longer finite" in output.partition("Sweep")[2]
    assert sorted(manifest["status"] for manifest in manifests(cli)) == ["failed", "failed", "finished", "finished"]


def test_a_job_that_is_killed_fails_alone(cli, tiny):
    sweep = cli("train", "-m", *tiny, "steps=100000,4")
    wait_for(lambda: training(cli))
    os.kill(next(pid for pid, parent in sweep.living().items() if parent == sweep.pid), signal.SIGKILL)
    assert "1 finished, 0 skipped, 1 failed" in sweep.failed() and "killed by SIGKILL" in sweep.output


@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ([], signal.SIGTERM),
        ([], signal.SIGINT),
        ([], signal.SIGKILL),
        (JOBLIB, signal.SIGINT),
        (JOBLIB, signal.SIGKILL),
    ],
    ids=["TERM", "Ctrl-C", "KILL", "joblib Ctrl-C", "joblib KILL"],
)
def test_stopping_a_sweep_saves_its_jobs_and_leaves_no_process(cli, tiny, launcher, number):
    sweep, at_once = cli("train", "-m", *tiny, *ENDLESS, *launcher), 2 if launcher else 1
    wait_for(lambda: training(cli) == at_once)
    (os.killpg if number == signal.SIGINT else os.kill)(sweep.pid, number)  # a terminal signals the whole group
    wait_for(lambda: not sweep.living(), 30)
    assert [(m["status"], m["step"] > 0) for m in manifests(cli)] == [("interrupted", True)] * at_once
    if number != signal.SIGKILL:
        assert sweep.code == 128 + number and f"{at_once} interrupted, {3 - at_once} not started" in sweep.output


def test_a_killed_joblib_worker_costs_no_job(cli, tiny):
    sweep = cli("train", "-m", *tiny, "steps=100", "seed=0,1", *JOBLIB)
    wait_for(lambda: training(cli))
    family = sweep.living()
    os.kill(next(parent for parent in family.values() if family.get(parent) == sweep.pid), signal.SIGKILL)
    assert "0 failed" in sweep.succeeded() and "A worker was killed" in sweep.output
    assert [manifest["status"] for manifest in manifests(cli)] == ["finished"] * 2


def test_jobs_side_by_side_get_their_own_gpus(tmp_path, monkeypatch):
    from hrope.cli.sweep import Sweep

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    sweep = Sweep(tmp_path, [], "joblib", 2, os.getpid())
    with sweep._own_devices(2) as first:
        with sweep._own_devices(2) as second:
            assert [first, second] == [{"CUDA_VISIBLE_DEVICES": "4,5"}, {"CUDA_VISIBLE_DEVICES": "6,7"}]
        with sweep._own_devices(2) as third:
            assert third == second


def test_a_job_also_runs_in_a_fresh_interpreter_as_on_a_gpu(cli, tiny):
    assert "1 finished" in cli("train", "-m", *tiny, before=without_inherited_imports).succeeded()


def without_inherited_imports():
    from hrope.cli import processes

    processes._can_inherit_imports = lambda: False
    processes.serve_job = None


def test_two_jobs_under_ddp_give_exactly_two_runs(cli, tiny):
    output = cli("train", "-m", *tiny, "seed=0,1", "trainer.devices=2", "trainer.accelerator=cpu").succeeded()
    assert output.count("Training runs/") == 2 and [m["status"] for m in manifests(cli)] == ["finished"] * 2


def test_submitit_requeues_a_job_that_runs_out_of_time(cli, tiny, tmp_path):
    sweep = cli(
        "train",
        "-m",
        *tiny,
        "steps=400",
        "validate_every=400",
        "hydra/launcher=submitit_local",
        "hydra.launcher.timeout_min=1",
    )
    wait_for(lambda: training(cli))
    (controller,) = tmp_path.glob("runs/.sweeps/*/.submitit/*/*_submitted.pkl")
    task = subprocess.check_output(["pgrep", "-P", controller.name.partition("_")[0]])
    os.kill(int(task), signal.SIGUSR2)  # the warning that SLURM sends before the time limit
    assert "1 finished" in sweep.succeeded()
    assert "Resuming at step" in "".join(log.read_text() for log in controller.parent.glob("*.err"))


@pytest.mark.parametrize(
    ("name", "jobs"),
    [
        ("paper", 45),
        ("laptop", 9),
        ("indexing", 12),
        ("frequency", 18),
        ("scaling", 18),
        ("schemes", 18),
        ("slurm", 45),
    ],
)
def test_a_dry_run_lists_each_named_study(cli, tmp_path, name, jobs):
    fewer = ["seed=0"] * (name != "laptop")
    output = cli("train", "-m", f"+sweep={name}", "dry_run=true", *fewer).succeeded()
    assert f"all {jobs // (3 if fewer else 1)}, one after another" in output and not (tmp_path / "runs").exists()
    assert {"paper": "81,920,000", "laptop": "1,638,400 1.55e+13"}.get(name, "MB") in " ".join(output.split())


def test_the_command_line_beats_a_study_and_the_scale_beats_the_main_file(cli, tiny):
    cli(
        "train", "+sweep=laptop", *(option for option in tiny if option != "steps=4"), "seed=5", "model=rope"
    ).succeeded()
    assert [(m["config"]["steps"], m["config"]["seed"], m["config"]["model"]["width"]) for m in manifests(cli)] == [
        (20, 5, 32)
    ]


@pytest.mark.parametrize(("scale", "parameters"), [("paper", 51e6), ("125m", 124e6), ("1b", 1.01e9)])
def test_the_large_scales_have_their_sizes(scale, parameters):
    from hrope.model.cost import parameter_count

    assert parameter_count(settings_of(f"scale={scale}").model, 50_257) == pytest.approx(parameters, rel=0.01)


def test_the_wandb_sweep_file_passes_arguments_that_we_accept():
    sweep = yaml.safe_load((ROOT / "sweeps/wandb/sweep.yaml").read_text())
    assert sweep["command"][-1] == "${args_no_hyphens}"
    chosen = (f"{key}={spec.get('value') or spec['values'][-1]}" for key, spec in sweep["parameters"].items())
    assert settings_of(*chosen).model.name == "random_axial"


def read_wandb(file):
    """The records of a .wandb file: after a header, a LevelDB log of protobuf messages."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pending, records = file.read_bytes(), 7, b"", {}
    while offset + 7 <= len(data):
        if -offset % 32768 in range(1, 7):
            offset += -offset % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pending, offset = pending + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if kind in (1, 4):
            record, pending = Record.FromString(pending), b""
            records.setdefault(record.WhichOneof("record_type"), []).append(record)

    def items(entries):
        return {entry.key or "/".join(entry.nested_key): json.loads(entry.value_json) for entry in entries}

    run = records["run"][0].run
    return (
        run,
        items(run.config.update),
        [items(r.history.item) for r in records["history"]],
        records["exit"][0].exit.exit_code,
    )


def test_a_sweep_writes_one_offline_wandb_run_per_job_and_evaluate_one_more(cli, tiny, tmp_path):

    options = ["logger=wandb", "probe_documents=8", "model=hierarchical,random_axial", "seed=0,1"]
    output = cli("train", "-m", *tiny, *options, WANDB_MODE=None, WANDB_API_KEY=None, NETRC="absent").succeeded()
    assert output.count("wandb sync") == 4
    groups, ids = {}, set()
    for folder, manifest in zip(cli.runs(), manifests(cli), strict=True):
        run, config, history, code = read_wandb(*folder.glob("wandb/offline-run-*/*.wandb"))
        assert (config["seed"], config["model"], code) == (manifest["config"]["seed"], manifest["config"]["model"], 0)
        assert run.display_name == folder.name and config["model"]["name"] in run.tags
        expected = pd.read_csv(folder / "metrics.csv")
        assert len(history) == len(expected) and expected.iloc[-1].notna().all()
        assert {key: history[-1][key] for key in expected} == pytest.approx(expected.iloc[-1].to_dict())
        groups.setdefault(run.run_group, []).append(config["model"]["name"])
        ids.add(run.run_id)
    assert sorted(groups.values()) == [["hierarchical"] * 2, ["random_axial"] * 2] and len(ids) == 4

    cli("evaluate", "analysis=loss", "workers=1", "max_documents=5").succeeded()
    run, _, history, _ = read_wandb(*tmp_path.glob("reports/latest/wandb/offline-run-*/*.wandb"))
    assert run.job_type == "evaluate" and {"results/_type", "figures/training/_type"} <= history[0].keys()


def test_each_segment_of_a_resumed_run_has_its_own_wandb_id_and_exit_code(cli, tiny):
    arguments = "train", *tiny, "logger=wandb", "steps=60"
    first = cli(*arguments)
    wait_for(lambda: training(cli))
    os.kill(first.pid, signal.SIGTERM)
    assert first.code == 143
    cli(*arguments).succeeded()
    segments = [read_wandb(file) for file in cli.runs()[0].glob("wandb/offline-run-*/*.wandb")]
    assert sorted(code for *_, code in segments) == [0, 143]
    assert len({run.run_id for run, *_ in segments}) == 2 and len({run.run_group for run, *_ in segments}) == 1


def test_wandb_dying_in_mid_run_does_not_end_it(cli, tiny):
    command = cli("train", *tiny, "logger=wandb", "steps=60", "log_every=1", before=short_wandb_waits)
    wait_for(lambda: training(cli))

    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,comm="], capture_output=True, text=True).stdout
    helpers = [
        int(pid)
        for pid, parent, name, *_ in map(str.split, table.splitlines())
        if int(parent) == command.pid and "wandb" in name
    ]
    os.kill(*helpers, signal.SIGKILL)
    assert "wandb" in command.succeeded().partition("Warning")[2] and manifests(cli)[0]["status"] == "finished"


def short_wandb_waits():
    from hrope.runs import tracking

    tracking._START_SECONDS = tracking._FINISH_SECONDS = 3


def test_a_login_without_a_server_falls_back_to_offline(cli, tiny):
    from hrope.cli.processes import _free_port

    login = {"WANDB_MODE": None, "WANDB_API_KEY": "0" * 40, "WANDB_BASE_URL": f"http://127.0.0.1:{_free_port()}"}
    output = cli("train", *tiny, "logger=wandb", before=short_wandb_waits, **login).succeeded()
    assert "Could not start wandb online" in output and "wandb sync" in output


def test_the_dashboard_plots_metrics_that_runs_log(cli, trained):
    from hrope.report.panels import build_workspace

    logged = (trained() / "metrics.csv").read_text().splitlines()[0].split(",")
    view = json.dumps(build_workspace("team", "project")._to_model().model_dump(mode="json"))
    assert all(f'"{metric}"' in view for metric in set(logged) - {"tokens"})
    assert "wandb login" in cli("dashboard", "team", WANDB_API_KEY=None, NETRC="absent").failed()
