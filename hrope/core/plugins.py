"""A user's own code, named by `_target_` in a config."""

import importlib
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from pydantic import ConfigDict, Field

from hrope.core.errors import HropeError
from hrope.core.files import file_digest
from hrope.core.seeds import digest
from hrope.core.settings import Settings
from hrope.core.user_code import Sources, digest_of, is_pinning, read_sources, serve_copy

_loaded_digests: dict[str, str] = {}  # by module, the hash of the source that it was last loaded from


class Plugin(Settings):
    """A user's function. `_target_` is its dotted name, and the other keys become its keyword arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")
    _copy: str = ""  # the package that holds a run's own copy of this code, while that is to be used

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]

    def load(self) -> partial[Any]:
        module = f"{self._copy}.{self.module}" if self._copy else self.module
        if module not in sys.modules and not self._copy:
            self.sources()
        try:
            function = getattr(importlib.import_module(module), self.name)
        except (ImportError, AttributeError, ValueError, SyntaxError, TypeError) as error:
            raise HropeError(
                f"Could not load _target_ {self.target} ({type(error).__name__}: {error}). Write it as "
                "module.name, and install that module or keep it in the current folder."
            ) from error
        if not callable(function):
            raise HropeError(f"_target_ {self.target} is neither a function nor a class.")
        return partial(function, **(self.model_extra or {}))

    def sources(self) -> Sources:
        """The target's module and the local modules that it imports, as `load` will run them.

        Outside a command, as in a notebook, modules that have been edited since their import are imported again.
        """
        sources = read_sources(self.module)
        if not is_pinning():
            found, started = digest_of(sources), psutil.Process().create_time()
            was_saved = any(each.text and each.path.stat().st_mtime > started for each in sources.values())
            if _loaded_digests.get(self.module) != found and (self.module in _loaded_digests or was_saved):
                for name in sources:
                    sys.modules.pop(name, None)
            _loaded_digests[self.module] = found
        return sources

    def source_digest(self) -> str:
        """A hash of the code that `load` runs."""
        sources = self.sources()
        self.load()
        return digest_of(sources) if self.module in sources else self.package_digest()

    def package_digest(self) -> str:
        """A hash of the target's whole top-level module or package. It stands for an installed one, and in exports."""
        self.load()
        top = sys.modules[self.target.partition(".")[0]]
        if hasattr(top, "__path__"):
            files = [file for folder in top.__path__ for file in sorted(Path(folder).rglob("*.py"))]
        elif file := getattr(top, "__file__", None):
            files = [Path(file)]
        else:
            raise HropeError(f"{self.target} has no source file, so edits could not be noticed. Put it in one.")
        return digest([file_digest(file) for file in files])[:16]

    def use_version(self, wanted: str, copy: Path) -> Sources:
        """Make `load` run the code with the hash `wanted`: the user's own if that is unchanged, or else the `copy`."""
        self._copy, copied = "", read_sources(self.module, copy)
        if digest_of(copied) == wanted and digest_of(read_sources(self.module)) != wanted:
            self._copy = serve_copy(copied, copy)
            return copied
        if self.source_digest() != wanted and self.package_digest() != wanted:  # formats 1 to 3 have the latter
            raise HropeError(
                f"The source of {self.target} has changed since {copy.parent.name} was trained, and that run has no "
                "whole copy of it. Restore that source, or train again."
            )
        return self.sources()


class NotAllowed(HropeError):
    """A run or a checkpoint needs outside code, and the user has not agreed to run it."""


def not_allowed(who: str, plugin: Plugin) -> NotAllowed:
    return NotAllowed(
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
