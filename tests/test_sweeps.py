import json
import os
import re
import signal
import time
from types import SimpleNamespace

import pytest

from helpers import manifest, settings_of, wait_for
from hrope.cli.compose import combinations, compose, sweep_axes, train_settings

ENDLESS = ["seed=0,1,2", "steps=100000", "checkpoint_every=1000"]
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
BASIC = ["hydra/launcher=basic"]


def with_two_cores():
    import hrope.training.sweep

    hrope.training.sweep.cpu_count = lambda: 2


def with_one_core():
    import hrope.training.sweep

    hrope.training.sweep.cpu_count = lambda: 1


def with_brief_waits():
    import submitit

    submitit.Job._results_timeout_s = 0.2  # for the result of a job that has died


def manifests(cli):
    return [json.loads((folder / "run.json").read_text()) for folder in cli.runs()]


def training(cli):
    return sum(len((folder / "metrics.csv").read_text().splitlines()) > 1 for folder in cli.runs())


def test_a_failing_job_stops_no_other_and_the_table_tells(cli, tiny):
    cli("train", *tiny, "seed=1").succeeded()
    output = cli("train", "-m", *tiny, "optim.lr=1e30,0.005", "seed=0,1").failed()
    assert "1 finished, 1 skipped, 2 failed" in output and "no longer finite" in output.partition("Sweep")[2]
    assert sorted(m["status"] for m in manifests(cli)) == ["failed", "failed", "finished", "finished"]


def test_the_table_has_each_result_and_a_run_that_is_listed_twice_is_trained_once(cli, tiny, trained):
    output = cli("train", "-m", *tiny, "seed=0,1", "corpus.workers=1,2", before=with_two_cores).succeeded()
    assert "4 job(s), 2 at a time" in output and "2 finished, 2 skipped" in output
    for seed in (0, 1):
        loss = manifest(trained(f"seed={seed}"))["last_validation_loss"]
        assert len(re.findall(rf"seed={seed} corpus.workers=\d +\w+ +loss {loss:.3f} ", output)) == 2


def test_on_a_terminal_each_running_job_has_a_bar(cli, tiny):
    output = cli("train", "-m", *tiny, "seed=0,1", "steps=30", FORCE_COLOR="1", TERM="xterm", COLUMNS="200").succeeded()
    plain = re.sub(r"\x1b\[[\d;?]*\w", "", output)
    assert re.search(r"seed=1 [━╸╺ ]+ +\d+/30 +loss", plain) and "step 1/30" not in plain and "2 finished" in plain


