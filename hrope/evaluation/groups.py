"""Pool the runs that differ in their seed alone, label the groups, and pair each with its controls."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from data_modules.settings import OPERATIONAL
from hrope.core.errors import HropeError
from hrope.core.seeds import digest
from hrope.model.subject import Subject
from hrope.runs.differences import partition, varying
from hrope.runs.identity import in_short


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
        """What stays the same at other seeds and steps."""
        return self.corpus, self.label

    def at_seeds(self, seeds: Iterable[int]) -> "Group":
        wanted = set(seeds)
        return Group(self.corpus, self.label, [subject for subject in self.subjects if subject.seed in wanted])

    @property
    def seeds(self) -> set[int]:
        return {subject.seed for subject in self.subjects}


@dataclass(frozen=True)
class Pair:
    """A model's group and its control's, at the seeds that both have."""

    model: Group
    control: Group
    mismatches: tuple[str, ...] = ()  # what sets them apart, beyond what makes one the other's control


def across(groups: Sequence[Group], corpora: str) -> Group:
    """One model on several corpora. It has all their runs, so that a caveat of any goes with a result over them."""
    return Group(corpora, groups[0].label, [subject for group in groups for subject in group.subjects])


def as_written(value: object) -> str:
    """One spelling for a value that may have been typed as 1e-3 or as 0.001."""
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return in_short(value)


class Labels:
    """`labels=`: a user's names for models, corpora, and the values of the settings that are compared, or of any."""

    def __init__(self, names: Mapping[str, str] | None = None, compared: Sequence[str] = ()) -> None:
        self.names = {as_written(key): name for key, name in (names or {}).items()}
        self.known: set[str] = set()  # all that could have been given a name
        self._keys = tuple(re.sub(r"^(model|corpus)\b\.?(axes\b\.?)?", "", key) for key in compared) or ("",)

    def __call__(self, name: str, differences: Sequence[str] = ()) -> str:
        """The label of a model or a corpus, with the settings in which it differs from its namesakes."""
        parts = [self._one(d.partition("=")[2] if d.startswith(self._keys) else d, d) for d in differences]
        return self._one(name, name) + f" [{', '.join(parts)}]" * bool(parts)

    def _one(self, key: str, otherwise: str) -> str:
        self.known.add(key)
        return self.names.get(key, otherwise)


def assignment(key: str, value: object) -> str:
    shown = f"{value:.12g}" if isinstance(value, float) else "null" if value is None else value
    return f"{key.removeprefix('model.').removeprefix('axes.')}={shown}"


def form_groups(subjects: Sequence[Subject], labels: Labels | None = None) -> list[Group]:
    def key(subject: Subject) -> str:
        d = subject.description
        return digest(
            [d.role, d.settings, d.training_fingerprint, subject.has_corpus and subject.corpus.info.fingerprint]
        )

    pools = [sorted(pool, key=lambda subject: subject.seed) for pool in partition(subjects, key)]
    firsts, labels = [pool[0] for pool in pools], labels or Labels()
    groups = [
        Group(corpus_label(pool[0], firsts, labels), model_label(pool[0], firsts, labels), pool) for pool in pools
    ]
    if labels.names and len({group.key for group in groups}) < len(groups):
        raise HropeError("labels= gives two different models or corpora the same name. Give each its own.")
    return sorted(groups, key=lambda group: (group.corpus, not group.first.description.controls, group.label))


def corpus_label(subject: Subject, everyone: list[Subject], labels: Labels) -> str:
    if not subject.has_corpus:
        return ""
    infos = {other.corpus.info.fingerprint: other.corpus.info for other in reversed(everyone) if other.has_corpus}
    own = infos[subject.corpus.info.fingerprint]
    namesakes = [
        i.settings.model_dump(exclude=OPERATIONAL) for i in infos.values() if i.settings.name == own.settings.name
    ]
    settings = own.settings.model_dump(exclude=OPERATIONAL)
    differences = [assignment(key, settings[key]) for key in varying(namesakes)]
    if namesakes.count(settings) > 1:
        differences.append(f"content={own.fingerprint[:6]}")
    return labels(own.settings.name, differences)


