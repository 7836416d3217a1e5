"""Compose a command's settings with Hydra, and put Hydra's errors in our words."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hrope.cli.arguments import Arguments, key_of, unescaped
from hrope.core.errors import HropeError, unknown_choice

if TYPE_CHECKING:
    from hrope.config import TrainSettings

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
_GIVEN_BY_A_BASE = r"corpus\.(tokenizer|vocab_size)|model\.(layers|heads|width|dropout|axes\.(token\..*|\w+\.share))"


def run_hydra(name: str, task: Callable[[DictConfig], Any], argv: list[str]) -> None:
    original = sys.argv
    sys.argv = [original[0], *argv]
    try:
        hydra.main(str(CONF), name, version_base="1.3")(task)()
    finally:
        sys.argv = original


def answer_flags(name: str, arguments: Arguments) -> None:
    """Let Hydra answer --help, --cfg and the like, and exit."""
    if arguments.flags:
        run_hydra(name, lambda _: None, arguments.overrides + arguments.flags)
        sys.exit(0)


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Point Hydra at conf/. `hrope.build` may be called inside a user's own Hydra program, which gets its own back."""
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra


def compose(name: str, overrides: list[str], typed: Iterable[str] = ()) -> DictConfig:
    """conf/<name>.yaml under the overrides. An override that the user has `typed` is refused if it has no effect."""
    with _own_hydra():
        try:
            config = hydra.compose(name, overrides, return_hydra_config=True)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise _explain(error, name, overrides) from None
    for override in typed:
        _refuse_if_idle(key_of(override), config)
    return config


def plain(config: DictConfig) -> dict[str, Any]:
    """The settings as plain data. `block`, `graft`, `encoding` and `corpora` move to where they belong."""
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        data: Any = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise _impossible(error) from None
    del data["paths"]
    data.pop("block", None)
    if "graft" in data:
        source = data.pop("graft")
        data["model"]["graft"] = source and data["model"]["graft"] | {"source": source}
    if (target := data.pop("encoding", None)) is not None:
        arguments = data["model"].get("encoding") or {}
        if "_target_" in arguments:
            raise HropeError(f"model={data['model']['name']} has an encoding of its own. Use model=hierarchical.")
        data["model"]["encoding"] = arguments | {"_target_": target}
    if (entry := data.pop("corpora", None)) is not None:
        if data["corpus"]["source"] not in ("text", "segmented"):
            raise HropeError(f"corpora= reads your own files. Give corpus=text, not corpus={data['corpus']['name']}.")
        data["corpus"] |= _one_of_the_corpora(entry)
    return unescaped(data)


def _one_of_the_corpora(entry: str) -> dict[str, Any]:
    """What one entry of `corpora` changes in `corpus`: it is a prepared store, or text that goes by the file's name."""
    from data_modules.sources.reading import File  # here, so that --help stays quick
    from data_modules.store import INFO_FILE

    path = Path(entry).expanduser()
    if (path / INFO_FILE).exists():
        return {"store": entry}
    ending = File(path.name, path, 0).format if path.is_file() else ""
    return {"path": entry, "name": path.name[: path.name.lower().rfind(ending)] or path.name}


def train_settings(config: DictConfig, overrides: Iterable[str] = ()) -> "TrainSettings":
    """The typed settings of a job, with a `variant` that names the overrides that shape its result."""
    from hrope.config import TrainSettings  # here, so that --help stays quick
    from hrope.core.settings import parse_settings
    from hrope.runs.identity import name_variant

    settings = parse_settings(TrainSettings, plain(config))
    return settings.model_copy(update={"variant": settings.variant or name_variant(settings, map(key_of, overrides))})


