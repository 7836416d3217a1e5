"""Find and name the settings in which runs differ."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

# The settings that an encoding, a recipe or a scale gives, by how their keys begin.
PRESETS = {
    "encoding": ("model.encoding", "model.scheme", "model.axes", "model.packing"),
    "recipe": ("model.activation", "model.zero_init", "optim.schedule", "optim.stable", "optim.final", "optim.muon"),
    "scale": (
        *("model.layers", "model.heads", "model.width", "model.context", "model.dropout", "steps", "batch_size"),
        *("optim.lr", "optim.warmup", "validat", "corpus.tokenizer", "corpus.vocab_size", "corpus.max_tokens"),
    ),
}


def partition(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    parts: dict[Hashable, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def varying(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def sort_key(value: object) -> tuple[float, str]:
    """Orders the values of one setting, which may be numbers, texts or None."""
    return (value, "") if isinstance(value, int | float) else (0, str(value))
