"""A user's own code, which a config names by `_target_`: find its files, hash them and import them.

A command imports each file from the bytes that it first read, so an edit cannot change its later jobs. We call that
pinning. From the current folder, a command takes only the modules that the user names and the modules that they import.
"""

import ast
import builtins
import hashlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import psutil
from pydantic import ConfigDict, Field

from hrope.core.errors import HropeError, built_from_settings
from hrope.core.files import file_digest
from hrope.core.seeds import digest
from hrope.core.settings import Settings

_NEVER_LOCAL = {"hrope", "data_modules", "__main__", *sys.stdlib_module_names}
_COPY_PREFIX = "hrope_copy_"  # of the package that holds a run's copy of the user's code
_loaded_digests: dict[str, str] = {}  # by module, the hash of the sources that it was last loaded from


class Source(NamedTuple):
    """The file of a module, and its bytes when they were read."""

    path: Path
    text: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


Sources = dict[str, Source]  # by the module's dotted name


class Plugin(Settings):
    """A user's function. `_target_` is its dotted name, and the other keys become its keyword arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str = Field(alias="_target_")
    _prefix: str = ""  # "hrope_copy_<hash>." while the module is to be imported from a run's copy

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]

    def load(self) -> partial[Any]:
        """Import the function, and bind its keyword arguments."""
        if self.module not in sys.modules and not self._prefix:
            self.sources()  # in a command, this pins the files before they are imported
        try:
            function = getattr(importlib.import_module(self._prefix + self.module), self.name)
        except (ImportError, AttributeError, ValueError, SyntaxError, TypeError) as error:
            raise HropeError(
                f"Could not load _target_ {self.target} ({type(error).__name__}: {error}). Write it as "
                "module.name, and install that module or keep it in the current folder."
            ) from error
        if not callable(function):
            raise HropeError(f"_target_ {self.target} is neither a function nor a class.")
        return partial(function, **self.model_extra or {})

    def sources(self) -> Sources:
        """The target's module and the local modules that it imports, as `load` will run them.

        Outside a command, as in a notebook, modules that have been edited since their import are imported again.
        """
        sources = _read_sources(self.module)
        if _importer.is_pinning:
            return sources
        if self.module in _loaded_digests:
            is_edited = _loaded_digests[self.module] != digest_of(sources)
        else:  # the user may have imported the module, at any time since this process started
            started = psutil.Process().create_time()
            is_edited = any(source.text and source.path.stat().st_mtime > started for source in sources.values())
        if is_edited:
            for name in sources:
                sys.modules.pop(name, None)
        _loaded_digests[self.module] = digest_of(sources)
        return sources

    def source_digest(self) -> str:
        """A hash of the code that `load` runs."""
        sources = self.sources()
        self.load()
        return digest_of(sources) if self.module in sources else self.package_digest()

    def package_digest(self) -> str:
        """A hash of the target's whole top-level module or package. Installed code and exports are known by it."""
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
        """Make `load` run the code with the hash `wanted`, and return its sources.

        That is the user's own code if it is unchanged, and otherwise a run's copy in the folder `copy`.
        """
        self._prefix = ""
        copied = _read_sources(self.module, copy)
        if digest_of(copied) == wanted and digest_of(_read_sources(self.module)) != wanted:
            # A package of its own lets the copy be imported beside any other version of its modules.
            package = _COPY_PREFIX + digest([*copied, wanted])[:16]
            self._prefix = f"{package}."
            _importer.served[package] = Source(copy / "__init__.py", b"")
            _importer.served |= {self._prefix + name: source for name, source in copied.items()}
            return copied
        if self.source_digest() != wanted and self.package_digest() != wanted:  # formats 1 to 3 have the latter
            raise HropeError(
                f"The source of {self.target} has changed since {copy.parent.name} was trained, and that run has no "
                "whole copy of it. Restore that source, or train again."
            )
        return self.sources()

    def pin_copy(self, copy: Path) -> None:
        """From here on, import the target's modules from a run's copy in the folder `copy`, under their own names."""
        copied = _read_sources(self.module, copy)
        for name in copied:
            sys.modules.pop(name, None)
        pin_sources(copied)


class NotAllowed(HropeError):
    """A run or a checkpoint needs outside code, and the user has not agreed to run that code."""


def not_allowed(who: str, plugin: Plugin) -> NotAllowed:
    return NotAllowed(
        f"{who} needs {plugin.target}, which is not part of hrope. If you trust that code, allow it with "
        "allow_code=true (in Python: allow_code=True)."
    )


