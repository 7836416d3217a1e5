"""A user's own code, named by `_target_` in a config."""

import hashlib
import importlib
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from pydantic import ConfigDict, Field

from hrope.core.errors import HropeError
from hrope.core.seeds import digest
from hrope.core.settings import Settings

_loaded_sources: dict[str, str] = {}  # by top-level module, the hash of the source that it was last loaded from


class Plugin(Settings):
    """A user's function. `_target_` is its dotted name, and the other keys become its keyword arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    def load(self) -> partial[Any]:
        module, _, name = self.target.rpartition(".")
        try:
            function = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError, SyntaxError, TypeError) as error:
            raise HropeError(
                f"Could not load _target_ {self.target} ({type(error).__name__}: {error}). Write it as "
                "module.name, and install that module or keep it in the current folder."
            ) from error
        if not callable(function):
            raise HropeError(f"_target_ {self.target} is neither a function nor a class.")
        return partial(function, **(self.model_extra or {}))

    def source_digest(self) -> str:
        """A hash of the target's whole top-level module or package, since it may call any of it.

        If that source has been edited since its import, as happens in a notebook, it is imported again. The hash is
        thus that of the code which runs.
        """
        was_loaded = (name := self.target.partition(".")[0]) in sys.modules
        self.load()
        top = sys.modules[name]
        if hasattr(top, "__path__"):
            files = [file for folder in top.__path__ for file in sorted(Path(folder).rglob("*.py"))]
        elif file := getattr(top, "__file__", None):
            files = [Path(file)]
        else:
            raise HropeError(f"{self.target} has no source file, so edits could not be noticed. Put it in one.")
        found = digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])[:16]
        is_own = name not in ("hrope", "__main__") and not any("site-packages" in file.parts for file in files)
        if name in _loaded_sources:
            is_edited = _loaded_sources[name] != found
        else:
            is_edited = any(file.stat().st_mtime > psutil.Process().create_time() for file in files)
        if was_loaded and is_own and is_edited:
            for module in [module for module in sys.modules if module.partition(".")[0] == name]:
                del sys.modules[module]
            self.load()
        _loaded_sources[name] = found
        return found


def not_allowed(who: str, plugin: Plugin) -> HropeError:
    return HropeError(
        f"{who} needs {plugin.target}, which is not part of hrope. If you trust that code, allow it with "
        "allow_code=true (in Python: allow_code=True)."
    )


def plugins_in(value: Any) -> Iterator[Plugin]:
    """Every table with a `_target_` in nested lists and dicts."""
    if isinstance(value, dict) and value.get("_target_"):
        yield Plugin(**value)
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from plugins_in(part)


def instantiate(value: Any) -> Any:
    """`value`, in which every table with a `_target_` is replaced by the result of calling that target."""
    if isinstance(value, list):
        return [instantiate(part) for part in value]
    if not isinstance(value, dict):
        return value
    arguments = {key: instantiate(part) for key, part in value.items() if key != "_target_"}
    if "_target_" not in value:
        return arguments
    make = Plugin(_target_=value["_target_"]).load()
    try:
        return make(**arguments)
    except Exception as error:  # whatever that code raises for arguments that it does not like
        raise HropeError(f"{value['_target_']} rejects its settings ({type(error).__name__}: {error}).") from error
