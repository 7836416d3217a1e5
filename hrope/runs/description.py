"""A run's settings, flattened for pooling, pairing and labelling."""

from collections.abc import Mapping
from typing import Any

from hrope.config import Description
from hrope.runs.identity import RESULT_SETTINGS
from hrope.runs.manifest import Manifest


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def describe(manifest: Manifest) -> Description:
    config = manifest.config
    chosen = config.model_dump(mode="json", include=RESULT_SETTINGS - {"seed"}, exclude={"model": {"controls", "name"}})
    chosen |= {"precision": manifest.precision, "init_from": manifest.initial_weights}
    for name, axis in config.model.axes.items():
        if not isinstance(axis.rule, str):
            chosen["model"]["axes"][name]["rule"]["source"] = manifest.code[axis.rule.target][:8]
    return Description(
        config.model.name,
        config.scale_name,
        config.model.controls,
        flatten(chosen),
        config.corpus.name,
        manifest.corpus_fingerprint,
    )
