"""What every command shares: reading its command line for Hydra, and ending with a message and an exit code."""

import argparse
import io
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.types import Quote, QuotedString

from hrope.core.console import show_messages
from hrope.core.errors import HropeError
from hrope.core.processes import Interrupted, postpone_collections
from hrope.core.user_code import pin_sources

# Their values are text. Hydra would reject `é`, `=`, brackets or `~` in them, and read 007 as a number.
_TEXT_KEYS = {
    *("runs", "out", "dump", "run_root", "cache_dir", "corpora", "tag", "init_from", "pretrained", "graft"),
    *(f"corpus.{key}" for key in ("path", "store", "tokenizer", "column", "id", "config", "revision", "name")),
    *(
        "model.name",
        "model.graft.revision",
        "logger.project",
        "logger.entity",
        "analysis.geometry.phrases",
        "analysis.geometry.prefix",
    ),
}
_HYDRA_FLAGS = (
    "-h",
    "--help",
    "--hydra-help",
    "--version",
    "-c",
    "--cfg",
    "-i",
    "--info",
    "-sc",
    "--shell-completion",
)


@dataclass(frozen=True)
class Arguments:
    overrides: list[str]
    multirun: bool
    flags: list[str]  # Hydra's own, which ask for information

    def keys(self) -> list[str]:
        return [override.partition("=")[0].lstrip("+~") for override in self.overrides]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise HropeError(f"{message}. See --help.")


def parse_arguments(argv: list[str]) -> Arguments:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    known, rest = parser.parse_known_args(argv)
    multirun = known.multirun or any(word.startswith("+sweep=") for word in rest)
    informing = any(word in _HYDRA_FLAGS for word in rest)
    flags = [word for word in rest if word.startswith("-") or ("=" not in word and not word.startswith("~"))]
    if flags and not informing:
        raise HropeError(f"Cannot read '{flags[0]}'. Settings are written key=value, without dashes. See --help.")
    overrides = [_prepare(word, multirun) for word in rest if word not in flags]
    overrides += task_scale(overrides)
    if known.config_dir is not None:
        folder = Path(known.config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise HropeError(f"--config-dir {known.config_dir} is no folder.")
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{folder}')}]")
    return Arguments(overrides, multirun, flags)


def task_scale(overrides: list[str]) -> list[str]:
    """The override that gives a task its own scale, unless another is named."""
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    return ["scale=task"] * (given.get("task", "null") != "null" and "scale" not in given)


def quoted(text: str) -> str:
    """`text` as one literal value, in which not even `${...}` means anything."""
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def _prepare(override: str, multirun: bool) -> str:
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if name.startswith("trainer."):
        return f"++{name}={_escaped(value)}"  # any argument of Lightning's; the names are checked later
    already_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    if not equals or value == "null" or already_quoted or name.startswith("hydra"):
        return override
    if not (name in _TEXT_KEYS or name.startswith("paths.")):
        return _escaped(override)
    if not value:
        raise HropeError(f"{name}= needs a value. To unset it, write {name}=null.")
    if _exists(value):
        return f"{key}={quoted(value)}"
    if name in ("runs", "corpora") and value.startswith("[") and value.endswith("]"):
        items = ",".join(quoted(item.strip().strip("'\"")) for item in value[1:-1].split(","))
        return f"{key}=[{items}]" if name == "runs" else f"{key}={items}"
    sweepable = multirun and name not in ("run_root", "cache_dir")
    parts = value.split(",") if sweepable else [value]
    return f"{key}={','.join(part if part == 'null' else quoted(part) for part in parts)}"


def _escaped(text: str) -> str:
    """Hydra's grammar takes other letters than ASCII only in quotes, and a table's keys cannot have quotes."""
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


def _exists(value: str) -> bool:
    try:
        return Path(value).expanduser().exists()
    except (OSError, RuntimeError):  # too long for a file name, or ~nobody
        return False


def command(body: Callable[[list[str]], int]) -> Callable[[], None]:
    """Make an entry point. A fault that the user can mend ends in one message, not a traceback."""

    @wraps(body)
    def main() -> None:
        log = show_messages()
        postpone_collections()
        if isinstance(sys.stdout, io.TextIOWrapper):  # corpus text may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        pin_sources()
        os.environ["PYTHONSAFEPATH"] = "1"  # or a worker process would import from the current folder
        try:
            sys.exit(body(sys.argv[1:]))
        except HropeError as error:
            log.error("%s", unescaped(str(error)))
            sys.exit(1)
        except (KeyboardInterrupt, Interrupted):
            log.info("Interrupted. The same command continues from what was saved.")
            sys.exit(130)

    return main
