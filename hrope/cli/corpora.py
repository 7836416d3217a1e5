"""`corpora=`: a folder or a list whose entries are each a corpus of their own."""

from collections.abc import Iterator
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from data_modules.sources.local import CARD, SAVED_STATE
from data_modules.store import INFO_FILE
from hrope.cli.arguments import quoted
from hrope.cli.compose import sweep_axes
from hrope.core.errors import HropeError


def with_each_corpus(overrides: list[str]) -> Iterator[str]:
    """The overrides, with `corpora=` as a list to sweep over."""
    for text in overrides:
        if not text.startswith("corpora=") or text == "corpora=null":
            yield text
            continue
        single = (OverridesParser.create().parse_overrides([one])[0] for one in sweep_axes([text])["corpora"])
        if not any(other.startswith("corpus=") for other in overrides):
            yield "corpus=text"
        yield "corpora=" + ",".join(quoted(str(path)) for path in _paths([str(one.value()) for one in single]))


def _paths(entries: list[str]) -> list[Path]:
    """A folder that is named alone holds the corpora, unless it is a prepared store or a saved data set."""
    paths = [Path(entry).expanduser() for entry in entries]
    if missing := [str(path) for path in paths if not path.exists()]:
        raise HropeError(f"corpora= takes files and folders, and there is no {missing[0]}. For ours, use corpus=a,b.")
    marks = (INFO_FILE, SAVED_STATE, "dataset_dict.json")
    if len(paths) == 1 and paths[0].is_dir() and not any((paths[0] / name).exists() for name in marks):
        paths = [
            p for p in sorted(paths[0].iterdir()) if not p.name.startswith(".") and not CARD.fullmatch(p.name.lower())
        ]
    if not paths:
        raise HropeError(f"corpora={entries[0]} is empty. It needs a file or a folder for each corpus.")
    return paths
