"""What sets a run apart from others: its identity and folder, and the names and description made from them.

All follow from the settings that affect its result, and from nothing else.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from data_modules.settings import OPERATIONAL
from hrope.config import Description, TrainSettings
from hrope.core.files import file_digest, safe_name
from hrope.core.plugins import plugins_in
from hrope.core.seeds import digest
from hrope.runs.manifest import Inputs, Manifest, read_manifest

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
_OBVIOUS_PREFIX = r"^(model\.axes|model|trainer)\."


def weights_file(folder: Path, checkpoint: str | int) -> Path:
    if checkpoint in ("last", "best"):
        return folder / f"{checkpoint}.safetensors"
    return folder / "snapshots" / f"step-{checkpoint}.safetensors"


def folder_of_weights(file: Path) -> Path:
    """The run folder in which a weights file would lie."""
    return file.parents[1] if file.parent.name == "snapshots" else file.parent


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
        exclude={"model": {"controls": True, "graft": {"source", "shape"}}},  # its revision stands for those
        exclude_defaults=True,
    )
    if (precision := settings.trainer.get("precision", "auto")) != "auto":
        chosen["precision"] = precision
    if callbacks := settings.active_callbacks:
        chosen["callbacks"] = callbacks
    chosen |= inputs.model_dump(include=set(Inputs.model_fields), exclude_defaults=True)
    return digest({key: value for key, value in chosen.items() if value != {}})[:10]


def name_parts(settings: TrainSettings) -> list[str]:
    """The model, corpus and scale, then any base model or encoding, any recipe but the standard one, and any tag."""
    recipe = settings.recipe_name if settings.recipe_name != "standard" else None
    model = settings.model
    is_unnamed = (
        model.encoding and model.encoding.name.replace("_", "").lower() not in model.title.replace("_", "").lower()
    )
    encoding = model.encoding if is_unnamed else None  # the title already names it otherwise
    further = *(part.name for part in (model.graft, encoding) if part), recipe, settings.tag
    return list(filter(None, (model.title, settings.corpus.name, settings.scale_name, *further)))


def readable_name(settings: TrainSettings, *more: str) -> str:
    parts = [*name_parts(settings), *more]
    # A file's name may have 255 bytes, and a character takes up to four.
    return "-".join(
        safe_name(part).encode()[: min(48, 240 // len(parts) - 1)].decode(errors="ignore") for part in parts
    )


def run_folder(settings: TrainSettings, key: str) -> Path:
    """The folder that already has the identity `key`, whatever it is called, or else a new name."""
    root = Path(settings.run_root).expanduser()
    existing = sorted(path for path in root.glob(f"*-{key}") if path.is_dir())
    return existing[0] if existing else root / readable_name(settings, f"seed{settings.seed}", key)


def group_name(settings: TrainSettings, inputs: Inputs) -> str:
    """The name that runs share if they differ in their seed alone. The hash tells apart what the words do not."""
    words = "-".join(filter(None, (readable_name(settings), settings.variant)))
    return f"{words[: _LONGEST_GROUP - 7]}-{identity(settings, inputs, without=('seed',))[:6]}"


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def in_short(value: Any) -> str:
    """A setting as it stands in a name. A table with a `_target_` reads like a call: EarlyStopping(patience=2)."""
    if isinstance(value, dict):
        arguments = (f"{key}={in_short(part)}" for key, part in sorted(value.items()) if key != "_target_")
        return f"{value.get('_target_', '').rpartition('.')[2]}({','.join(arguments)})"
    if isinstance(value, list):
        return f"[{','.join(map(in_short, value))}]"
    return f"{value:.12g}" if isinstance(value, float) else "null" if value is None else str(value)


def name_variant(settings: TrainSettings, keys: Iterable[str]) -> str:
    """The overridden `keys` that shape the result, with their values, as in "indexing=global,optim.lr=0.001".

    The model, corpus, scale, recipe, tag and seed are left out: a run's name has them anyway.
    """
    shaping = settings.model_dump(mode="json", include=RESULT_SETTINGS - {"seed", "tag"} | {"corpus"})
    values = flatten(shaping | {"trainer": {"precision": settings.trainer.get("precision")}})
    values["init_from"] = settings.init_from and Path(settings.init_from).name
    keys = set(keys) - {"model.name", "model.controls", *(f"corpus.{key}" for key in OPERATIONAL)}
    words = [
        f"{re.sub(_OBVIOUS_PREFIX, '', key)}={in_short(value)}"
        for key, value in sorted(values.items())
        if key in keys or any(key.startswith(f"{table}.") for table in keys if "." in table)
    ]
    return ",".join([*words, *map(in_short, settings.active_callbacks)])


def describe(manifest: Manifest) -> Description:
    config = manifest.config
    chosen = config.model_dump(mode="json", include=RESULT_SETTINGS - {"seed"}, exclude={"model": {"controls", "name"}})
    chosen |= {"precision": manifest.precision, "init_from": manifest.initial_weights}
    if config.task:  # its context follows from its examples
        del chosen["model"]["context"]
    if graft := config.model.graft:
        chosen["model"]["graft"] = graft.model_dump(exclude={"source", "shape"}) | {"name": graft.name}
    if encoding := config.model.encoding:
        source = {"source": manifest.code[encoding.target][:8]} if config.model.outside_encoding else {}
        chosen["model"]["encoding"] = {"class": encoding.name, **(encoding.model_extra or {}), **source}
        del chosen["model"]["scheme"]
    if config.model.axes["token"].rule == "continued":
        chosen["model"]["axes"]["token"]["rule"] = "real"
    elif (config.model.axes["token"].rule, config.model.indexing, config.task) == ("real", "global", None):
        chosen["model"]["packing"] = "restarted"  # the token index, at each document of a training window
    for name, axis in config.model.axes.items():
        if config.model.encoding or config.model.scheme != "rotary":  # then an axis's rotary settings do not act
            chosen["model"]["axes"][name] = {"rule": chosen["model"]["axes"][name]["rule"]}
        if not isinstance(axis.rule, str):
            chosen["model"]["axes"][name]["rule"]["source"] = manifest.code[axis.rule.target][:8]
    if config.optim.target in manifest.code:
        chosen["optim"]["source"] = manifest.code[config.optim.target][:8]
    if callbacks := config.active_callbacks:
        sources = [manifest.code[p.target][:8] for p in plugins_in(callbacks) if p.target in manifest.code]
        chosen["callbacks"] = " ".join([*map(in_short, callbacks), *sources])
    return Description(
        config.model.title,
        config.scale_name,
        config.model.controls,
        flatten(chosen),
        config.corpus.name,
        manifest.corpus_fingerprint,
        config.recipe_name,
        config.model.name,
    )
