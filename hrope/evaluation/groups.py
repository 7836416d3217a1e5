"""Who is compared with whom.

A `Group` pools the runs that differ in their seed alone. A `Pair` sets a group against a control that its model
names. Under `compare=`, a `Comparison` sets a variant of a model against the variant at the baseline's value.
Under `trend=`, a `Series` holds one model's pairs with one control, at several sizes.
"""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, cast

from data_modules.settings import OPERATIONAL, CorpusSettings
from hrope.config import EvaluateSettings, TrainSettings
from hrope.core.errors import HropeError, unknown_choice
from hrope.core.seeds import digest
from hrope.evaluation.tables import with_symbols
from hrope.evaluation.tuning import is_number
from hrope.model.subject import Subject
from hrope.runs.differences import PRESETS, as_written, flatten, in_short, partition, sort_key, varying
from hrope.runs.run import Run

_CORPUS_KEYS = set(CorpusSettings.model_fields) - OPERATIONAL | {"name"}
# Where the commands start from other values than `TrainSettings` has.
_COMMAND_DEFAULTS = {
    "trainer.precision": "32-true",
    "recipe": "standard",
    "encoding": "rotary",
    "model.indexing": "global",
    "model.name": "rope",
}
_OF_THE_ENCODING = (*PRESETS["encoding"], "model.name", "model.indexing")  # how the keys begin that `model=` sets
# Two further keys among a model's settings.
_TITLE = "the title"  # the name that the model goes by
_TEXT = "the text"  # what the model was trained on and is measured on, beyond the corpus's settings


@dataclass(frozen=True, eq=False)
class Group:
    """Models that differ in their seed alone. `corpus` and `label` are the names that the report shows."""

    corpus: str
    label: str
    subjects: list[Subject]  # by seed

    @property
    def first(self) -> Subject:
        return self.subjects[0]

    @property
    def key(self) -> tuple[str, str]:
        """What identifies the group, also at other seeds and steps."""
        return self.corpus, self.label

    @property
    def seeds(self) -> set[int]:
        return {subject.seed for subject in self.subjects}

    def at_seeds(self, seeds: Container[int]) -> "Group":
        return Group(*self.key, [subject for subject in self.subjects if subject.seed in seeds])


@dataclass(frozen=True)
class Pair:
    """A model's group and its control's, at the seeds that both have."""

    model: Group
    control: Group
    mismatches: tuple[str, ...] = ()  # what sets the two apart, beyond what makes one the other's control


class Comparison(NamedTuple):
    """A variant and its baseline, with the short names that the report shows."""

    variant: tuple[str, str]  # the key of its group
    baseline: tuple[str, str]
    mismatches: tuple[str, ...]  # what sets the two apart, beyond the compared setting
    corpus: str  # the baseline's labels, without the compared setting
    model: str
    value: str  # of the compared setting, in the variant
    baseline_value: str
    is_one_model: bool  # whether both go by the name `model`
    control: str = ""  # where a gap is compared, the control in that gap

    @property
    def label(self) -> str:
        return f"{self.value} against {self.baseline_value}"


class Series(NamedTuple):
    """A model and its control at several sizes."""

    about: Pair  # all their runs at the seeds that every size has, under labels without the size
    sizes: dict[Pair, float]
    measure: str  # what a size counts: a setting, or the parameters
    spans_texts: bool  # whether the pairs differ in their text or its tokens


def across(groups: Sequence[Group], corpora: str) -> Group:
    """One model on several corpora. The group has all the runs, so that each run's caveats go with its results."""
    return Group(corpora, groups[0].label, [subject for group in groups for subject in group.subjects])


def text_of(subject: Subject) -> str:
    """The fingerprint of the text that a model is measured on, if it has any."""
    return subject.corpus.info.fingerprint if subject.has_corpus else ""


# Groups and their labels


def _assignment(key: str, value: object) -> str:
    """A setting as it stands in a label, such as "paragraph.top=2"."""
    shown = value if isinstance(value, list | dict) else in_short(value)
    return f"{key.removeprefix('model.').removeprefix('axes.')}={shown}"


