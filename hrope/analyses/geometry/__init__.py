"""What shape does a change of position leave in the residual stream?

A phrase follows a prefix, and is moved D positions away from it along one axis. p(l, D) is the change of the phrase's
hidden state after layer l, averaged over the phrases. `hrope.stats.subspace` has the fits that are made to it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from data_modules.segment.document import Notes
from data_modules.sources.reading import File, Reading, read_lines
from hrope.analyses.common import rule_of
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng
from hrope.core.settings import Count
from hrope.evaluation.analysis import Analysis, Findings
from hrope.evaluation.measurement import Arrays, Measurement, Sample
from hrope.evaluation.plots import ReportFigure, heat_map, panels, quantity_figure
from hrope.evaluation.rows import Key, ResultRow, seed_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table, joined, listing
from hrope.model.capture import after_prefix
from hrope.model.subject import Subject
from hrope.stats import subspace

_PREFIX = "Here is a short note that someone wrote down on a quiet day and then forgot about."
_PUBLISHED_REACH = 600
_POINTS_PER_PART = 32
_TOKENS_PER_BATCH = 1024
_NOISE = 1e-5  # of the state's length: a change this small is float32's rounding
_FLAG_RATIO = 3  # a transport is flagged if its error is this many times that of its basis alone
_STRETCHES = ("stretch_min", "stretch_q1", "stretch_median", "stretch_q3", "stretch_max")
# By the figure's name: its caption, and the label of each quantity that it shows against the layer.
_CURVES = {
    "agreement": (
        "How alike the phrases' displacements are.",
        {"agreement": "cosine between two phrases", "agreement_with_mean": "cosine with the mean of all"},
    ),
    "fit": (
        "A linear map from the design matrix, on held-out displacements. A constant is the baseline to beat.",
        {
            "vector_cosine": "cosine, random split",
            "vector_cosine_block": "cosine, held-out block",
            "constant_cosine": "cosine of a constant",
        },
    ),
    "perturbed": (
        "The same fit from perturbed frequency ladders.",
        {
            "perturbed_mean": "mean cosine, random split",
            "perturbed_best": "best cosine, random split",
            "perturbed_mean_block": "mean cosine, held-out block",
        },
    ),
    "norms": (
        "The length of the displacement in each layer.",
        {"norm": "length", "relative_norm": "length / the state's"},
    ),
    "transport": (
        "Held-out error of a map from each layer's displacements to the next one's.",
        {
            "transport_full_error": "error, linear map",
            "transport_full_error_orthogonal": "error, scaled rotation",
            "transport_projection_error": "error of the basis alone",
        },
    ),
    "stretch": (
        "The stretches of that linear map. For a scaled rotation all would be equal.",
        {
            "transport_stretch_min": "least stretch",
            "transport_stretch_median": "median stretch",
            "transport_stretch_max": "greatest stretch",
        },
    ),
    "angles": (
        "Each axis's subspace against the token axis's.",
        {
            "angle_mean": "mean principal angle, degrees",
            "angle_mean_by_chance": "the same by chance",
            "share_outside_token": "share outside the token subspace",
        },
    ),
}
_LOGARITHMIC = ("design_spectrum", "norm", *_CURVES["stretch"][1])

Layers = dict[int, np.ndarray]  # p(l, D) as [displacements, width], by layer
ByLayer = Iterator[tuple[int, dict[str, float]]]  # a layer, and some of its quantities


class Displacements(Measurement):
    """p(l, D) at each displacement of `grid`, its relative length, and how well the phrases agree on it.

    Masked filler equals a jump in the coordinate, so no filler is computed, and the prefix only once.
    """

    axis: str
    prefix: tuple[int, ...]
    phrases: tuple[tuple[int, ...], ...]
    pooling: Literal["last", "mean"]
    grid: tuple[float, ...]

    def parts(self, subject: Subject, sample: Sample) -> list[Callable[[], Arrays]]:
        return [partial(self._measure, subject, grid) for grid in torch.tensor(self.grid).split(_POINTS_PER_PART)]

    def _measure(self, subject: Subject, grid: Tensor) -> Arrays:
        states = self.states(subject)
        unmoved = states(torch.zeros(1))
        size = max(1, _TOKENS_PER_BATCH // np.size(self.phrases))
        batches = [_summary(states(batch) - unmoved, unmoved) for batch in grid.split(size)]
        return {key: torch.cat([batch[key] for batch in batches]).cpu().numpy() for key in batches[0]}

    def states(self, subject: Subject) -> Callable[[Tensor], Tensor]:
        """Return a function from displacements [D] to pooled hidden states [D, layers + 1, phrases, width]."""
        phrases = torch.tensor(self.phrases)
        start = len(self.prefix)
        coords = torch.zeros(start + phrases.shape[1], len(subject.axes))
        coords[:, subject.axes.index("token")] = torch.arange(len(coords))
        continuation = after_prefix(subject.transformer, torch.tensor(self.prefix).long(), coords[:start])

        def at(displacements: Tensor) -> Tensor:
            moved = coords[start:].repeat(len(displacements), len(phrases), 1, 1)
            moved[..., subject.axes.index(self.axis)] += displacements[:, None, None]
            layers = continuation(phrases.repeat(len(displacements), 1), moved.flatten(0, 1))
            pooled = [state[:, -1].clone() if self.pooling == "last" else state.mean(dim=1) for state in layers]
            return torch.stack([state.unflatten(0, moved.shape[:2]) for state in pooled], dim=1)

        return at


def _summary(changes: Tensor, unmoved: Tensor) -> dict[str, Tensor]:
    """Reduce the changes [D, layers + 1, phrases, width] over the phrases."""
    count = changes.shape[2]
    mean = changes.mean(dim=2)
    directions = normalize(changes, dim=-1).sum(dim=2)
    return {
        "p": mean,
        # The sum of all pairwise cosines is the squared length of the summed directions.
        "agreement": (directions.square().sum(dim=-1) - count) / (count * (count - 1)),
        "agreement_with_mean": (directions * normalize(mean, dim=-1)).sum(dim=-1) / count,
        "relative_norm": mean.norm(dim=-1) / unmoved.norm(dim=-1).mean(dim=2),
    }


class Frequencies(Measurement):
    """The rotary frequencies of each axis."""

    def measure_whole(self, subject: Subject, sample: Sample) -> Arrays:
        return {f"of_{axis}": values.cpu().numpy() for axis, values in subject.frequencies().items()}


class Geometry(Analysis):
    name = "geometry"
    needs_corpus = False
    title = "What shape does a change of position leave in the residual stream?"
    titles = {
        "rank": "rank of the design matrix",
        "agreement": "cosine between two phrases' changes",
        "relative_norm": "length of the change, over the state's",
        "vector_cosine": "cosine of the linear fit",
        "vector_cosine_block": "cosine of the linear fit, held-out block",
        "constant_cosine": "cosine of a constant",
        "perturbed_best": "best cosine from perturbed frequencies",
        "transport_full_error": "error of a linear map to the next layer",
        "angle_mean": "mean angle to the token axis's subspace",
    }
    units = {"angle": "degrees"}

    phrases: str | None = None  # a file with one phrase a line; None: our twenty
    phrase_tokens: PositiveInt = 8  # each phrase is cut to this length
    prefix: str | None = None  # the text before each phrase; None: ours
    prefix_tokens: NonNegativeInt = 10  # the prefix is cut to this length
    pooling: Literal["last", "mean"] = "last"  # which of a phrase's hidden states stand for it
    reach: PositiveFloat | None = None  # the largest displacement; None: 600, or the axis's range in the corpus
    points: Annotated[int, Field(ge=10, le=10_000)] = 251  # displacements, from a sixth of the reach to all of it
    layer: PositiveInt | None = None  # the one in the tables and the Gram figure; None: the middle one
    ladders: Count = 20  # sets of perturbed frequencies, whose fits are set against that of the true ones
    perturbation: PositiveFloat = 0.1  # the deviation of each log frequency in those sets

    def why_not_applicable(self, subject: Subject) -> str | None:
        if not subject.traits.rotary_axes:
            return "The model has no rotary frequencies to build the design matrix from."
        if whole := set(subject.traits.rotary_axes).difference(subject.traits.continuous_axes):
            return f"Its encoding takes only whole {min(whole)} coordinates, and the displacements are fractions."
        if self._featured(subject) > subject.attention_shape[0]:
            return f"analysis.geometry.layer={self.layer}, but the model has {subject.attention_shape[0]} layers."
        return None

    def _featured(self, subject: Subject) -> int:
        """The layer that the table and the Gram figure show."""
        return self.layer or max(1, subject.attention_shape[0] // 2)

    def texts(self, subject: Subject) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
        """Return the tokens of the prefix and of the phrases, cut to their lengths."""
        name = str(Path(__file__).with_name("phrases.txt")) if self.phrases is None else self.phrases
        reading = Reading(notes=Notes())
        lines = read_lines(File(name, Path(name).expanduser(), reading.size_limit), reading)
        phrases = [line.strip() for line in lines if line.strip()]
        if len(phrases) < 2:
            raise HropeError(f"{name} needs at least two phrases, one a line.")

        def cut(text: str, count: int, key: str) -> tuple[int, ...]:
            tokens = subject.tokenise(text)
            if len(tokens) < count:
                raise HropeError(
                    f"'{text.strip()}' has {len(tokens)} tokens, fewer than analysis.geometry.{key}={count}. "
                    "Lengthen it, or lower that setting."
                )
            return tuple(tokens[:count])

        prefix = cut(self.prefix or _PREFIX, self.prefix_tokens, "prefix_tokens")
        return prefix, tuple(cut(f" {phrase}", self.phrase_tokens, "phrase_tokens") for phrase in phrases)

    def _default_reach(self, subject: Subject, axis: str) -> float:
        """The largest displacement: the published 600, or what the model has met on that axis."""
        used = self.prefix_tokens + self.phrase_tokens
        if subject.training_context is None:
            return min(_PUBLISHED_REACH, (subject.traits.position_limit or np.inf) - used)
        spans = [
            np.ptp(window.true[axis].numpy())
            for document in Sample("validation", 1, 100).documents(subject)
            for window in islice(subject.windows_of(document.load(), document.name), 1)
            if axis in window.true
        ]
        if rule_of(subject, axis) == "reading_order" or not any(spans):
            spans = [subject.context]
        return max(2, min(_PUBLISHED_REACH, subject.context - used, np.quantile(spans, 0.95)))

    def _displacements(self, subject: Subject) -> dict[str, Displacements]:
        """Return the measurement of each rotary axis."""
        prefix, phrases = self.texts(subject)
        by_axis = {}
        for axis in subject.axes:
            if axis in subject.traits.rotary_axes:
                reach = self.reach or self._default_reach(subject, axis)
                grid = np.linspace(reach / 6, reach, self.points).round(9).tolist()
                by_axis[axis] = Displacements(
                    axis=axis, prefix=prefix, phrases=phrases, pooling=self.pooling, grid=grid
                )
        return by_axis

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [Frequencies(), *self._displacements(subject).values()]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        return seed_rows(study, partial(self._values, study))

    def _values(self, study: Study, subject: Subject) -> dict[Key, float]:
        """Return all the numbers of one model."""
        values: dict[Key, float] = {}
        by_axis = self._displacements(subject)
        for axis, measurement in by_axis.items():
            grid = np.array(measurement.grid)
            frequencies = study.data(subject, Frequencies())[f"of_{axis}"]
            design = subspace.design_matrix(grid, frequencies)
            rank = subspace.rank(design)
            values[Key("rank", axis=axis)] = rank
            values[Key("reach", axis=axis)] = grid[-1]
            for index, value in enumerate(subspace.spectrum(design), start=1):
                values[Key("design_spectrum", index, axis=axis)] = value

            data = study.data(subject, measurement)
            layers = _moving_layers(data)
            if not layers:
                study.notify(
                    f"No hidden state of {subject.name} moves with its {axis} coordinate, as without a prefix."
                )
            rng = derive_rng(study.settings.seed, "geometry")
            masks = subspace.held_out_masks(self.points, rng)
            ladders = frequencies * np.exp(self.perturbation * rng.normal(size=(self.ladders, len(frequencies))))
            designs = [design, *(subspace.design_matrix(grid, ladder) for ladder in ladders)]
            by_layer = [
                *_sizes(data, layers),
                *fit_layers(layers, designs, masks),
                *transport_layers(layers, rank, masks["random"]),
            ]
            if axis != "token" and "token" in by_axis:
                for layer, of_token in _moving_layers(study.data(subject, by_axis["token"])).items():
                    if layer in layers:
                        by_layer.append((layer, subspace.compare_subspaces(layers[layer], of_token, rng)))
            for layer, own in by_layer:
                values |= {Key(quantity, layer, layer, axis): value for quantity, value in own.items()}
        return values

    def tables(self, findings: Findings) -> Iterator[Table]:
        featured = {group.key: self._featured(group.first) for group in findings.groups}
        rows = findings.pooled(*self.titles).itertuples()
        yield listing(
            self.name, "Values", (row for row in rows if np.isnan(row.x) or row.x == featured[row.corpus, row.model])
        )

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        yield from self._matrix_figures(findings)
        curves = partial(quantity_figure, rows=findings.pooled(), palette=findings.palette, logarithmic=_LOGARITHMIC)
        yield from curves(
            "geometry_spectrum",
            "The spectrum of the design matrix. Its rank counts the values above 1e-6.",
            x_label="index",
            y_labels={"design_spectrum": "singular value / largest"},
            baseline=subspace.RANK_TOLERANCE,
        )
        for name, (caption, labels) in _CURVES.items():
            yield from curves(f"geometry_{name}", caption, x_label="layer", y_labels=labels)

    def _matrix_figures(self, findings: Findings) -> Iterator[ReportFigure]:
        """For each model's first seed and each axis, draw how alike the displacements are, and how alike the layers."""
        shown = []
        for group in findings.groups:
            featured = self._featured(group.first)
            for axis, measurement in self._displacements(group.first).items():
                layers = _moving_layers(findings.study.data(group.first, measurement))
                if featured in layers:
                    shown.append((joined(", ", *group.key, f"{axis} axis"), measurement.grid, layers, featured))
        if not shown:
            return

        figure, axes = panels([f"{title}, layer {featured}" for title, _, _, featured in shown], size=(3.6, 3.1))
        for ax, (_, grid, layers, featured) in zip(axes, shown, strict=True):
            heat_map(ax, subspace.cosine_gram(layers[featured]), grid[0], grid[-1], "displacement D", "cosine")
        caption = "The cosine between the hidden-state changes of two displacements (first seed)."
        yield ReportFigure("geometry_gram", caption, figure)

        figure, axes = panels([title for title, *_ in shown for _ in range(2)], columns=2, size=(3.9, 3.1))
        for left, right, (_, _, layers, _) in zip(axes[::2], axes[1::2], shown, strict=True):
            correlation, cosine = subspace.compare_layers(np.stack(list(layers.values())))
            heat_map(left, correlation, min(layers), max(layers), "layer", "correlation of centred Gram matrices")
            heat_map(right, cosine, min(layers), max(layers), "layer", "cosine at the same D")
        yield ReportFigure("geometry_layers", "How alike the layers' displacements are (first seed).", figure)


