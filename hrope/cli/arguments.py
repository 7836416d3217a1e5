"""What every command shares: reading its command line, and ending with a message and an exit code."""

import argparse
import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from functools import wraps
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.types import Quote, QuotedString

from hrope.core.errors import HropeError, log, show_messages
from hrope.core.plugins import pin_sources
from hrope.core.processes import Interrupted, postpone_collections

# The values of these keys are text. Hydra would reject `é`, `=`, brackets or `~` in them, and read 007 as a number.
_TEXT_KEYS = {
    "analysis.geometry.phrases",
    "analysis.geometry.prefix",
    "cache_dir",
    "corpora",
    "corpus.column",
    "corpus.config",
    "corpus.id",
    "corpus.name",
    "corpus.path",
    "corpus.revision",
    "corpus.store",
    "corpus.tokenizer",
    "dump",
    "graft",
    "init_from",
    "logger.entity",
    "logger.project",
    "model.graft.revision",
    "model.name",
    "out",
    "pretrained",
    "repeat",
    "run_root",
    "runs",
    "tag",
}
_HYDRA_FLAGS = {"-h", "--help", "--hydra-help", "--version", "-c", "--cfg", "-i", "--info", "-sc", "--shell-completion"}


def command(body: Callable[[list[str]], int]) -> Callable[[], None]:
    """Make an entry point. A fault that the user can mend ends in one message, not a traceback."""

    @wraps(body)
    def main() -> None:
        show_messages()
        postpone_collections()
        if isinstance(sys.stdout, io.TextIOWrapper):  # corpus text may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        pin_sources()
        os.environ["PYTHONSAFEPATH"] = "1"  # or a worker process would import from the current folder
        os.environ["HROPE_COMMAND"] = shlex.join([Path(sys.argv[0]).name, *sys.argv[1:]])  # for runs and reports
        try:
            sys.exit(body(sys.argv[1:]))
        except HropeError as error:
            log.error("%s", unescaped(str(error)))
            sys.exit(1)
        except (KeyboardInterrupt, Interrupted):
            log.info("Interrupted. The same command continues from what was saved.")
            sys.exit(130)

    return main


def answer_help(argv: list[str], usage: str) -> None:
    """Print the usage and exit, if the command line asks for help."""
    if "-h" in argv or "--help" in argv:
        print(usage)
        sys.exit(0)


def parse_folders(argv: list[str], usage: str) -> tuple[list[str], dict[str, str]]:
    """The folders and the settings of a command that needs no Hydra. The name of a folder may look like a setting."""
    answer_help(argv, usage)
    folders = []
    settings = {}
    for word in argv:
        key, equals, value = word.partition("=")
        if key == "runs" and value:
            folders.append(value)
        elif equals and key.replace(".", "").isidentifier() and not _exists(word) and not glob(word):  # noqa: PTH207
            settings[key] = value
        elif word and not word.startswith("-"):
            folders.append(word)
        else:
            raise HropeError(f"Cannot read '{word}'. Give folders, and settings as key=value.\n\n{usage}")
    return folders, settings


class Arguments(NamedTuple):
    """The command line of a command whose settings Hydra composes."""

    overrides: list[str]
    multirun: bool
    flags: list[str]  # Hydra's own, which ask for information


def parse_arguments(argv: Iterable[str]) -> Arguments:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    try:
        known, rest = parser.parse_known_args(list(argv))
    except argparse.ArgumentError as error:
        raise HropeError(f"{error}. See --help.") from None
    multirun = known.multirun or any(word.startswith("+sweep=") for word in rest)
    flags = [word for word in rest if word.startswith("-") or ("=" not in word and not word.startswith("~"))]
    if flags and _HYDRA_FLAGS.isdisjoint(flags):
        raise HropeError(f"Cannot read '{flags[0]}'. Settings are written key=value, without dashes. See --help.")
    overrides = [_for_hydra(word, multirun) for word in rest if word not in flags]
    overrides += task_scale(overrides)
    if known.config_dir is not None:
        folder = Path(known.config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise HropeError(f"--config-dir {known.config_dir} is no folder.")
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{folder}')}]")
    return Arguments(overrides, multirun, flags)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def task_scale(overrides: list[str]) -> list[str]:
    """The override that gives a task its own scale. There is none without a task, or if another scale is named."""
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    return ["scale=task"] if given.get("task", "null") != "null" and "scale" not in given else []


def quoted(text: str) -> str:
    """`text` as one literal value, in which not even `${...}` means anything."""
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def _for_hydra(override: str, multirun: bool) -> str:
    """The override with the quotes and escapes under which Hydra reads it as the user meant it."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if not is_quoted:  # a wandb agent writes null as None, for a whole value or for an item of a list
        value = re.sub(r"(^|[,\[] ?)None(?=$|[,\]])", r"\1null", value)
        override = key + equals + value
    if name.startswith("trainer."):
        return f"++{name}={_escaped(value)}"  # any argument of Lightning's; the names are checked later
    if not equals or value == "null" or is_quoted or name.startswith("hydra"):
        return override
    if not (name in _TEXT_KEYS or name.startswith("paths.")):
        return _escaped(override)
    if not value:
        raise HropeError(f"{name}= needs a value. To unset it, write {name}=null.")
    if _exists(value):
        return f"{key}={quoted(value)}"
    if name in ("runs", "corpora", "corpus.column") and value.startswith("[") and value.endswith("]"):
        items = ",".join(quoted(item.strip().strip("'\"")) for item in value[1:-1].split(","))
        return f"{key}={items}" if name == "corpora" else f"{key}=[{items}]"
    is_swept = multirun and name not in ("run_root", "cache_dir", "out")
    parts = value.split(",") if is_swept else [value]
    return f"{key}={','.join(part if part == 'null' else quoted(part) for part in parts)}"


def _escaped(text: str) -> str:
    """Hydra's grammar takes other letters than ASCII only in quotes, and the keys of a table cannot have quotes."""
    return re.sub(r"[^\0-\x7f]", lambda letter: f"__u{ord(letter[0]):06x}", text)


def unescaped(value: Any) -> Any:
    """A text, or nested lists and dicts of texts, with the letters that `_escaped` had replaced."""
    if isinstance(value, dict):
        return {unescaped(key): unescaped(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(unescaped, value))
    if isinstance(value, str):
        return re.sub(r"__u((?:0[0-9a-f]|10)[0-9a-f]{4})", lambda code: chr(int(code[1], 16)), value)
    return value


def _exists(path: str) -> bool:
    """Unlike pathlib, this raises no error for a text that is too long for a file's name, or for ~nobody."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111