class DisplayNames:
    """Names models and corpora. `names` is `labels=`: the user's own names for those, and for values of settings.

    Under `compare=`, only the values of the `compared` settings can be renamed.
    """

    def __init__(self, names: Mapping[str, str] | None = None, compared: Sequence[str] = ()) -> None:
        self.names = {as_written(key): with_symbols(name) for key, name in (names or {}).items()}
        self.known: set[str] = set()  # all that could have been given a name
        self._keys = tuple(re.sub(r"^(model|corpus)\b\.?(axes\b\.?)?", "", key) for key in compared) or ("",)

    def __call__(self, name: str, differences: Sequence[str] = ()) -> str:
        """The label of a model or a corpus, with the settings in which it differs from its namesakes."""
        words: list[str] = []
        for text in (name, *differences):
            key = text.partition("=")[2] if words and text.startswith(self._keys) else text
            self.known.add(key)
            words.append(self.names.get(key, text))
        return f"{words[0]} [{', '.join(words[1:])}]" if differences else words[0]

    def refuse_unused(self) -> None:
        """Once everything has its label, a name in `labels=` that nothing has used is a mistake."""
        if unused := self.names.keys() - self.known:
            raise unknown_choice("key in labels", min(unused), self.known)

    def of_corpus(self, subject: Subject, everyone: list[Subject]) -> str:
        if not subject.has_corpus:
            return ""
        # Stores with the same content are one corpus, which goes by the settings of the first.
        stores = {text_of(other): other.corpus.info.settings for other in reversed(everyone) if other.has_corpus}
        name = stores[text_of(subject)].name
        namesakes = {text: each.model_dump(exclude=OPERATIONAL) for text, each in stores.items() if each.name == name}
        own = namesakes[text_of(subject)]
        tables = list(namesakes.values())
        differences = [_assignment(key, own[key]) for key in varying(tables)]
        if tables.count(own) > 1:
            differences.append(f"content={text_of(subject):.6}")
        return self(name, differences)

    def of_model(self, subject: Subject, everyone: list[Subject]) -> str:
        own = subject.description
        namesakes = [other.description for other in everyone if other.description.model == own.model]
        differences = [_assignment(key, getattr(own, key)) for key in varying([other.presets for other in namesakes])]
        alike = [other.untuned for other in namesakes if other.presets == own.presets]
        differences += [_assignment(key, own.settings.get(key)) for key in varying(alike)]
        if any(other.role != own.role for other in namesakes):
            differences.append(f"model={own.role}")
        if own.training_fingerprint not in (None, text_of(subject)):
            versions = {other.training_fingerprint for other in namesakes if other.trained_on == own.trained_on}
            version = f" {own.training_fingerprint:.6}" if len(versions) > 1 else ""
            differences.append(f"trained on {own.trained_on}{version}")
        return self(own.model, differences)


def form_groups(subjects: Sequence[Subject], labels: DisplayNames | None = None) -> list[Group]:
    """Pool the seeds of each model. The groups come by corpus, and those that name controls come first."""

    def all_but_the_seed(subject: Subject) -> str:
        own = subject.description
        return digest([own.role, own.settings, own.training_fingerprint, text_of(subject)])

    labels = labels or DisplayNames()
    pools = [sorted(pool, key=lambda subject: subject.seed) for pool in partition(subjects, all_but_the_seed)]
    firsts = [pool[0] for pool in pools]
    groups = [Group(labels.of_corpus(pool[0], firsts), labels.of_model(pool[0], firsts), pool) for pool in pools]
    if labels.names and len({group.key for group in groups}) < len(groups):
        raise HropeError("labels= gives two different models or corpora the same name. Give each its own.")
    return sorted(groups, key=_place)


