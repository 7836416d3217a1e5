"""What several analyses share: facts about a model's coordinates, and the caveats on an unfair control."""

from hrope.evaluation.attention import WindowMeasurement
from hrope.evaluation.groups import Group, Pair, across
from hrope.evaluation.rows import Flag, caveat
from hrope.model.subject import Subject
from hrope.runs.differences import partition

LEAK = caveat("leak", "the control sees where true paragraphs begin, in its other coordinates")
NO_LONG_RANGE = caveat("no_long_range", "under nested indexing the control has no long-range position signal")
PACKED = caveat("packed", "the token index of only one of the two restarted at each packed document in training")


class FirstWindows(WindowMeasurement):
    """A measurement that reads only the first `windows` windows of each document, or with None all of them."""

    windows: int | None = None

    def reads(self, number: int) -> bool:
        return self.windows is None or number < self.windows


def setting_of(subject: Subject, key: str) -> object:
    """Return the value of `model.<key>` that a model was trained with, or None if it has no such setting."""
    return subject.description.settings.get(f"model.{key}")


def rule_of(subject: Subject, axis: str) -> object:
    """Return the label rule that gives a model its coordinate on an axis."""
    return setting_of(subject, f"axes.{axis}.rule")


def restarts(subject: Subject, axis: str) -> bool:
    """Whether an axis is a nested index: sentences restart in each true paragraph, and tokens in each sentence."""
    is_nested = setting_of(subject, "indexing") == "nested"
    return is_nested and axis in ("sentence", "token") and rule_of(subject, axis) != "reading_order"


def control_flags(pair: Pair, axis: str = "paragraph") -> tuple[Flag, ...]:
    """Return the ways in which the control's coordinates make it unfair, for a question about an axis."""
    control = pair.control.first
    sentence_rule = rule_of(control, "sentence") if control.sees("sentence") else "constant"
    sentences_restart = sentence_rule != "constant" and restarts(control, "sentence")
    tokens_restart = control.sees("token") and restarts(control, "token")
    sees_sentences = sentence_rule == "real" or tokens_restart
    sentences_are_paragraphs = all(split.sentences == split.paragraphs for split in control.corpus.info.splits.values())
    applies = {
        LEAK: axis == "paragraph" and (sentences_restart or (sees_sentences and sentences_are_paragraphs)),
        NO_LONG_RANGE: tokens_restart,
        PACKED: setting_of(pair.model.first, "packing") != setting_of(control, "packing"),
    }
    return tuple(flag for flag in applies if applies[flag])


def is_graft(pair: Pair) -> bool:
    return bool(setting_of(pair.control.first, "graft.name"))


def by_model_and_control(pairs: list[Pair]) -> list[list[Pair]]:
    """Gather the pairs of the same model and control, which differ in their corpus."""
    return partition(pairs, lambda pair: (pair.model.label, pair.control.label))


def common_seeds(series: list[Group]) -> set[int]:
    """The seeds that a model has on all its corpora. With a single corpus there is nothing to compare, and none."""
    return set.intersection(*(group.seeds for group in series)) if len(series) > 1 else set()


def across_corpora(series: list[Pair], corpora: str) -> Pair:
    """Join a series into one pair, for a result about all its corpora. The report shows `corpora` as their name."""
    model = across([pair.model for pair in series], corpora)
    control = across([pair.control for pair in series], corpora)
    return Pair(model, control, next((pair.mismatches for pair in series if pair.mismatches), ()))
