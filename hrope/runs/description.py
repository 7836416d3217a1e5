"""A run's settings, flattened for pooling, pairing and labelling."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from data_modules.plugins import plugins_in
from data_modules.settings import OPERATIONAL
from hrope.config import Description, TrainSettings
from hrope.runs.identity import RESULT_SETTINGS
from hrope.runs.manifest import Manifest

_OBVIOUS_PREFIX = r"^(model\.axes|model|trainer)\."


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

    The model, corpus, scale, tag and seed are left out: a run's name has them anyway.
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
    for name, axis in config.model.axes.items():
        if not isinstance(axis.rule, str):
            chosen["model"]["axes"][name]["rule"]["source"] = manifest.code[axis.rule.target][:8]
    if config.optim.target in manifest.code:
        chosen["optim"]["source"] = manifest.code[config.optim.target][:8]
    if callbacks := config.active_callbacks:
        sources = [manifest.code[p.target][:8] for p in plugins_in(callbacks) if p.target in manifest.code]
        chosen["callbacks"] = " ".join([*map(in_short, callbacks), *sources])
    return Description(
        config.model.name,
        config.scale_name,
        config.model.controls,
        flatten(chosen),
        config.corpus.name,
        manifest.corpus_fingerprint,
    )
