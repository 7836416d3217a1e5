"""The base class of all typed settings, and the parsing of plain data into them."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hrope.core.errors import HropeError, unknown_choice

Model = TypeVar("Model", bound=BaseModel)
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(gt=0, le=1000)]  # of things that each cost a pass through a model, or a column of sums


class Settings(BaseModel):
    """Immutable, validated settings that reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def parse_settings(kind: type[Model], data: Mapping[str, Any], prefix: str = "") -> Model:
    """Validate `data`, or raise a HropeError about one fault. `prefix` is the dotted key that `data` stands under."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        faults = error.errors()
    fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
    path = _path_in(data, fault["loc"])
    if fault["type"] == "missing":
        path.append(str(fault["loc"][-1]))
    key = ".".join(filter(None, (prefix, *path)))
    if fault["type"] == "extra_forbidden":
        stem = key.removesuffix(path[-1])
        raise unknown_choice("key", key, (stem + name for name in _fields_at(kind, path[:-1])))
    if fault["type"] == "missing":
        raise HropeError(
            f"{key} needs a value. If you did not mean to add {key.rpartition('.')[0]}, check its spelling."
        )
    if fault["type"] == "value_error":
        message = fault["msg"].removeprefix("Value error, ")
        subject = "" if isinstance(fault["input"], Mapping) else f"{key}={fault['input']}: "
        raise HropeError(f"Impossible setting: {subject}{message}.")
    # A value that may have several types has a fault for each. Those for a `_target_` table do not help here.
    same = [f for f in faults if _path_in(data, f["loc"]) == path and f["type"] != "model_type"] or [fault]
    wishes = ", or ".join(dict.fromkeys(f["msg"].removeprefix("Input should be ") for f in same))
    raise HropeError(f"Impossible setting: {key}={fault['input']} should be {wishes}.")


def _path_in(data: Any, location: tuple[int | str, ...]) -> list[str]:
    """The keys of `location`, without the names of union members that pydantic puts among them."""
    path = []
    for step in location:
        if isinstance(data, Mapping) and step in data:
            path.append(str(step))
            data = data[step]
    return path


def _fields_at(kind: Any, path: list[str]) -> list[str]:
    """The keys that the settings at `path` within the settings class `kind` accept."""
    for key in path:
        if key in kind.model_fields:  # else it is a key of a dict, whose value type we already have
            annotation = kind.model_fields[key].annotation
            kind = next(t for t in (annotation, *get_args(annotation)) if hasattr(t, "model_fields"))
    return [field.alias or name for name, field in kind.model_fields.items()]
