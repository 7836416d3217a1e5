"""Find and spell the settings in which runs differ. A run's settings are a flat table with dotted keys."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

# The settings that come with an encoding, a recipe or a scale, by how their keys begin.
PRESETS = {
    "encoding": ("model.encoding", "model.scheme", "model.axes", "model.packing"),
    "recipe": ("model.activation", "model.zero_init", "optim.schedule", "optim.stable", "optim.final", "optim.muon"),
    "scale": (
        "model.layers",
        "model.heads",
        "model.width",
        "model.context",
        "model.dropout",
        "steps",
        "batch_size",
        "optim.lr",
        "optim.warmup",
        "validat",
        "corpus.tokenizer",
        "corpus.vocab_size",
        "corpus.max_tokens",
    ),
}


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested settings into a flat table: {"optim": {"lr": 1}} becomes {"optim.lr": 1}."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def varying(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose value is not the same in all tables. A missing key counts as None."""
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def partition(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the items that have the same key, in the order in which the keys first occur."""
    parts: dict[Hashable, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def in_short(value: Any) -> str:
    """Spell a setting's value for a name. A table with a `_target_` reads like a call: EarlyStopping(patience=2)."""
    if isinstance(value, dict):
        arguments = (f"{key}={in_short(part)}" for key, part in sorted(value.items()) if key != "_target_")
        return f"{value.get('_target_', '').rpartition('.')[2]}({','.join(arguments)})"
    if isinstance(value, list):
        return f"[{','.join(map(in_short, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "null" if value is None else str(value)


def as_written(value: object) -> str:
    """One spelling for a value that may have been typed as 1e-3 or as 0.001, and as true or as True."""
    if isinstance(value, str):
        value = {"true": "True", "false": "False"}.get(value, value)
        with suppress(ValueError):
            value = float(value)
    return in_short(value)


def sort_key(value: object) -> tuple[float, str]:
    """Order the values of one setting, which may be numbers, texts or None."""
    return (value, "") if isinstance(value, int | float) else (0, str(value))
