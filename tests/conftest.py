import os

# Two test workers share the cores. Set before torch and NumPy are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# The tests run on the CPU on any machine, and wandb must not look for a cloud's metadata server.
os.environ.update(CUDA_VISIBLE_DEVICES="", WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9")

import gc
import logging
import shutil
import zlib
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from transformers import dynamic_module_utils

import hrope
from helpers import Commands, hide_apple_gpu, write_prose
from hrope.core.processes import postpone_collections
from services import Services

postpone_collections()
hide_apple_gpu()
_WANDB_SETTINGS = {"WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_DIR"}


def pytest_collection_finish():
    gc.freeze()  # the imported libraries have a million objects, which every full collection would visit


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    for name in ("HROPE_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "HF_DATASETS_CACHE"):
        os.environ[name] = str(tmp_path_factory.mktemp(name.lower()))
    # transformers copies an export's code to this folder, and remembers the first one that it has used.
    dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path_factory.mktemp("modules"))


@pytest.fixture(autouse=True)
def unpinned_sources(monkeypatch):
    """A test may call a command in this process, which then keeps to the user's files as it first read them."""
    monkeypatch.setattr("hrope.core.plugins._importer.is_pinning", False)
    monkeypatch.setattr("hrope.core.plugins._importer.served", {})


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("HROPE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real corpora at {folder}; set HROPE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A folder that all the test workers see."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def prose(shared_folder):
    path = shared_folder / "prose.jsonl"
    with FileLock(f"{path}.lock"):
        return path if path.exists() else write_prose(path)


@pytest.fixture(scope="session")
def tiny(prose):
    """The overrides of a run that takes about a second."""
    quick = ["steps=4", "validate_every=4", "validation_windows=4", "probe_documents=0", "evaluation.max_documents=24"]
    return ["scale=tiny", "corpus=text", f"corpus.path={prose}", "logger=none", *quick]


@pytest.fixture(scope="session")
def trained(tiny, shared_folder):
    """The folder of a run with these further overrides. It is trained once for all workers, so never change it."""
    from helpers import settings_of
    from hrope.training.job import train

    @cache
    def folder(*overrides):
        settings = settings_of(*tiny, f"run_root={shared_folder / 'runs'}", *overrides)
        with FileLock(shared_folder / f"{zlib.crc32(settings.model_dump_json().encode())}.lock"):
            return Path(train(settings).detail)

    return folder


@pytest.fixture
def messages(caplog, monkeypatch):
    """What hrope logs in this process."""
    monkeypatch.setattr(logging.getLogger("hrope"), "propagate", True)
    return caplog


@pytest.fixture
def cli(tmp_path):
    commands = Commands(tmp_path)
    yield commands
    commands.end_all()


@pytest.fixture
def services(tmp_path, cli):
    """The Hub and wandb on loopback. The commands of `cli` find them, and have a home folder of their own."""
    with Services(tmp_path / "hub") as server:
        folders = {name: str(tmp_path / "home" / name) for name in ("HF_HOME", "HROPE_CACHE", "WANDB_CONFIG_DIR")}
        unset = dict.fromkeys(name for name in os.environ if name.startswith("HF_") or name in _WANDB_SETTINGS)
        (tmp_path / "home").mkdir()
        cli.environment = unset | server.environment | folders | {"NETRC": str(tmp_path / "home/netrc")}
        yield server


@pytest.fixture
def sharp(trained, tmp_path):
    """A private copy of a run, with weights large enough for every effect to be far from zero."""
    from hrope.runs.weights import Weights

    def make(*overrides):
        original = trained(*overrides)
        folder = shutil.copytree(original, tmp_path / original.name, ignore=shutil.ignore_patterns("measurements"))
        model = hrope.load_run(folder).model
        for weight in model.parameters():
            weight.data *= 8 if weight.ndim == 2 else 1
        Weights(model.state_dict(), 4).save(folder / "last.safetensors")
        return folder

    return make