def _place(group: Group) -> tuple[str, bool, list[str | float]]:
    """The numbers in a label count by their values, so that steps=500 comes before steps=1500."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", group.label)
    label = [float(part) if index % 2 else part for index, part in enumerate(parts)]
    return group.corpus, not group.first.description.controls, label


# A model and its control


def form_pairs(groups: list[Group], baseline: str | None = None) -> tuple[list[Pair], list[str]]:
    """Pair each group with the nearest group of each control that its model names. Also give notices of any flaw.

    The model that goes by the name `baseline` is a further control of every other model, whatever their encodings.
    """
    pairs = []
    notices = []
    for group in groups:
        model = group.first
        if model.description.model == baseline:
            continue
        for role in dict.fromkeys(filter(None, (*model.description.controls, baseline))):
            name_of = attrgetter("first.description.model" if role == baseline else "first.description.role")
            named = [other for other in groups if name_of(other) == role and other is not group]
            # Paired statistics need the same windows of the same documents.
            candidates = [
                other for other in named if other.corpus == group.corpus and other.first.context == model.context
            ]
            if not candidates:
                if model.corpus.info.settings.name in [other.first.corpus.info.settings.name for other in named]:
                    notices.append(
                        f"{group.label} and {role} on {group.corpus} are not matched: "
                        "their tokens or context differ, so there is no gap."
                    )
                continue
            control = min(candidates, key=lambda g: (len(_mismatches(model, g.first)), -len(g.seeds & group.seeds)))
            title = f"{group.label} and {control.label} on {group.corpus}"
            seeds = group.seeds & control.seeds
            if not seeds:
                notices.append(f"{title} are not matched: they share no seed, so there is no gap.")
                continue
            pair = _pair(group.at_seeds(seeds), control.at_seeds(seeds), _OF_THE_ENCODING if role == baseline else ())
            pairs.append(pair)
            if pair.mismatches:
                notices.append(f"{title} are not matched: they differ in {in_words(pair.mismatches)}.")
            if unpaired := sorted(group.seeds ^ control.seeds):
                notices.append(f"The gaps between {title} leave out the seeds {unpaired}, which only one has.")
    return pairs, notices


def _pair(model: Group, control: Group, expected: tuple[str, ...]) -> Pair:
    differing = [key for key in _mismatches(model.first, control.first) if not key.startswith(expected)]
    same_steps = [run.step for run in model.subjects] == [run.step for run in control.subjects]
    one_stopping_rule = model.first.checkpoint == "best" or "steps" in model.first.description.tuned
    if not (differing or same_steps or one_stopping_rule):
        differing = ["the checkpoint's step"]
    return Pair(model, control, tuple(differing))


def _mismatches(model: Subject, control: Subject) -> list[str]:
    """The settings in which two models differ, beyond those that make one the other's control."""
    ours = model.description
    theirs = control.description
    model_axes, control_axes = (set(filter(subject.sees, subject.axes)) for subject in (model, control))
    shared_axes = model_axes & control_axes
    control_is_flat = control_axes <= {"token"}  # a flat model reads no structure
    one_is_flat = control_is_flat or model_axes <= {"token"}
    # Any other encoding may be set against a flat model without an encoding class, which has a scheme in its place.
    scheme = theirs.settings.get("model.scheme")
    against_flat = control_is_flat and scheme not in (None, ours.settings.get("model.scheme"))
    # A control with labels may differ in the labels of one axis: by their rule, or by lacking the axis.
    other_rules = {key.split(".")[2] for key in varying([ours.settings, theirs.settings]) if ".rule" in key}
    relabelled = (other_rules & shared_axes) | (model_axes ^ control_axes)

    def by_design(key: str) -> bool:
        if key.startswith("model.encoding"):
            return against_flat
        if key.startswith("model.axes."):
            axis, setting = key.split(".")[2:4]
            if against_flat or axis not in shared_axes:
                return True
            if setting == "rule":
                return one_is_flat or len(relabelled) == 1
            return setting == "share" and model_axes != control_axes
        return key == "model.scheme" or (key in ("model.indexing", "model.packing") and one_is_flat)

    differing = [key for key in varying([ours.untuned, theirs.untuned]) if not by_design(key)]
    if ours.training_fingerprint != theirs.training_fingerprint:
        differing.append("the training corpus")
    return differing


def in_words(differing: Sequence[str]) -> str:
    """The settings that make two models not comparable, with the remedy if one of them is a learning rate."""
    rates = ["optim.lr"] if "optim.muon" in differing else ["optim.lr", "optim.muon.rate", "optim.muon.adamw_rate"]
    listed = ", ".join(differing)
    for key in differing:
        if key in rates:
            return f"{listed} (tune={key} compares each at its own best value)"
    return listed


# A variant and its baseline


def _settings_of(subject: Subject) -> dict[str, Any]:
    """All that `compare=` can name, by dotted key."""
    own = subject.description
    table = {"model.scheme": "rotary"} | own.untuned
    table |= flatten(subject.corpus.info.settings.model_dump(mode="json", include=_CORPUS_KEYS), "corpus.")
    table["trainer.precision"] = table.pop("precision", None)
    table |= own.presets
    return table | {
        "encoding": table.get("model.encoding.class") or table["model.scheme"],
        "model.name": own.role,
        _TITLE: own.model,
        _TEXT: (own.training_fingerprint, text_of(subject)),
    }


def _named_keys(option: str, names: tuple[str, ...], tables: list[dict[str, Any]]) -> list[str]:
    """The settings that vary, among those that are named, those below a name, and those that a named preset gives."""
    everything = [key for key in varying(tables) if key not in (_TEXT, _TITLE)]
    keys = []
    for name in names:
        below = [key for key in everything if f"{key}.".startswith(f"{name}.")]
        if not below:
            choices = ", ".join(everything) or "their seeds at most"
            raise HropeError(f"{option}={name}: the runs do not differ in that. They differ in: {choices}.")
        if "model.name" in below:  # two encodings must still have the same shape
            below = [key for key in everything if key.startswith(_OF_THE_ENCODING)]
        elif "model.encoding.class" in below:
            name = "encoding"
            below.append(name)
        keys += below + [key for key in everything if key.startswith(PRESETS.get(name, ()))]
    return keys


def _expected(keys: list[str]) -> list[str]:
    """The keys that may differ between two models that differ in `keys`."""
    expected = [*keys, *PRESETS, _TITLE]
    if any(key.startswith("corpus.") for key in keys):
        expected.append(_TEXT)
    if "model.indexing" in keys:
        expected.append("model.packing")
    if "model.block" in keys:
        expected.append("model.activation")
    return expected


