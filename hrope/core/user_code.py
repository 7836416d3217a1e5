"""Find the files of a user's module, and import them from bytes that have been read once.

A command keeps to the bytes that it first read, so an edit cannot change its later jobs. It takes from the current
folder only the modules that the user names, and those that they import.
"""

import ast
import builtins
import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hrope.core.seeds import digest

_NEVER_LOCAL = {"hrope", "data_modules", "__main__", *sys.stdlib_module_names}
_COPY_PREFIX = "hrope_copy_"


class Source(NamedTuple):
    path: Path
    text: bytes

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


Sources = dict[str, Source]  # by the module's dotted name


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.served: Sources = {}
        self.is_pinning = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (source := self.served.get(name)):
            return None
        folders = [str(source.path.parent)] if source.is_package else None
        return spec_from_file_location(name, source.path, loader=self, submodule_search_locations=folders)

    def exec_module(self, module: ModuleType) -> None:
        source, package = self.served[module.__name__], module.__name__.partition(".")[0]
        if package.startswith(_COPY_PREFIX):
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(self._import_within, package)}
        exec(compile(source.text, source.path, "exec"), vars(module))

    def _import_within(
        self, package: str, name: str, own: Any = None, _: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """`import` for a run's copy, whose modules must find each other and not the user's present ones."""
        top = f"{package}.{name.partition('.')[0]}"
        if level or top not in self.served:
            return __import__(name, own, None, fromlist, level)
        module = __import__(f"{package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[top]


_importer = _Importer()
sys.meta_path.insert(0, _importer)


def pin_sources(earlier: Sources | None = None) -> None:
    """From now on, keep to the first reading of each file. `earlier` has those of the process that started this one."""
    _importer.is_pinning = True
    _importer.served |= earlier or {}


def pinned_sources() -> Sources:
    return _importer.served.copy()


def is_pinning() -> bool:
    return _importer.is_pinning


def serve_copy(sources: Sources, folder: Path) -> str:
    """Make a run's copy importable beside any other version of its modules, and return the package that holds it."""
    package = _COPY_PREFIX + digest([*sources, digest_of(sources)])[:16]
    _importer.served[package] = Source(folder / "__init__.py", b"")
    _importer.served |= {f"{package}.{name}": source for name, source in sources.items()}
    return package


def digest_of(sources: Sources) -> str:
    return digest([hashlib.sha256(sources[name].text).hexdigest() for name in sorted(sources)])[:16]


def read_sources(module: str, copy: Path | None = None) -> Sources:
    """A module and the local modules that it imports, without running any. An installed module has none.

    With `copy`, they are read from that folder, and otherwise from where Python would import them.
    """
    sources: Sources = {}
    waiting, seen, is_pinned = [module], set(), _importer.is_pinning and not copy
    while waiting:
        if not (name := waiting.pop()) or name in seen:
            continue
        seen.add(name)
        waiting.append(parent := name.rpartition(".")[0])
        pinned = _importer.served.get(name) if is_pinned else None
        if source := pinned or _read(name, copy or _root(name.partition(".")[0])):
            sources[name] = source
            waiting += _imports(source.text, name if source.is_package else parent)
    if is_pinned:
        _importer.served |= sources
    return sources


def relative_path(name: str, source: Source) -> Path:
    """Where a module lies in a run's copy."""
    path = Path(*name.split("."))
    return path / "__init__.py" if source.is_package else path.with_suffix(".py")


def _root(top: str) -> Path | None:
    """The folder that holds a top-level module, unless that module is installed."""
    with suppress(ValueError):  # for a module that was made in memory
        if top in _NEVER_LOCAL:
            return None
        if not (spec := find_spec(top)):
            return Path.cwd() if _importer.is_pinning else None
        root = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent
        return None if {"site-packages", "dist-packages"} & set(root.parts) else root
    return None


def _read(name: str, root: Path | None) -> Source | None:
    if root is None:
        return None
    path = root.joinpath(*name.split("."))
    with suppress(OSError):
        names = {entry.name for entry in path.parent.iterdir()}  # since macOS would find `Rope` in rope.py
        if path.name in names and (init := path / "__init__.py").is_file():
            return Source(init, init.read_bytes())
        if (file := path.with_suffix(".py")).name in names:
            return Source(file, file.read_bytes())
        if path.name in names and path.is_dir():
            return Source(init, b"")
    return None


@cache
def _imports(text: bytes, package: str) -> list[str]:
    """Every name in a file's import statements that could be a module's. A fault is left for the import to report."""

    def names() -> Iterator[str]:
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)

    with suppress(SyntaxError, ValueError):
        return list(names())
    return []