def sweep_axes(overrides: list[str]) -> dict[str, list[str]]:
    """For each key, one override for each of its values. A later mention of a key replaces an earlier one."""
    axes = {}
    for text in overrides:
        try:
            override = OverridesParser.create().parse_overrides([text])[0]
            key = override.get_key_element()
            pattern = override.value()
            if isinstance(pattern, Glob):
                axes[key] = _glob(key, pattern, overrides)
            elif override.is_sweep_override():
                axes[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
            else:
                axes[key] = [text]
        except HydraException:
            raise HropeError(
                f"Cannot read '{text}'. Write key=value, and put quotes around odd values: key=\"'a b'\"."
            ) from None
    return axes


def _glob(key: str, pattern: Glob, overrides: list[str]) -> list[str]:
    """An override for each matching task, or choice of a config group. The `overrides` may name a user's conf/."""
    from data_modules.tasks import TASKS  # here, so that --help stays quick

    with _own_hydra():
        choices = GlobalHydra.instance().config_loader().get_group_options(key_of(key), overrides=overrides)
    matches = pattern.filter(list(TASKS) if key == "task" else choices)
    if not matches:
        raise HropeError(f"{key}=glob(...) matches nothing. It picks among named choices, as in 'model=glob(*rope*)'.")
    return [f"{key}={match}" for match in matches]


def combinations(axes: Mapping[str, list[str]]) -> list[list[str]]:
    return [list(job) for job in product(*axes.values())]


def _refuse_if_idle(key: str, config: DictConfig) -> None:
    """A prepared store, a task and a pretrained model have settings of their own, so the user's would be ignored."""
    has_store = OmegaConf.select(config, "corpus.store") is not None
    has_base = config.get("graft") is not None
    has_encoding = config.get("encoding") or OmegaConf.select(config, "model.encoding")
    if config.get("task") and re.fullmatch(r"corpus(\..*)?|corpora|graft|model\.context", key):
        raise HropeError(f"{key} has no effect with task=, whose examples replace the corpus and set the context.")
    if has_store and key.startswith("corpus.") and key != "corpus.store":
        raise HropeError(f"{key} has no effect on a prepared store. Give it to hrope-prepare instead.")
    if has_base and re.fullmatch(_GIVEN_BY_A_BASE, key):
        raise HropeError(
            f"{key} has no effect on a graft, which keeps its base model's shape, tokenizer and token planes. "
            "model.graft.planes sets the new ones."
        )
    if has_encoding and re.fullmatch(r"model\.axes\.\w+\.(share|base|top|learnable)", key):
        raise HropeError(f"{key} has no effect on that encoding. Its own settings are under model.encoding.")
    if key == "model.activation" and config.model.block == "llama":
        raise HropeError("model.activation has no effect with block=llama, whose MLP is SwiGLU.")
    if not has_base and key.startswith("model.graft"):
        raise HropeError(f"{key} needs a model to graft onto. Add graft=<Hub id or folder>.")


def _explain(error: Exception, name: str, overrides: list[str]) -> HropeError:
    """Find the mistake in the overrides that Hydra could not compose."""
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and "/" in error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        # Hydra names no options for an entry of a list.
        return unknown_choice(group, option, error.options or (file.stem for file in CONF.glob(f"{group}/*.yaml")))
    if len(combinations(sweep_axes(overrides))) > 1:
        return HropeError(
            "A list of values with commas needs -m, which runs them all. One list is written 'key=[a,b]'."
        )

    # Which keys exist depends on the choice of model, corpus and so on, so compose without the other overrides.
    config = hydra.compose(name, return_hydra_config=True)
    groups = {*config.hydra.runtime.choices, *config.keys() & {"analysis"}, "hydra.searchpath"}
    choices = [override for override in overrides if key_of(override) in groups or override.startswith("+")]
    try:
        config = hydra.compose(name, choices, return_hydra_config=True)
    except HydraException:
        return _impossible(error)
    known = list(_keys(OmegaConf.to_container(config)))
    replaced = [key_of(override) for override in overrides if not override.startswith(("+", "~"))]
    key = next((key for key in replaced if key not in (*known, *config.hydra.runtime.choices)), None)
    if key is None:
        return _impossible(error)

    parent = key.rpartition(".")[0]
    if key == "sweep":
        return HropeError("A study from sweeps/ is chosen with a plus: +sweep=<name>.")
    if parent.startswith("analysis.") and parent not in known and (CONF / f"{parent.replace('.', '/')}.yaml").exists():
        analysis = parent.removeprefix("analysis.")
        return HropeError(f"{key} needs {analysis} among the analyses: add it to 'analysis=[...]'.")
    if parent == "corpus" and parent not in known:
        return HropeError(f"{key} needs a corpus to be chosen too, as in corpus=text.")
    known = [other for other in known if other.startswith("hydra") == key.startswith("hydra")]
    siblings = [other for other in known if other.rpartition(".")[0] == parent]
    return unknown_choice("key", key, siblings or [other for other in known if "." not in other], also_near=known)


def _impossible(error: Exception) -> HropeError:
    words = f"{error} {error.__cause__ or ''}".split()
    return HropeError(f"Impossible setting: {' '.join(words)}")


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    """The dotted keys of a nested table, with those of the tables themselves."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield f"{prefix}{key}"
            yield from _keys(value, f"{prefix}{key}.")
