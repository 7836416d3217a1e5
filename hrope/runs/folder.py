"""A run's folder and its manifest, run.json. Only the reading of a checkpoint imports torch.

`RunFolder` knows where each file lies, whether a file is whole, and whether a job is training the run.
"""

import hashlib
import json
import pickle
import platform
import subprocess
import zipfile
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, model_validator
from safetensors import SafetensorError, safe_open

from data_modules.store import Store
from data_modules.tasks.examples import read_examples
from hrope.config import TrainSettings
from hrope.core.errors import HropeError, refuse_if_newer
from hrope.core.files import PARTIAL_SUFFIX, write_json, writing

FORMAT_VERSION = 4
METRICS_FILE = "metrics.csv"
CORPUS_FOLDER = "corpus"
BLANK_CHECKSUM = "0" * 64  # stands in the place of a weights file's checksum while that file is hashed
MOST_REPEATS = 0.02  # the share of a task's test examples that training may draw too, without a caveat
_OVERFIT_NATS = 0.05
_LOCK_SECONDS = 5  # a job that was just stopped may still be saving


class Inputs(BaseModel):
    """Hashes of what the settings only point at."""

    corpus_fingerprint: str
    code: dict[str, str] = {}  # by _target_
    initial_weights: str | None = None


class Manifest(Inputs):
    """The content of run.json: what a run is, and how far it got."""

    format_version: int = FORMAT_VERSION
    identity: str
    status: Literal["running", "interrupted", "failed", "finished"] = "running"
    step: int = 0  # of the last checkpoint
    error: str | None = None
    has_diverged: bool = False  # whether the run failed because its loss or its weights became infinite
    config: TrainSettings
    auto_bases: dict[str, float] = {}
    parameters: int
    precision: str
    device: str
    repeated_share: float = 0.0  # the share of a task's test examples of size 1 that training draws too
    best_step: int | None = None
    best_validation_loss: float | None = None
    last_validation_loss: float | None = None
    last_validation_accuracy: float | None = None  # on a task
    versions: dict[str, str] = {}
    commit: str | None = None
    # These two are of the job that last trained the run.
    command: str | None = None
    threads: int | None = None  # of torch on the CPU, whose number changes the rounding
    wandb_id: str | None = None  # of the online wandb run that a resumed job continues

    @model_validator(mode="after")
    def _names_its_code(self) -> "Manifest":
        if any(plugin.target not in self.code for plugin in self.config.model.plugins):
            raise ValueError("it lacks the hash of its code")
        return self

    def overfitting(self) -> str | None:
        """Return a warning if the last validation loss is well above the best."""
        last = self.last_validation_loss
        best = self.best_validation_loss
        has_fresh_examples = self.config.task and self.repeated_share <= MOST_REPEATS
        if has_fresh_examples or last is None or best is None or last - best <= _OVERFIT_NATS:
            return None
        return (
            f"The last validation loss ({last:.3f}) is well above the best ({best:.3f}, step {self.best_step}): "
            "the model has overfitted. So evaluate.py measures its best weights."
        )


