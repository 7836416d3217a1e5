"""A user's own code, named by `_target_` in a config."""

import hashlib
import importlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from data_modules.base import HropeError, Settings, digest


class Plugin(Settings):
    """`_target_` is the dotted name of a callable; the other keys become its keyword arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")

    def load(self) -> Callable[..., Any]:
        module, _, name = self.target.rpartition(".")
        try:
            return partial(getattr(importlib.import_module(module), name), **(self.model_extra or {}))
        except (ImportError, AttributeError, ValueError, SyntaxError, TypeError) as error:
            raise HropeError(
                f"Could not load _target_ {self.target} ({type(error).__name__}: {error}). Write it as "
                "module.name, and install that module or keep it in the current folder."
            ) from error

    def source_digest(self) -> str:
        """A hash of the target's whole top-level module or package, since it may call any of it."""
        self.load()
        top = sys.modules[self.target.partition(".")[0]]
        if hasattr(top, "__path__"):
            files = [file for folder in top.__path__ for file in sorted(Path(folder).rglob("*.py"))]
        elif file := getattr(top, "__file__", None):
            files = [Path(file)]
        else:
            raise HropeError(f"{self.target} has no source file, so edits could not be noticed. Put it in one.")
        return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])[:16]
