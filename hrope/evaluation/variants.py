"""`compare=`: which groups are variants of one model, and which of them is the baseline of the others."""

from dataclasses import dataclass
from typing import Any

from data_modules.settings import OPERATIONAL, CorpusSettings
from hrope.config import EvaluateSettings, TrainSettings
from hrope.core.errors import HropeError, unknown_choice
from hrope.evaluation.groups import Group, Labels, as_written, assignment, corpus_label, model_label
from hrope.runs.differences import PRESETS, sort_key, varying
from hrope.runs.identity import flatten

_CORPUS_KEYS = set(CorpusSettings.model_fields) - OPERATIONAL | {"name"}
# Where the commands start from other values than `TrainSettings` has.
_COMMAND_DEFAULTS = {
    "trainer.precision": "32-true",
    "recipe": "standard",
    "encoding": "rotary",
    "model.indexing": "global",
}
_TITLE = "the title"  # a key for the name that a model goes by
_TEXT = "the text"  # a key for what was trained on and measured on, beyond the corpus's settings


@dataclass(frozen=True)
class Comparison:
    """A variant and its baseline, by their groups' corpus and label, and the short names that the report shows."""

    variant: tuple[str, str]
    baseline: tuple[str, str]
    mismatches: tuple[str, ...]  # what else sets them apart
    corpus: str
    model: str
    value: str
    baseline_value: str
    is_one_model: bool  # whether both go by the name `model`
    control: str = ""  # of a gap that is compared


def _settings_of(group: Group) -> dict[str, Any]:
    subject = group.first
    own, corpus = subject.description, subject.corpus.info
    table = {"model.scheme": "rotary"} | own.untuned
    table |= flatten({"corpus": corpus.settings.model_dump(mode="json", include=_CORPUS_KEYS)})
    table["trainer.precision"] = table.pop("precision", None)
    encoding = table.get("model.encoding.class") or table["model.scheme"]
    named = own.presets | {"encoding": encoding, "model.name": own.role, _TITLE: own.model}
    return table | named | {_TEXT: (own.training_fingerprint, corpus.fingerprint)}


def form_comparisons(
    groups: list[Group], settings: EvaluateSettings, labels: Labels
) -> tuple[list[Comparison], list[str]]:
    """Each variant with the nearest group that has the baseline's value; and notices of those without one."""
    if not settings.compared:
        return [], []
    tables = {group: _settings_of(group) for group in groups if group.first.description.trained_on}
    keys = _compared_keys(settings.compared, tables)
    of_corpus = any(key.startswith("corpus.") for key in keys)

    def value(table: dict[str, Any]) -> str:
        shown = [key for key in ("model.name", "corpus.name", *PRESETS) if key in keys] or keys
        if shown == ["model.name"]:
            return table.get(_TITLE, table["model.name"])
        parts = (assignment(key.removeprefix("corpus."), table.get(key)) for key in shown)
        return ", ".join(parts) if len(shown) > 1 else as_written(table.get(shown[0]))

    def other_differences(a: Group, b: Group) -> list[str]:
        differing = [key for key in varying([tables[a], tables[b]]) if key not in (*keys, *PRESETS, _TITLE)]
        implied = {_TEXT: of_corpus, "model.packing": "model.indexing" in keys}
        return [key for key in differing if not implied.get(key)]

    values = {group: value(table) for group, table in tables.items()}
    in_order = sorted(tables, key=lambda group: [sort_key(tables[group].get(key)) for key in keys])
    default = value(flatten(TrainSettings().model_dump(mode="json")) | _COMMAND_DEFAULTS)
    base = default if default in values.values() else values[in_order[0]]
    if settings.baseline is not None and (base := as_written(settings.baseline)) not in values.values():
        raise unknown_choice("baseline", base, set(values.values()))

    baselines, comparisons, notices = [group for group in tables if values[group] == base], [], []
    firsts = [group.first for group in baselines]
    for group in (group for group in in_order if values[group] != base):
        kin = [other for other in baselines if not {"model.name", "corpus.name"} & {*other_differences(group, other)}]
        nearest = min(kin, key=lambda other: len(other_differences(group, other)), default=None)
        if nearest is None or not nearest.seeds & group.seeds:
            notices.append(f"{group.label} on {group.corpus} has no run at the baseline {base} with one of its seeds.")
            continue
        others = other_differences(group, nearest)
        corpus, model = corpus_label(nearest.first, firsts, labels), model_label(nearest.first, firsts, labels)
        own, its = labels(values[group]), labels(base)
        own = ", ".join([own, *(assignment(key, tables[group].get(key)) for key in others if key != _TEXT)])
        is_one_model = tables[group][_TITLE] == tables[nearest][_TITLE]
        comparisons.append(Comparison(group.key, nearest.key, tuple(others), corpus, model, own, its, is_one_model))
    return comparisons, notices


def _compared_keys(names: tuple[str, ...], tables: dict[Group, dict[str, Any]]) -> list[str]:
    """The settings that vary, among those named, those below them, and those that a named preset gives."""
    everything = [key for key in varying(list(tables.values())) if key not in (_TEXT, _TITLE)]
    keys = []
    for name in names:
        below = [key for key in everything if key == name or key.startswith(f"{name}.")]
        if not below:
            choices = ", ".join(everything) or "their seeds at most"
            raise HropeError(f"compare={name}: the runs do not differ in that. They differ in: {choices}.")
        if "model.encoding.class" in below and "model.name" not in below:
            below, name = [*below, "encoding"], "encoding"
        keys += below + [key for key in everything if key.startswith(PRESETS.get(name, ()))]
    return keys