@pytest.mark.parametrize(
    ("overrides", "threads", "gigabytes", "gpus", "room"),
    [
        ([], "", 64, 0, 16),
        ([], "4", 64, 0, 4),
        ([], "", 8, 0, 5),
        (["scale=1b"], "", 64, 0, 1),
        (["trainer.devices=2"], "", 64, 0, 8),
        (["trainer.devices=2"], "", 64, 8, 4),
        (["trainer.devices=[1]"], "", 64, 8, 1),
        ([], "", 64, 1, 4),
        ([], "", 64, 4, 8),
        (["scale=1b"], "", 64, 2, 2),
    ],
)
def test_a_sweep_fills_the_cores_or_the_gpus_within_the_memory(overrides, threads, gigabytes, gpus, room, monkeypatch):
    from hrope.training import sweep

    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(sweep, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": gigabytes * 10**6}.get)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    monkeypatch.setattr("torch.cuda.is_available", lambda: gpus > 0)
    assert sweep.room_for(settings_of(*["scale=tiny"] * ("scale=1b" not in overrides), *overrides)) == room


def test_a_job_that_is_killed_fails_alone(cli, tiny):
    sweep = cli("train", "-m", *tiny, "steps=100000,4", before=with_one_core)
    wait_for(lambda: training(cli))
    os.kill(next(pid for pid, parent in sweep.living().items() if parent == sweep.pid), signal.SIGKILL)
    assert "1 finished, 0 skipped, 1 failed" in sweep.failed() and "killed by SIGKILL" in sweep.output


@pytest.mark.parametrize(
    ("launcher", "number"),
    [(BASIC, signal.SIGTERM), (JOBLIB, signal.SIGINT), ([], signal.SIGKILL)],
    ids=["basic TERM", "joblib Ctrl-C", "KILL"],
)
def test_stopping_a_sweep_saves_its_jobs_and_leaves_no_process(cli, tiny, launcher, number):
    sweep = cli(
        "train", "-m", *tiny, *ENDLESS, *launcher, before=with_one_core if launcher == JOBLIB else with_two_cores
    )
    at_once = 1 if launcher == BASIC else 2
    wait_for(lambda: training(cli) == at_once)
    (os.killpg if number == signal.SIGINT else os.kill)(sweep.pid, number)  # a terminal signals the whole group
    wait_for(lambda: not sweep.living(), 30)
    assert [(m["status"], m["step"] > 0) for m in manifests(cli)] == [("interrupted", True)] * at_once
    if number != signal.SIGKILL:
        assert sweep.code == 128 + number and f"{at_once} interrupted, {3 - at_once} not started" in sweep.output


def test_jobs_side_by_side_get_their_own_gpus(monkeypatch):
    from hrope.training.plan import Outcome
    from hrope.training.sweep import Sweep

    def train(settings):
        time.sleep(0.2 if settings.seed == 1 else 1)  # so the third job takes the second job's place
        return Outcome("finished", os.environ["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr("hrope.training.processes._start_method", lambda: "fork")
    sweep = Sweep([("job", settings_of("trainer.devices=2", f"seed={seed}")) for seed in range(3)])
    monkeypatch.setattr("hrope.training.processes.train", train)
    sweep.run(at_once=2)
    assert [outcome.detail for outcome in sweep.outcomes] == ["4,5", "6,7", "6,7"]


@pytest.mark.parametrize(
    ("platform", "gpus", "method"), [("linux", 0, "fork"), ("linux", 1, "spawn"), ("darwin", 0, "spawn")]
)
def test_on_a_mac_or_a_gpu_a_job_is_not_forked(platform, gpus, method, monkeypatch):
    """test_own_code.py trains a sweep under either method."""
    from hrope.training import processes

    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert processes._start_method() == method


def test_two_jobs_under_ddp_give_exactly_two_runs(cli, tiny):
    output = cli("train", "-m", *tiny, "seed=0,1", "trainer.devices=2", "trainer.accelerator=cpu").succeeded()
    assert output.count("Training runs/") == 2 and [m["status"] for m in manifests(cli)] == ["finished"] * 2


def test_submitit_requeues_a_job_that_runs_out_of_time_while_an_earlier_job_has_died(cli, tiny, tmp_path):
    steps = "steps=100000,60", "validate_every=60"
    sweep = cli("train", "-m", *tiny, *steps, "hydra/launcher=submitit_local", before=with_brief_waits)

    def tasks():
        """Those of the jobs, in the order of their submission."""
        files = sorted(tmp_path.glob("runs/.sweeps/*/.submitit/*/*_submitted.pkl"), key=os.path.getmtime)
        children = {parent: pid for pid, parent in sweep.living().items()}
        return [children[job] for job in (int(file.parent.name) for file in files) if job in children]

    wait_for(lambda: len(tasks()) == 2)
    first, second = tasks()
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: training(cli))
    os.kill(second, signal.SIGUSR2)  # the warning that SLURM sends before the time limit
    assert "1 finished, 0 skipped, 1 failed" in sweep.failed() and "left no outcome" in sweep.output
    assert "Resuming at step" in "".join(log.read_text() for log in tmp_path.glob("runs/.sweeps/*/.submitit/*/*.err"))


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
def test_each_named_study_has_its_documented_size_and_valid_jobs(name, jobs):
    params = compose("train", [f"+sweep={name}"]).hydra.sweeper.params
    every = combinations(sweep_axes([f"{key}={value}" for key, value in params.items()]))
    assert len(every) == jobs and train_settings(compose("train", every[-1])).seed == 2


def test_a_dry_run_lists_the_jobs_of_a_study_and_their_sum(cli, tmp_path):
    output = " ".join(cli("train", "-m", "+sweep=laptop", "dry_run=true", "seed=0").succeeded().split())
    assert "1,638,400 1.55e+13" in output and "all 3, one after another 4,915,200" in output
    assert not (tmp_path / "runs").exists()


def test_the_command_line_beats_a_study_and_the_scale_beats_the_main_file(cli, tiny):
    cli(
        "train", "+sweep=laptop", *(option for option in tiny if option != "steps=4"), "seed=5", "model=rope"
    ).succeeded()
    assert [(m["config"]["steps"], m["config"]["seed"], m["config"]["model"]["width"]) for m in manifests(cli)] == [
        (20, 5, 32)
    ]


@pytest.mark.parametrize(("scale", "parameters"), [("paper", 51e6), ("125m", 124e6), ("1b", 1.01e9)])
def test_the_large_scales_have_their_sizes(scale, parameters):
    from hrope.evaluation.cost import parameter_count

    assert parameter_count(settings_of(f"scale={scale}").model, 50_257) == pytest.approx(parameters, rel=0.01)


def test_stopping_a_submitit_sweep_cancels_its_jobs(cli, tiny, tmp_path):
    sweep = cli("train", "-m", *tiny, "steps=100000", "hydra/launcher=submitit_local")
    wait_for(lambda: len(sweep.living()) == 3)  # the sweep, submitit's controller and its task
    wait_for(lambda: list(tmp_path.glob("runs/.sweeps/*/.submitit/*/*_submitted.pkl")))
    os.kill(sweep.pid, signal.SIGTERM)
    assert sweep.code == 128 + signal.SIGTERM and "1 interrupted" in sweep.output
    wait_for(lambda: not sweep.living(), 30)


def test_a_slurm_sweep_follows_the_devices_and_prepares_its_corpora_before_it_submits(cli, tiny, tmp_path):
    """The mock for sbatch notes what it is given and which stores exist by then, and refuses the job."""
    (tmp_path / "bin").mkdir()
    for name in ("sbatch", "srun"):
        (tmp_path / "bin" / name).write_text(
            '#!/bin/sh\ncat "$1" > submitted.txt; ls cache/stores >> submitted.txt; exit 1\n'
        )
        (tmp_path / "bin" / name).chmod(0o755)
    arguments = "train", "+sweep=slurm", *tiny, "seed=0", "model=rope", "cache_dir=cache"
    assert "one number each" in cli(*arguments, "trainer.devices=[0,1]").failed()
    cli(*arguments, "trainer.devices=2", PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}").failed()
    submitted = (tmp_path / "submitted.txt").read_text()
    assert "--gpus-per-node=2" in submitted and "--ntasks-per-node=2" in submitted and "\ntext-" in submitted


def test_a_slurm_sweep_waits_for_the_job_beside_a_dead_one_and_cancels_it_on_a_signal(cli, tiny, tmp_path):
    mocks = {
        "srun": "",
        "sbatch": "echo Submitted batch job 7",
        "sacct": "printf 'JobID|State|NodeList\\n7_0|FAILED|a\\n7_1|RUNNING|a\\n'",
        "scancel": 'echo "$@" > cancelled.txt',
    }
    for name, script in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    arguments = "train", "-m", *tiny, "seed=0,1", "hydra/launcher=submitit_slurm"
    sweep = cli(*arguments, before=with_brief_waits, PATH=f"{tmp_path}:{os.environ['PATH']}")
    wait_for(lambda: "The launcher stopped" in sweep.output)
    sweep.process.join(1)
    assert sweep.process.is_alive()
    os.kill(sweep.pid, signal.SIGTERM)
    assert sweep.code == 128 + signal.SIGTERM and sorted((tmp_path / "cancelled.txt").read_text().split()) == [
        "7_0",
        "7_1",
    ]


TASKS = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "study", "SLURM_JOB_ID": "7"}
FIRST_TASK = TASKS | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


@pytest.mark.parametrize(
    ("environment", "devices"),
    [(TASKS, 1), (FIRST_TASK | {"SLURM_JOB_NAME": "interactive"}, 1), (FIRST_TASK | {"ENVIRONMENT": "BATCH"}, 2)],
    ids=["salloc", "interactive", "sbatch"],
)
def test_in_a_slurm_job_without_srun_the_command_starts_its_own_processes(cli, tiny, environment, devices):
    cli("train", *tiny, f"trainer.devices={devices}", **environment).succeeded()
    assert [m["status"] for m in manifests(cli)] == ["finished"]


def test_the_tasks_of_srun_train_one_run_together_or_are_refused(cli, tiny):
    from hrope.training.processes import free_port

    shared = FIRST_TASK | {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0", "MASTER_PORT": str(free_port())}
    tasks = [shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    for task, starter in (*((task, "srun") for task in tasks), ({"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, "torchrun")):
        assert f"{starter} has started 2 processes, but trainer.devices=1" in cli("train", *tiny, **task).failed()
    assert not cli.runs()
    outputs = [command.succeeded() for command in [cli("train", *tiny, "trainer.devices=2", **task) for task in tasks]]
    assert ["Training runs/" in output for output in outputs] == [True, False]
    assert [m["status"] for m in manifests(cli)] == ["finished"]
