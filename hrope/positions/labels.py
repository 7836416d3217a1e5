"""Label rules: from a window's true coordinates to those that the model is fed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from data_modules.settings import BUILT_IN_AXES
from hrope.config import ModelSettings
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.core.seeds import derive_rng

Lengths = Mapping[int, int]  # how often each length in tokens occurs


@dataclass(frozen=True)
class LabelRequest:
    """What a label rule is given. The rule returns an integer for each token of the window.

    >>> request = hrope.LabelRequest("paragraph", np.zeros(4), {"paragraph": np.arange(4)}, 0.1, {}, rng=None)
    >>> request.true[request.axis] // 2  # a rule that gives two paragraphs one label
    array([0, 0, 1, 1])
    """

    axis: str
    tokens: np.ndarray
    true: Mapping[str, np.ndarray]  # the true coordinates, by axis
    density: float  # boundaries per token in the training split
    lengths: Lengths
    rng: np.random.Generator  # derived from the run's seed, the axis and the window


LabelRule = Callable[[LabelRequest], np.ndarray]


def random(request: LabelRequest) -> np.ndarray:
    """A boundary before each token, independently."""
    return np.cumsum(np.append(0, request.rng.random(len(request.tokens) - 1) < request.density))


def periodic(request: LabelRequest) -> np.ndarray:
    return (np.arange(len(request.tokens)) * request.density).astype(np.int64)


def resampled(request: LabelRequest) -> np.ndarray:
    """Segments with lengths drawn from the corpus's, entered at a random point like a real window."""
    size, rng = len(request.tokens), request.rng
    lengths, counts = np.array(list(request.lengths.items()), dtype=np.float64).T
    # A window is likelier to begin inside a long segment than inside a short one.
    first = rng.choice(lengths, p=lengths * counts / (lengths @ counts)) * (1 - rng.random())
    ends = np.cumsum(np.append(first, rng.choice(lengths, size, p=counts / counts.sum())))
    stretch = request.density / _density(request.lengths)  # 1, but for sentences nested in paragraphs
    return np.searchsorted(np.round(ends, 9), np.arange(size) * stretch, side="right")


BOUNDARY_RULES: dict[str, LabelRule] = {"random": random, "periodic": periodic, "resampled": resampled}


def with_sentence_rule(settings: ModelSettings, lengths: Mapping[str, Lengths]) -> ModelSettings:
    """Decide `rule=auto`. Where nearly every sentence is a paragraph, a sentence index would show a control those."""
    if settings.axes["sentence"].rule != "auto":
        return settings
    paragraphs, sentences = (sum(lengths[axis].values()) for axis in ("paragraph", "sentence"))
    axis = settings.axes["sentence"].model_copy(update={"rule": "none" if paragraphs > 0.9 * sentences else "real"})
    return settings.model_copy(update={"axes": settings.axes | {"sentence": axis}})


def _density(lengths: Lengths) -> float:
    return sum(lengths.values()) / max(1, sum(length * count for length, count in lengths.items()))


class Structured(Protocol):
    @property
    def tokens(self) -> np.ndarray: ...

    def coordinates(self, start: int, stop: int, indexing: Literal["nested", "global"]) -> dict[str, np.ndarray]: ...