def _value(table: dict[str, Any], keys: list[str]) -> str:
    """A model's value of the compared settings. A name or a preset stands for the settings that come with it."""
    shown = [key for key in ("model.name", "corpus.name", *PRESETS) if key in keys] or keys
    if shown == ["model.name"]:
        return table.get(_TITLE, table["model.name"])
    if len(shown) == 1:
        return as_written(table.get(shown[0]))
    return ", ".join(_assignment(key.removeprefix("corpus."), table.get(key)) for key in shown)


def form_comparisons(
    groups: list[Group], settings: EvaluateSettings, labels: DisplayNames
) -> tuple[list[Comparison], list[str]]:
    """Set each variant against the nearest group with the baseline's value. Also give notices of those without one."""
    if not settings.compared:
        return [], []
    tables = {group: _settings_of(group.first) for group in groups if group.first.description.trained_on}
    keys = _named_keys("compare", settings.compared, list(tables.values()))
    values = {group: _value(table, keys) for group, table in tables.items()}
    in_order = sorted(tables, key=lambda group: [sort_key(tables[group].get(key)) for key in keys])

    # The baseline's value is the one that the user gives, or else the default, or else the lowest.
    base = _value(flatten(TrainSettings().model_dump(mode="json")) | _COMMAND_DEFAULTS, keys)
    if settings.baseline is not None:
        base = as_written(settings.baseline)
        if base not in values.values():
            raise unknown_choice("baseline", base, set(values.values()))
    elif base not in values.values():
        base = "hierarchical" if "hierarchical" in values.values() else values[in_order[0]]
    baselines = [group for group in tables if values[group] == base]
    firsts = [group.first for group in baselines]

    expected = _expected(keys)
    comparisons = []
    notices = []
    for group in in_order:
        if group in baselines:
            continue
        table = tables[group]
        differing = {
            other: [key for key in varying([table, tables[other]]) if key not in expected] for other in baselines
        }
        candidates = [other for other in baselines if {"model.name", "corpus.name"}.isdisjoint(differing[other])]
        nearest = min(candidates, key=lambda other: len(differing[other]), default=None)
        if not (nearest and nearest.seeds & group.seeds):
            notices.append(f"{group.label} on {group.corpus} has no run at the baseline {base} with one of its seeds.")
            continue
        further = [_assignment(key, table.get(key)) for key in differing[nearest] if key != _TEXT]
        comparisons.append(
            Comparison(
                group.key,
                nearest.key,
                tuple(differing[nearest]),
                labels.of_corpus(nearest.first, firsts),
                labels.of_model(nearest.first, firsts),
                ", ".join([labels(values[group]), *further]),
                labels(base),
                is_one_model=table[_TITLE] == tables[nearest][_TITLE],
            )
        )
    return comparisons, notices


# A pair at several sizes


def form_series(pairs: list[Pair], names: tuple[str, ...], labels: DisplayNames) -> list[Series]:
    """Gather the pairs of each model, control and corpus. The first of the named settings gives a pair's size."""
    tables = {pair: _settings_of(pair.model.first) for pair in pairs}
    expected = _expected(_named_keys("trend", names, list(tables.values()))) if pairs else []

    def names_of(pair: Pair) -> tuple[str, ...]:
        return tables[pair]["corpus.name"], tables[pair][_TITLE], pair.control.first.description.model

    found = []
    for family in partition(pairs, names_of):
        measure = names[0]
        sizes: dict[Pair, Any] = {pair: tables[pair].get(measure) for pair in family}
        if not all(is_number(size) and size > 0 for size in sizes.values()):
            measure = "parameters"
            sizes = {pair: cast(Run, pair.control.first).manifest.parameters for pair in family}
        seeds = set.intersection(*(pair.model.seeds for pair in family))
        if seeds and len(set(sizes.values())) > 1:
            differing = varying([tables[pair] for pair in family])
            mismatches = [key for key in differing if key not in expected]
            mismatches += dict.fromkeys(key for pair in family for key in pair.mismatches)
            corpus, model, control = map(labels, names_of(family[0]))
            models = Group(corpus, model, [run for pair in family for run in pair.model.subjects]).at_seeds(seeds)
            controls = Group(corpus, control, [run for pair in family for run in pair.control.subjects]).at_seeds(seeds)
            found.append(Series(Pair(models, controls, tuple(mismatches)), sizes, measure, _TEXT in differing))
    if not found:
        raise HropeError(
            f"trend={names[0]} needs a model and its control, or rope, at two sizes with the same seeds. "
            "Train some, as with -m model=hierarchical,rope steps=200,400,800 seed=0,1,2."
        )
    return found