def plugins_in(value: Any) -> Iterator[Plugin]:
    """Every table with a `_target_` in nested lists and dicts."""
    if isinstance(value, dict):
        if value.get("_target_"):
            yield Plugin(**value)
        value = list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from plugins_in(part)


def instantiate(value: Any) -> Any:
    """`value`, in which every table with a `_target_` is replaced by the result of calling that target."""
    if isinstance(value, list):
        return [instantiate(part) for part in value]
    if not isinstance(value, dict):
        return value
    arguments = {key: instantiate(part) for key, part in value.items()}
    if "_target_" not in arguments:
        return arguments
    plugin = Plugin(_target_=arguments.pop("_target_"))
    make = plugin.load()
    with built_from_settings(plugin.target):
        return make(**arguments)


class _Importer(MetaPathFinder, Loader):
    """Imports the modules in `served` from their bytes in memory: the pinned modules, and the copies of runs."""

    def __init__(self) -> None:
        self.served: Sources = {}
        self.is_pinning = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.served:
            return None
        source = self.served[name]
        folders = [str(source.path.parent)] if source.is_package else None
        return spec_from_file_location(name, source.path, loader=self, submodule_search_locations=folders)

    def exec_module(self, module: ModuleType) -> None:
        source = self.served[module.__name__]
        package = module.__name__.partition(".")[0]
        if package.startswith(_COPY_PREFIX):
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(self._import_within, package)}
        exec(compile(source.text, source.path, "exec"), vars(module))

    def _import_within(
        self, package: str, name: str, scope: Any = None, _: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """`import` for a run's copy, whose modules must find each other and not the user's present modules."""
        top = f"{package}.{name.partition('.')[0]}"
        if level or top not in self.served:
            return __import__(name, scope, None, fromlist, level)
        module = __import__(f"{package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[top]


_importer = _Importer()
sys.meta_path.insert(0, _importer)


def pin_sources(inherited: Sources | None = None) -> None:
    """From here on, keep to the first reading of each file. `inherited` has the readings of the parent process."""
    _importer.is_pinning = True
    _importer.served |= inherited or {}


def pinned_sources() -> Sources:
    """The readings to hand to a child process."""
    return _importer.served.copy()


def digest_of(sources: Sources) -> str:
    return digest([hashlib.sha256(sources[name].text).hexdigest() for name in sorted(sources)])[:16]


def relative_path(name: str, source: Source) -> Path:
    """Where a module lies in a run's copy."""
    path = Path(*name.split("."))
    return path / "__init__.py" if source.is_package else path.with_suffix(".py")


def _read_sources(module: str, copy: Path | None = None) -> Sources:
    """Read a module and the local modules that it imports, without running any. An installed module has no sources.

    The files come from the folder `copy` if it is given, and otherwise from where Python would import them.
    """
    pinned = _importer.served if _importer.is_pinning and not copy else {}
    sources: Sources = {}
    waiting = [module]
    seen = {""}  # the parent of a top-level module
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        waiting.append(parent)
        if source := pinned.get(name) or _read(name, copy or _local_root(name.partition(".")[0])):
            sources[name] = pinned[name] = source
            waiting += _imports(source.text, name if source.is_package else parent)
    return sources


def _local_root(top: str) -> Path | None:
    """The folder that holds a top-level module, unless that module is installed."""
    if top in _NEVER_LOCAL:
        return None
    try:
        spec = find_spec(top)
    except ValueError:  # the module was made in memory
        return None
    if spec is None:
        return Path.cwd() if _importer.is_pinning else None
    root = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent
    return None if {"site-packages", "dist-packages"} & set(root.parts) else root


def _read(name: str, root: Path | None) -> Source | None:
    """Read the module with this dotted name below `root`, if it is there."""
    if root is None:
        return None
    path = root.joinpath(*name.split("."))
    spec = FileFinder(str(path.parent), (SourceFileLoader, [".py"])).find_spec(path.name)
    if spec is None:
        return None
    if spec.origin is None:  # a folder without __init__.py
        return Source(path / "__init__.py", b"")
    with suppress(OSError):
        return Source(Path(spec.origin), Path(spec.origin).read_bytes())
    return None


@cache
def _imports(text: bytes, package: str) -> list[str]:
    """Every name in a file's import statements that could be a module's. A fault is left for the import to report."""
    names = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{module}.{alias.name}" for alias in node.names]
    return names