def _moving_layers(data: Arrays) -> Layers:
    """Return p(l, D) of the layers in which it is more than rounding."""
    norms = data["relative_norm"].mean(axis=0)
    return {layer: data["p"][:, layer].astype(float) for layer, norm in enumerate(norms) if norm > _NOISE}


def _sizes(data: Arrays, layers: Layers) -> ByLayer:
    """Give the mean length of each layer's change, and in the moving `layers` the agreement between phrases."""
    for layer in range(1, data["p"].shape[1]):
        yield layer, {"norm": float(np.linalg.norm(data["p"][:, layer], axis=-1).mean())}
        keys = ("relative_norm", "agreement", "agreement_with_mean") if layer in layers else ("relative_norm",)
        yield layer, {key: float(data[key][:, layer].mean()) for key in keys}


def fit_layers(layers: Layers, designs: list[np.ndarray], masks: dict[str, np.ndarray]) -> ByLayer:
    """Predict held-out displacements from the model's own design matrix, `designs[0]`, and from the perturbed ones."""
    for split, held_out in masks.items():
        ending = "_block" if split == "block" else ""
        own, *perturbed = (subspace.predictor(design, held_out) for design in designs)
        for layer, p in layers.items():
            known = p[~held_out]
            wanted = p[held_out]
            cosines = [subspace.mean_cosine(predictor @ known, wanted) for predictor in perturbed]
            values = subspace.score(own @ known, wanted) | {
                "perturbed_mean": float(np.mean(cosines)),
                "perturbed_best": max(cosines),
                "constant_cosine": subspace.mean_cosine(known.mean(axis=0), wanted),
            }
            yield layer, {name + ending: value for name, value in values.items()}


def transport_layers(layers: Layers, rank: int, held_out: np.ndarray) -> ByLayer:
    """Map each layer's displacements to the next layer's, in a shared basis of that rank."""
    for (layer, source), (_, target) in pairwise(layers.items()):
        values, stretches = subspace.transport(source, target, held_out, rank)
        values.update(zip(_STRETCHES, np.quantile(stretches, np.linspace(0, 1, 5)), strict=True))
        values["flagged"] = values["full_error"] > max(_FLAG_RATIO * values["projection_error"], 0.01)
        yield layer, {f"transport_{name}": value for name, value in values.items()}
        correlation, cosine = subspace.compare_layers(np.stack((source, target)))
        yield layer, {"next_gram_correlation": correlation[0, 1], "next_cosine": cosine[0, 1]}
