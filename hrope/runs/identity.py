"""A run's identity and folder follow from what affects its result, and from nothing else."""

from pathlib import Path
from typing import Any

from data_modules.base import digest
from data_modules.disk import file_digest, safe_name
from hrope.config import TrainSettings
from hrope.runs.manifest import Inputs, read_manifest

RESULT_SETTINGS = {
    "model",
    "optim",
    "seed",
    "steps",
    "batch_size",
    "validate_every",
    "validation_windows",
    "tag",
}
_LONGEST_GROUP = 128  # wandb's limit


def weights_file(folder: Path, checkpoint: str | int) -> Path:
    if checkpoint in ("last", "best"):
        return folder / f"{checkpoint}.safetensors"
    return folder / "snapshots" / f"step-{checkpoint}.safetensors"


def initial_weights_file(init_from: str) -> Path:
    """`init_from` is a run folder, meaning its last weights, or a weights file."""
    path = Path(init_from).expanduser()
    if path.is_file():
        return path
    read_manifest(path)
    return weights_file(path, "last")


def inputs_of(settings: TrainSettings, corpus_fingerprint: str) -> Inputs:
    return Inputs(
        corpus_fingerprint=corpus_fingerprint,
        code={plugin.target: plugin.source_digest() for plugin in settings.outside_code},
        initial_weights=settings.init_from and file_digest(initial_weights_file(settings.init_from))[:16],
    )


def identity(settings: TrainSettings, inputs: Inputs, without: tuple[str, ...] = ()) -> str:
    chosen: dict[str, Any] = settings.model_dump(
        mode="json",
        include=RESULT_SETTINGS - set(without),
        exclude={"model": {"controls"}},
        exclude_defaults=True,
    )
    if (precision := settings.trainer.get("precision", "auto")) != "auto":
        chosen["precision"] = precision
    if callbacks := settings.active_callbacks:
        chosen["callbacks"] = callbacks
    chosen |= inputs.model_dump(include=set(Inputs.model_fields), exclude_defaults=True)
    return digest({key: value for key, value in chosen.items() if value != {}})[:10]


def readable_name(settings: TrainSettings, *more: str) -> str:
    parts = [settings.model.name, settings.corpus.name, settings.scale_name, settings.tag, *more]
    return "-".join(safe_name(part) for part in parts if part)


def run_folder(settings: TrainSettings, inputs: Inputs) -> Path:
    """The folder that already has this identity, whatever it is called, or else a new name."""
    root, key = Path(settings.run_root).expanduser(), identity(settings, inputs)
    existing = sorted(path for path in root.glob(f"*-{key}") if path.is_dir())
    return existing[0] if existing else root / readable_name(settings, f"seed{settings.seed}", key)


def group_name(settings: TrainSettings, inputs: Inputs) -> str:
    """The name that runs share if they differ in their seed alone. The hash tells apart what the words do not."""
    words = "-".join(filter(None, (readable_name(settings), settings.variant)))
    return f"{words[: _LONGEST_GROUP - 7]}-{identity(settings, inputs, without=('seed',))[:6]}"
