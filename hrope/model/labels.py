"""Label rules: from a window's true coordinates to those that the model is fed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from data_modules.settings import BUILT_IN_AXES, DOCUMENT
from data_modules.store.stream import TokenStream
from hrope.config import BOUNDARY_RULES, ModelSettings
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
    lengths: Lengths  # of the training split's segments on this axis
    rng: np.random.Generator  # derived from the run's seed, the axis and the window


def random(request: LabelRequest) -> np.ndarray:
    """Put a boundary before each token independently, as often as the true boundaries come."""
    return np.cumsum(np.append(0, request.rng.random(len(request.tokens) - 1) < request.density))


def periodic(request: LabelRequest) -> np.ndarray:
    """Put boundaries at even distances, as often as the true boundaries come."""
    return (np.arange(len(request.tokens)) * request.density).astype(np.int64)


def resampled(request: LabelRequest) -> np.ndarray:
    """Draw the segments' lengths from the corpus's. The window enters the first segment at a random point."""
    size = len(request.tokens)
    rng = request.rng
    lengths, counts = np.array(list(request.lengths.items()), dtype=np.float64).T
    # A window is likelier to begin inside a long segment than inside a short one.
    first = rng.choice(lengths, p=lengths * counts / (lengths @ counts)) * (1 - rng.random())
    ends = np.cumsum(np.append(first, rng.choice(lengths, size, p=counts / counts.sum())))
    stretch = request.density / _density(request.lengths)  # 1, but for sentences nested in paragraphs
    return np.searchsorted(np.round(ends, 9), np.arange(size) * stretch, side="right")


def with_sentence_rule(settings: ModelSettings, lengths: Mapping[str, Lengths]) -> ModelSettings:
    """Decide the sentence axis's `rule=auto`.

    Where nearly every sentence is a paragraph, the sentence index would show a control the true paragraphs.
    """
    if settings.axes["sentence"].rule != "auto":
        return settings
    paragraphs = sum(lengths["paragraph"].values())
    sentences = sum(lengths["sentence"].values())
    return settings.with_rule("sentence", "none" if paragraphs > 0.9 * sentences else "real")


def _density(lengths: Lengths) -> float:
    """Return the number of segments per token."""
    return sum(lengths.values()) / max(1, sum(length * count for length, count in lengths.items()))


class Labeller:
    """Makes a window's coordinates by each axis's rule. `lengths` are those of the training segments, by axis."""

    def __init__(self, settings: ModelSettings, lengths: Mapping[str, Lengths], seed: int) -> None:
        self.settings = with_sentence_rule(settings, lengths)
        self.lengths = lengths
        self.seed = seed
        self._densities = {axis: _density(counts) for axis, counts in lengths.items()}
        self._rules: dict[str, Callable[[LabelRequest], np.ndarray]] = {}
        for name, axis in settings.axes.items():
            is_known = name in (*BUILT_IN_AXES, *lengths) or (name == DOCUMENT and axis.rule == "real")
            if axis.rule in ("real", *BOUNDARY_RULES) and not is_known:
                raise HropeError(
                    f"The model has the axis '{name}', but the corpus has only {', '.join(lengths)}, token and "
                    "document. WikiText and Markdown supply section; corpus=segmented can carry any labels."
                )
            if isinstance(axis.rule, Plugin):
                self._rules[name] = axis.rule.load()
            elif axis.rule in BOUNDARY_RULES:
                self._rules[name] = {"random": random, "periodic": periodic, "resampled": resampled}[axis.rule]

    def spans(self, context: int) -> dict[str, float]:
        """Return how far each coordinate grows in a window, on average. A nested index restarts, and is left out."""
        spans = {}
        for name, axis in self.settings.axes.items():
            if axis.rule == "reading_order":
                spans[name] = float(context)
            elif self.settings.indexing == "global" or name not in ("sentence", "token"):
                spans[name] = context * self._densities.get(name, 1.0)
        return spans

    def with_rule(self, axis: str, rule: str) -> "Labeller":
        return Labeller(self.settings.with_rule(axis, rule), self.lengths, self.seed)

    def __call__(self, stream: TokenStream, start: int, stop: int, key: tuple[int | str, ...]) -> np.ndarray:
        """Return [time, axes] for the tokens `start` to `stop`. Random labels depend on the seed and `key` alone."""
        settings = self.settings
        true = stream.coordinates(start, stop, settings.indexing)
        if settings.indexing == "global" and settings.encoding:
            true = _from_the_window_start(true)
        elif settings.indexing == "global" and settings.axes["token"].rule == "continued":
            # Sentences and tokens count on from the window's first, also across the end of a document.
            true["sentence"] = true["sentence"][:1] + _from_the_window_start(true)["sentence"]
            true["token"] = true["token"][:1] + np.arange(stop - start)
        tokens = np.array(stream.tokens[start:stop])
        return np.stack([self._label(axis, tokens, true, key) for axis in settings.axes], axis=-1)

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
        nested = self.settings.indexing == "nested" and rule in BOUNDARY_RULES
        unit = "sentence" if axis == "token" else axis  # a nested token index has the sentences' boundaries
        density = self._densities.get(unit, 0.0)
        if nested and axis == "sentence":
            density -= self._densities["paragraph"]  # the restarts below are boundaries too
        rng = derive_rng(self.seed, "labels", axis, *key)
        if isinstance(rule, Plugin):  # a user's rule may change what it is given
            true = {name: values.copy() for name, values in true.items()}
        request = LabelRequest(axis, tokens, true, density, self.lengths.get(unit, {}), rng)
        labels = np.asarray(self._rules[axis](request))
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
    """Return the rising `count`, restarted at 0 wherever `enclosing` changes."""
    begins = np.append(True, np.diff(enclosing) != 0)
    return count - np.maximum.accumulate(np.where(begins, count, 0))