class Labeller:
    """Makes a window's coordinates by each axis's rule. `lengths` are those of the training segments, per axis."""

    def __init__(self, settings: ModelSettings, lengths: Mapping[str, Lengths], seed: int) -> None:
        settings = with_sentence_rule(settings, lengths)
        self.settings, self.lengths, self.seed = settings, lengths, seed
        self._densities = {axis: _density(counts) for axis, counts in lengths.items()}
        self._rules: dict[str, LabelRule] = {}
        for name, axis in settings.axes.items():
            if axis.rule in ("real", *BOUNDARY_RULES) and name not in (*BUILT_IN_AXES, *lengths):
                raise HropeError(
                    f"The model has the axis '{name}', but the corpus has only {', '.join([*lengths, 'token'])}. "
                    "WikiText and Markdown supply section; corpus=segmented can carry any labels."
                )
            if isinstance(axis.rule, Plugin):
                self._rules[name] = axis.rule.load()
            elif axis.rule in BOUNDARY_RULES:
                self._rules[name] = BOUNDARY_RULES[axis.rule]

    def density(self, axis: str) -> float:
        """By how much that coordinate grows with each token, on average over the training text."""
        return 1.0 if self.settings.axes[axis].rule == "reading_order" else self._densities.get(axis, 1.0)

    def with_rule(self, axis: str, rule: str) -> "Labeller":
        axes = self.settings.axes | {axis: self.settings.axes[axis].model_copy(update={"rule": rule})}
        return Labeller(self.settings.model_copy(update={"axes": axes}), self.lengths, self.seed)

    def __call__(self, stream: Structured, start: int, stop: int, key: tuple[int | str, ...]) -> np.ndarray:
        """[time, axes] for the tokens `start` to `stop`. Random labels depend on the seed and `key` alone."""
        true = stream.coordinates(start, stop, self.settings.indexing)
        if self.settings.indexing == "global" and self.settings.encoding:
            true = _from_the_window_start(true)
        elif self.settings.indexing == "global" and self.settings.axes["token"].rule == "continued":
            counted = _from_the_window_start(true) | {"token": np.arange(stop - start)}
            true |= {axis: true[axis][:1] + counted[axis] for axis in ("sentence", "token")}
        tokens = np.array(stream.tokens[start:stop])
        return np.stack([self._label(axis, tokens, true, key) for axis in self.settings.axes], axis=-1)

    def _label(
        self, axis: str, tokens: np.ndarray, true: dict[str, np.ndarray], key: tuple[int | str, ...]
    ) -> np.ndarray:
        rule = self.settings.axes[axis].rule
        # The first three cases need no random numbers, and seeding a generator would take longer than they do.
        if rule in ("real", "continued"):
            return true[axis]
        if rule in ("constant", "none"):
            return np.zeros(len(tokens), np.int64)
        if rule == "reading_order":
            return np.arange(len(tokens), dtype=np.int64)
        nested = self.settings.indexing == "nested" and rule in tuple(BOUNDARY_RULES)
        unit = "sentence" if axis == "token" else axis  # a nested token index has the sentences' boundaries
        density = self._densities.get(unit, 0.0)
        if nested and axis == "sentence":
            density -= self._densities["paragraph"]  # the restarts below are boundaries too
        rng = derive_rng(self.seed, "labels", axis, *key)
        own = {name: values.copy() for name, values in true.items()} if isinstance(rule, Plugin) else true
        labels = np.asarray(
            self._rules[axis](LabelRequest(axis, tokens, own, density, self.lengths.get(unit, {}), rng))
        )
        if labels.shape != tokens.shape or labels.dtype.kind not in "iub":
            raise HropeError(
                f"The label rule of the axis '{axis}' must return one integer per token ({len(tokens)}), "
                f"but returned {labels.dtype} of the shape {list(labels.shape)}."
            )
        if nested and axis == "sentence":
            return _restarting(labels, true["paragraph"])
        if nested and axis == "token":
            return _restarting(np.arange(len(labels)), labels)
        return labels.astype(np.int64)


def _from_the_window_start(true: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Count paragraphs and sentences from 0, and on across a document's end, as a control's labels do.

    An encoding may read them as absolute positions, and must not be able to tell true labels by their range.
    """
    opens = (np.diff(true["paragraph"]) != 0) | (np.diff(true["sentence"]) != 0)
    return true | {"paragraph": true["paragraph"] - true["paragraph"][:1], "sentence": np.append(0, opens).cumsum()}


def _restarting(count: np.ndarray, enclosing: np.ndarray) -> np.ndarray:
    """A rising `count`, begun again at 0 wherever `enclosing` changes."""
    begins = np.append(True, np.diff(enclosing) != 0)
    return count - np.maximum.accumulate(np.where(begins, count, 0))