def model_label(subject: Subject, everyone: list[Subject], labels: Labels) -> str:
    own = subject.description
    namesakes = [other.description for other in everyone if other.description.model == own.model]
    differences = [assignment(key, getattr(own, key)) for key in varying([other.presets for other in namesakes])]
    alike = [other.untuned for other in namesakes if other.presets == own.presets]
    differences += [assignment(key, own.settings.get(key)) for key in varying(alike)]
    if len({other.role for other in namesakes}) > 1:
        differences.append(f"model={own.role}")
    if own.training_fingerprint and own.training_fingerprint != subject.corpus.info.fingerprint:
        versions = {other.training_fingerprint for other in namesakes if other.trained_on == own.trained_on}
        differences.append(
            f"trained on {own.trained_on}" + (f" {own.training_fingerprint:.6}" if len(versions) > 1 else "")
        )
    return labels(own.model, differences)


def form_pairs(groups: list[Group]) -> tuple[list[Pair], list[str]]:
    """Each group with the nearest group of each control that it names; and notices of what is amiss."""
    pairs, notices = [], []
    for group in groups:
        for name in group.first.description.controls:
            named = [g for g in groups if g.first.description.role == name and g is not group]
            # Paired statistics need the same windows of the same documents.
            candidates = [g for g in named if g.corpus == group.corpus and g.first.context == group.first.context]
            if not candidates:
                if any(g.first.corpus.info.settings.name == group.first.corpus.info.settings.name for g in named):
                    notices.append(
                        f"{group.label} and {name} on {group.corpus} are not matched: "
                        "their tokens or context differ, so there is no gap."
                    )
                continue
            control = min(
                candidates, key=lambda g: (len(mismatches(group.first, g.first)), -len(g.seeds & group.seeds))
            )
            title = f"{group.label} and {control.label} on {group.corpus}"
            if not (seeds := group.seeds & control.seeds):
                notices.append(f"{title} are not matched: they share no seed, so there is no gap.")
                continue
            pair = _pair(group.at_seeds(seeds), control.at_seeds(seeds))
            pairs.append(pair)
            if pair.mismatches:
                notices.append(f"{title} are not matched: they differ in {in_words(pair.mismatches)}.")
            if unpaired := sorted(group.seeds ^ control.seeds):
                notices.append(f"The gaps between {title} leave out the seeds {unpaired}, which only one has.")
    return pairs, notices


def _pair(model: Group, control: Group) -> Pair:
    differing = mismatches(model.first, control.first)
    same_steps = [s.step for s in model.subjects] == [s.step for s in control.subjects]
    is_best = model.first.checkpoint == "best"  # one rule has stopped both, as `tune=steps` does
    if not (differing or same_steps or is_best or "steps" in model.first.description.tuned):
        differing = ["the checkpoint's step"]
    return Pair(model, control, tuple(differing))


def in_words(differing: Sequence[str]) -> str:
    """The settings that make two models not comparable, with the remedy if one is a learning rate."""
    of_muon = () if "optim.muon" in differing else ("optim.muon.rate", "optim.muon.adamw_rate")
    rates = [key for key in differing if key in ("optim.lr", *of_muon)]
    return ", ".join(differing) + (f" (tune={rates[0]} compares each at its own best value)" if rates else "")


def mismatches(model: Subject, control: Subject) -> list[str]:
    """The settings in which two models differ, beyond those that make one the other's control."""
    a, b = model.description, control.description
    axes = {*model.axes, *control.axes}
    both = {axis for axis in axes if model.sees(axis) and control.sees(axis)}
    either = {axis for axis in axes if model.sees(axis) or control.sees(axis)}
    flat = not all(any(map(subject.sees, axes - {"token"})) for subject in (model, control))
    rules = {key.split(".")[2] for key in varying([a.settings, b.settings]) if ".rule" in key} & both
    # Any encoding may be set against one of hrope's own that reads no structure.
    has_encoding = ["model.encoding.class" in d.settings for d in (a, b)]
    against_flat = has_encoding == [True, False] and not any(map(control.sees, axes - {"token"}))

    def by_design(key: str) -> bool:
        if key.startswith("model.encoding") or (key.startswith("model.axes.") and against_flat):
            return against_flat
        if not key.startswith("model.axes."):
            return key == "model.scheme" or (key in ("model.indexing", "model.packing") and flat)
        axis, setting = key.split(".")[2:4]
        one_rule = setting == "rule" and (flat or len(rules | (either - both)) == 1)
        return axis not in both or one_rule or (setting == "share" and both != either)

    differing = [key for key in varying([a.untuned, b.untuned]) if not by_design(key)]
    return differing + ["the training corpus"] * (a.training_fingerprint != b.training_fingerprint)
