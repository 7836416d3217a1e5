"""Synthetic corpora, and a quick way to run the real commands in processes of their own."""

import contextlib
import io
import json
import multiprocessing
import os
import pkgutil
import random
import re
import signal
import subprocess
import sys
import tarfile
import time
import tomllib
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from omegaconf import OmegaConf

import hrope

ROOT = Path(__file__).parents[1]
SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
FEW = {"max_documents": 8, "max_windows": 1, "bootstrap_draws": 50, "workers": 1}


def hide_apple_gpu():
    """No variable hides it, as CUDA_VISIBLE_DEVICES hides the others."""
    import torch

    if torch.backends.mps.is_available():
        torch.backends.mps.is_available = lambda: False


def metrics(folder):
    return pd.read_csv(folder / "metrics.csv")


def manifest(folder):
    return json.loads((folder / "run.json").read_text())


def weights(folder, name="last"):
    from safetensors.torch import load_file

    return load_file(folder / f"{name}.safetensors")


def logged_step(folder):
    """The last step in the metrics of any run under `folder`/runs."""
    lines = [line for file in folder.glob("runs/*/metrics.csv") for line in file.read_text().splitlines()[1:]]
    return max((int(line.split(",")[0]) for line in lines), default=0)


def callbacks(*entries):
    """The override for these callbacks, each "Name,key:value". A name without a module is one of Lightning's."""
    full = (entry if "." in entry.partition(",")[0] else f"pytorch_lightning.callbacks.{entry}" for entry in entries)
    return "+trainer.callbacks=[" + ",".join(f"{{_target_:{entry}}}" for entry in full) + "]"


def stop_at(step):
    """For `callbacks`: a SIGTERM during that step."""
    return f"benchmarks.gpu_check.StopAt,step:{step}"


def analyze(runs, analysis, **settings):
    table = hrope.analyze(runs, analysis, **FEW | settings)
    return table[table["run"] == ""]


def values(table, quantity):
    return table[table["quantity"] == quantity]["value"].tolist()


def made_up_documents(count=250, seed=0, sentences=(1, 1, 2, 3, 5)):
    """Lists of paragraphs, each a list of sentences."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(["ba", "ne", "ti", "so", "ku", "ra", "mel"], k=rng.randint(2, 3))) for _ in range(150)]

    def sentence():
        return " ".join(rng.choices(words, k=rng.randint(6, 16))).capitalize() + "."

    return [
        [[sentence() for _ in range(rng.choice(sentences))] for _ in range(rng.randint(9, 16))] for _ in range(count)
    ]


def as_text(document):
    return "\n\n".join(" ".join(paragraph) for paragraph in document)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tar(files):
    """The bytes of a tar file with these contents, by name."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def write_prose(path, **options):
    return write_lines(path, [{"text": as_text(document)} for document in made_up_documents(**options)])


@cache
def _composed(*overrides):
    from hrope.cli.compose import compose

    config = compose("train", list(overrides))
    return OmegaConf.to_container(OmegaConf.masked_copy(config, [key for key in config if key != "hydra"]))


def settings_of(*overrides):
    """Composing is slow, so the values that most tests vary are filled in afterwards."""
    from hrope.cli.compose import plain
    from hrope.config import TrainSettings

    simple = [o for o in overrides if re.fullmatch(r"(run_root|corpus\.path|seed|steps|validate_every)=[\w/.-]+", o)]
    config = OmegaConf.create(_composed(*(o for o in overrides if o not in simple)))
    config.merge_with_dotlist(simple)
    return TrainSettings.model_validate(plain(config))


def build(path, **settings):
    from data_modules.build.cache import open_store
    from data_modules.settings import CorpusSettings

    dump = settings.pop("dump", None)
    return open_store(
        CorpusSettings(path=path and str(path), **{"vocab_size": 300, "workers": 1} | settings), dump=dump
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)


def _run_command(name, arguments, folder, log, environment, before):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update({key: value for key, value in environment.items() if value is not None})
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [name, *arguments]
    hide_apple_gpu()
    if {"HF_ENDPOINT", "HF_HUB_OFFLINE"} & os.environ.keys():  # the Hub's client reads those when it is imported
        for module in [module for module in sys.modules if module.startswith("huggingface_hub")]:
            del sys.modules[module]
    if before:
        before()
    try:
        pkgutil.resolve_name(SCRIPTS[f"hrope-{name}"])()
    finally:  # an interpreter does this at its exit, but a forked process does not
        from joblib.externals.loky import reusable_executor

        if reusable_executor._executor:
            reusable_executor._executor.shutdown()


class Command:
    def __init__(self, process, log):
        self.process, self.log, self.pid = process, log, process.pid

    @property
    def output(self):
        return self.log.read_text()

    @property
    def code(self):
        self.process.join(300)
        assert self.process.exitcode is not None, self.output
        return self.process.exitcode

    def succeeded(self):
        assert self.code == 0, self.output
        return self.output

    def failed(self):
        assert self.code != 0, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def living(self):
        """The ids and parents of all processes that the command has started, itself included."""
        table = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,pgid=,stat="], capture_output=True, text=True).stdout
        rows = [line.split() for line in table.splitlines()]
        return {
            int(pid): int(parent) for pid, parent, group, state in rows if int(group) == self.pid and state[0] != "Z"
        }


class Commands:
    """Forks from a server that has the slow imports done, which saves ten seconds a command."""

    def __init__(self, folder):
        self.folder, self.started, self.environment = folder, [], {}
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["preloaded"])
        with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # the server ignores our sys.path
            forkserver.ensure_running()

    def __call__(self, name, *arguments, before=None, **environment):
        log = self.folder / f".log-{len(self.started)}"
        log.touch()
        job = name, list(map(str, arguments)), self.folder, log, os.environ | self.environment | environment, before
        process = self.context.Process(target=_run_command, args=job)
        process.start()
        self.started.append(Command(process, log))
        return self.started[-1]

    def program(self, name, *arguments, **environment):
        """Run an installed program, such as wandb, to its end."""
        variables = {k: v for k, v in (os.environ | self.environment | environment).items() if v is not None}
        command = [Path(sys.executable).with_name(name), *map(str, arguments)]
        result = subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def runs(self):
        return sorted(path.parent for path in self.folder.glob("runs/*/run.json"))

    def end_all(self):
        for command in self.started:
            if command.process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(command.pid, signal.SIGKILL)
