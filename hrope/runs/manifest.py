"""run.json: what a run is, and how far it got."""

import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from hrope.config import TrainSettings
from hrope.core.errors import HropeError, refuse_if_newer
from hrope.core.files import write_json

FORMAT_VERSION = 4
MANIFEST_FILE = "run.json"
METRICS_FILE = "metrics.csv"
RESUME_FILE = "resume.pt"
LOCK_FILE = ".lock"
CORPUS_FOLDER = "corpus"
CODE_FOLDER = "code"
_OVERFIT_NATS = 0.05
MOST_REPEATS = 0.02  # of a task's test examples that training draws too


class Inputs(BaseModel):
    """Hashes of what the settings only point at."""

    corpus_fingerprint: str
    code: dict[str, str] = {}  # by _target_
    initial_weights: str | None = None


class Manifest(Inputs):
    format_version: int = FORMAT_VERSION
    identity: str
    status: Literal["running", "interrupted", "failed", "finished"] = "running"
    step: int = 0
    error: str | None = None
    has_diverged: bool = False  # whether it failed because its loss or its weights became infinite
    config: TrainSettings
    auto_bases: dict[str, float] = {}
    parameters: int
    precision: str
    device: str
    repeated_share: float = 0.0  # of a task's test examples of size 1, those that training draws too
    best_step: int | None = None
    best_validation_loss: float | None = None
    last_validation_loss: float | None = None
    last_validation_accuracy: float | None = None  # on a task
    versions: dict[str, str] = {}
    commit: str | None = None
    wandb_id: str | None = None  # of the online wandb run that a resumed job continues

    @model_validator(mode="after")
    def _names_its_code(self) -> "Manifest":
        if any(plugin.target not in self.code for plugin in self.config.model.plugins):
            raise ValueError("it lacks the hash of its code")
        return self

    def overfitting(self) -> str | None:
        """A warning, if the last validation loss is well above the best."""
        last, best = self.last_validation_loss, self.best_validation_loss
        has_fresh_examples = self.config.task and self.repeated_share <= MOST_REPEATS
        if has_fresh_examples or last is None or best is None or last - best <= _OVERFIT_NATS:
            return None
        return (
            f"The last validation loss ({last:.3f}) is well above the best ({best:.3f}, step {self.best_step}): "
            "the model has overfitted. So evaluate.py measures its best weights."
        )

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, self.model_dump(mode="json"))


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_FILE
    try:
        data = json.loads(path.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise HropeError(f"{path} was written by a newer hrope. Upgrade hrope to open it.")
        return Manifest.model_validate(_migrated(data))
    except (FileNotFoundError, NotADirectoryError):
        raise HropeError(f"{folder} is no run folder: it has no {MANIFEST_FILE}.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        refuse_if_newer(path, error)
        raise HropeError(
            f"{path} is damaged ({type(error).__name__}). Restore it, or delete that file and run the "
            "training command again, which continues from the last checkpoint."
        ) from error


def _migrated(data: dict[str, Any]) -> dict[str, Any]:
    """An older run.json with the settings that today's would have. Format 3 changed other files than this one."""
    if data["format_version"] < 4:  # only the error's text recorded a divergence
        data["has_diverged"] = "no longer finite" in (data.get("error") or "")
    if data["format_version"] == 1:
        logger = data["config"]["logger"]
        if logger["project"] == "hrope":  # format 1 wrote that where the user had named none
            logger["project"] = None
        if "rope" in (controls := data["config"]["model"]["controls"]):  # format 1 had no partial_rope to name
            controls.append("partial_rope")
    return data


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("hrope", "torch", "pytorch-lightning", "tokenizers", "nltk", "numpy"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "not installed"
    return versions


def source_commit() -> str | None:
    """The commit of hrope itself: of its checkout, or the one that pip installed it from."""
    root = Path(__file__).resolve().parents[2]
    try:
        if (root / ".git").exists():
            command = [
                "git",
                "-C",
                str(root),
                "describe",
                "--always",
                "--dirty",
                "--abbrev=40",
                "--exclude=*",
            ]
            return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.strip()
        origin = json.loads(metadata.distribution("hrope").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    except (OSError, subprocess.SubprocessError, metadata.PackageNotFoundError):
        return None