class RunFolder:
    """The files of one run. The folder need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "run.json"
        self.metrics_file = path / METRICS_FILE
        self.resume_file = path / "resume.pt"
        self.lock_file = path / ".lock"
        self.corpus_folder = path / CORPUS_FOLDER
        self.code_folder = path / "code"

    @classmethod
    def holding(cls, weights: Path) -> "RunFolder":
        """Return the run folder in which a weights file would lie."""
        return cls(weights.parents[1] if weights.parent.name == "snapshots" else weights.parent)

    # The manifest and the lock

    def read_manifest(self) -> Manifest:
        """Read run.json, of any format up to today's."""
        path = self.manifest_file
        try:
            data = json.loads(path.read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise HropeError(f"{path} was written by a newer hrope. Upgrade hrope to open it.")
            _migrate(data)
            return Manifest.model_validate(data)
        except (FileNotFoundError, NotADirectoryError):
            raise HropeError(f"{self.path} is no run folder: it has no {path.name}.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            refuse_if_newer(path, error)
            raise HropeError(
                f"{path} is damaged ({type(error).__name__}). Restore it, or delete that file and run the "
                "training command again, which continues from the last checkpoint."
            ) from error

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.manifest_file, manifest.model_dump(mode="json"))

    def lock(self) -> AbstractContextManager:
        """Keep other jobs out until the result is exited, and remove what a killed job left half written."""
        with writing(self.path):
            try:
                held = FileLock(self.lock_file).acquire(_LOCK_SECONDS)  # this creates the folder
            except Timeout:
                raise HropeError(
                    f"Another process is training {self.path}. Wait for it, stop it, or start a separate run with "
                    "tag=<name>."
                ) from None
        for leftover in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        return held

    def status(self, manifest: Manifest) -> str:
        """Return "diverged", the manifest's status, or "killed" for a running run whose lock no job holds."""
        import fcntl  # here, since Windows lacks it and every evaluation imports this module

        if manifest.has_diverged:
            return "diverged"
        if manifest.status != "running":
            return manifest.status
        with suppress(FileNotFoundError), self.lock_file.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # `FileLock` would write to the folder
            except OSError:
                return "running"
        return "killed"

    # The held-out text

    def open_corpus(self, manifest: Manifest) -> Store:
        """Open the run's copy of its held-out text, or of its task's examples."""
        if manifest.config.task:
            return read_examples(manifest.config.task, self.path, manifest.corpus_fingerprint)
        store = Store(self.corpus_folder)
        if store.info.fingerprint != manifest.corpus_fingerprint:
            raise HropeError(
                f"{store.folder} is damaged, or is not the corpus that this run was trained on. The run's "
                "training command restores it."
            )
        return store

    # The weights and the checkpoint

    def weights_file(self, checkpoint: str | int = "last") -> Path:
        """Return the file of "last", of "best", or of the snapshot at a step."""
        if checkpoint in ("last", "best"):
            return self.path / f"{checkpoint}.safetensors"
        return self.path / f"snapshots/step-{checkpoint}.safetensors"

    def weights_files(self) -> list[Path]:
        """List the weights that the folder has: the best, the last, and the snapshots."""
        patterns = "best.safetensors", "last.safetensors", "snapshots/step-*.safetensors"
        return [file for pattern in patterns for file in self.path.glob(pattern)]

    def check_weights(self, path: Path) -> dict[str, Any]:
        """Return the metadata of a weights file, once the file has proved to be whole and this run's own."""
        stored = weights_metadata(path)
        if "sha256" not in stored:
            if self._contradicts_checkpoint(path, stored["step"]):
                raise _unusable(path, "is damaged, or another run's: it differs from the resume.pt of the same step")
            return stored
        with path.open("rb") as file:
            header = file.read(8)  # the length of the rest of the header
            header += file.read(int.from_bytes(header, "little"))
            header_hash = hashlib.sha256(header.replace(stored["sha256"].encode(), BLANK_CHECKSUM.encode(), 1))
            if hashlib.file_digest(file, lambda: header_hash).hexdigest() != stored["sha256"]:
                raise _unusable(path, "is damaged (its checksum is wrong)")
        if "run" in stored and self.manifest_file.exists() and stored["run"] != self.read_manifest().identity:
            raise _unusable(path, f"holds the weights of another run, whose folder ends in {stored['run']}")
        return stored

    def _contradicts_checkpoint(self, path: Path, step: int) -> bool:
        """Weights of formats 1 and 2 have no checksum. Their resume.pt has a second copy, in a zip file that does."""
        from safetensors.torch import load_file

        with suppress(HropeError, KeyError):  # a checkpoint that is absent or damaged says nothing about the weights
            state = self.read_checkpoint()
            weights = load_file(path)
            copy = state["model"]
            is_same = copy.keys() == weights.keys() and all(weights[name].equal(copy[name]) for name in copy)
            return state["step"] == step and not is_same
        return False

    def read_checkpoint(self, identity: str | None = None) -> dict[str, Any]:
        """Return the content of resume.pt, once the file has proved to be whole and of the run `identity`.

        It is a Lightning checkpoint, with the further keys that `Recorder._save` lists.
        The result is empty if there is no such file. The tensors are mapped, so the ranks of a job share one copy.
        """
        import torch

        path = self.resume_file
        if not path.exists():
            return {}
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not compare the checksums
                if member := archive.testzip():
                    raise ValueError(f"wrong checksum in {member}")
            state = torch.load(path, "cpu", weights_only=True, mmap=True)
            if identity and state["identity"] != identity:
                raise ValueError("it belongs to another run")
            if "state_dict" not in state:  # the resume.pt of format 1 was no Lightning checkpoint
                state |= {
                    "pytorch-lightning_version": "2.6.0",  # the release whose layout these keys follow
                    "state_dict": {f"model.{name}": weight for name, weight in state["model"].items()},
                    "optimizer_states": [state["optimizer"]],
                    "lr_schedulers": [{"last_epoch": state["step"]}],
                    "callbacks": {},
                    "totals": state["totals"][[0, 1, 2, 2]],  # every step had a gradient norm
                }
        except pickle.UnpicklingError as error:
            raise HropeError(
                f"The checkpoint {path} holds objects other than tensors and plain values, which are not safe to load. "
                "Keep to those in the state_dict of your callbacks and optimiser, and start again with tag=<name>."
            ) from error
        except Exception as error:  # a damaged file can fail anywhere in the unpickler
            raise HropeError(
                f"The checkpoint {path} is damaged ({str(error).splitlines()[0][:200]}). Nothing was changed. Restore "
                "it from a copy, delete it to train this run from the start, or start a separate run with tag=<name>."
            ) from error
        return state


def read_manifest(folder: Path) -> Manifest:
    return RunFolder(folder).read_manifest()


def _migrate(data: dict[str, Any]) -> None:
    """Give an older run.json the values that today's would have. Format 3 changed other files than run.json."""
    if data["format_version"] < 4:  # only the error's text recorded a divergence
        data["has_diverged"] = "no longer finite" in (data.get("error") or "")
    if data["format_version"] == 1:
        controls = data["config"]["model"]["controls"]
        if "rope" in controls:  # format 1 had no partial_rope to name
            controls.append("partial_rope")


def initial_weights_file(init_from: str) -> Path:
    """`init_from` is a weights file, or a run folder that stands for its last weights."""
    path = Path(init_from).expanduser()
    if path.is_file():
        return path
    read_manifest(path)  # raises if this is no run folder
    return RunFolder(path).weights_file()


def weights_metadata(path: Path) -> dict[str, Any]:
    """Read the header of a weights file: its `step`, and from format 3 on its `sha256`, `run` and `sample`.

    This notices a file of the wrong size, but no other damage.
    """
    try:
        with safe_open(path, "np") as file:
            stored: dict[str, Any] = file.metadata()
        stored["step"] = int(stored["step"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _unusable(path, f"is missing or damaged ({error})") from error
    return stored


def _unusable(path: Path, why: str) -> HropeError:
    return HropeError(
        f"{path} {why}. Restore it from a copy; for last.safetensors, running the training command again also does."
    )


def installed_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that a result may depend on."""
    versions = {"python": platform.python_version()}
    for name in ("hrope", "torch", "pytorch-lightning", "tokenizers", "nltk", "numpy"):
        with suppress(metadata.PackageNotFoundError):  # a checkout runs without being installed
            versions[name] = metadata.version(name)
    return versions


def source_commit() -> str | None:
    """Return the commit of hrope's checkout, or the commit that pip installed hrope from."""
    root = Path(__file__).resolve().parents[2]
    with suppress(OSError, subprocess.SubprocessError, metadata.PackageNotFoundError):
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL, text=True, timeout=10).strip()
        origin = json.loads(metadata.distribution("hrope").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
