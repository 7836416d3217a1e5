"""What shape does a change of position leave in the residual stream?"""

from collections.abc import Iterator
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from data_modules.segment.document import Notes
from data_modules.sources.reading import File, Reading, read_lines
from hrope.analyses.geometry.displacement import Displacements, Frequencies, default_reach
from hrope.analyses.geometry.presentation import TITLES, Moves, curve_figures, matrix_figures
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng
from hrope.core.settings import Count
from hrope.evaluation.analysis import Analysis
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.plots import ReportFigure, panel_title
from hrope.evaluation.rows import Key, ResultRow, seed_rows
from hrope.evaluation.study import Study
from hrope.evaluation.tables import Table, listing
from hrope.model.subject import Subject
from hrope.stats import subspace

_PREFIX = "Here is a short note that someone wrote down on a quiet day and then forgot about."
_NOISE = 1e-5  # of the state's length: a change this small is float32's rounding
_FLAG_RATIO = 3


class Geometry(Analysis):
    name = "geometry"
    title = "What shape does a change of position leave in the residual stream?"
    titles, units = TITLES, {"angle": "degrees"}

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
        if whole := set(subject.traits.rotary_axes) - set(subject.traits.continuous_axes):
            return f"Its encoding takes only whole {min(whole)} coordinates, and the displacements are fractions."
        if (self.layer or 0) > subject.attention_shape[0]:
            return f"analysis.geometry.layer={self.layer}, but the model has {subject.attention_shape[0]} layers."
        return None

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [Frequencies(), *_displacements(self, subject).values()]

    def texts(self, subject: Subject) -> tuple[tuple[int, ...], tuple[tuple[int, ...], ...]]:
        """The prefix and the phrases, cut to their numbers of tokens."""
        if self.phrases is None:
            text = resources.files(__name__).joinpath("phrases.txt").read_text(encoding="utf-8")
        else:
            reading = Reading(Notes())
            text = "\n".join(
                read_lines(File(self.phrases, Path(self.phrases).expanduser(), reading.size_limit), reading)
            )
        lines = [line.strip() for line in text.split("\n") if line.strip()]
        if len(lines) < 2:
            raise HropeError(f"{self.phrases} needs at least two phrases, one a line.")

        def first(text: str, count: int, key: str) -> tuple[int, ...]:
            if len(tokens := subject.tokenise(text)) < count:
                raise HropeError(
                    f"'{text.strip()}' has {len(tokens)} tokens, fewer than analysis.geometry.{key}={count}. "
                    "Lengthen it, or lower that setting."
                )
            return tuple(tokens[:count])

        prefix = first(self.prefix or _PREFIX, self.prefix_tokens, "prefix_tokens")
        return prefix, tuple(first(" " + line, self.phrase_tokens, "phrase_tokens") for line in lines)

    def _featured(self, subject: Subject) -> int:
        return self.layer or max(1, subject.attention_shape[0] // 2)

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for group in groups:
            yield from seed_rows(group, [dict(self._values(study, subject)) for subject in group.subjects])

    def _values(self, study: Study, subject: Subject) -> Iterator[tuple[Key, float]]:
        measurements = _displacements(self, subject)
        for axis, measurement in measurements.items():
            data, grid = study.data(subject, measurement), np.array(measurement.grid)
            frequencies = study.data(subject, Frequencies())[f"of_{axis}"]
            design = subspace.design_matrix(grid, frequencies)
            size = subspace.rank(design)
            yield Key("rank", axis=axis), size
            yield Key("reach", axis=axis), grid[-1]
            for index, value in enumerate(subspace.spectrum(design), start=1):
                yield Key("design_spectrum", index, axis=axis), value
            layers, rng = _moving_layers(data), derive_rng(study.settings.seed, "geometry")
            masks = subspace.held_out_masks(len(grid), rng)
            ladders = frequencies * np.exp(self.perturbation * rng.normal(size=(self.ladders, len(frequencies))))
            token = _moving_layers(study.data(subject, measurements["token"])) if "token" in measurements else {}
            by_layer = [
                *_sizes(data, layers),
                *fit_layers(layers, [design, *(subspace.design_matrix(grid, ladder) for ladder in ladders)], masks),
                *transport_layers(layers, size, masks["random"]),
                *(
                    (n, subspace.compare_subspaces(layers[n], token[n], rng))
                    for n in layers
                    if n in token and axis != "token"
                ),
            ]
            for layer, values in by_layer:
                yield from ((Key(quantity, layer, layer, axis), value) for quantity, value in values.items())
            if not layers:
                study.notify(
                    f"No hidden state of {subject.name} moves with its {axis} coordinate, as without a prefix."
                )

    def tables(self, findings: Findings) -> Iterator[Table]:
        layers = {group.key: self._featured(group.first) for group in findings.groups}
        rows = findings.pooled(*TITLES).fillna({"x": 0}).itertuples()
        yield listing(self.name, "Values", (row for row in rows if row.x in (0, layers[row.corpus, row.model])))

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        shown = []
        for group in findings.groups:
            for axis, measurement in _displacements(self, group.first).items():
                layers = _moving_layers(findings.study.data(group.first, measurement))
                if (featured := self._featured(group.first)) in layers:
                    title = panel_title(group.corpus, group.label, f"{axis} axis")
                    shown.append(Moves(title, measurement.grid, layers, featured))
        yield from matrix_figures(shown)
        yield from curve_figures(findings)


def _displacements(settings: Geometry, subject: Subject) -> dict[str, Displacements]:
    prefix, phrases = settings.texts(subject)
    measurements = {}
    for axis in (axis for axis in subject.axes if axis in subject.traits.rotary_axes):
        reach = settings.reach or default_reach(subject, axis, settings.prefix_tokens + settings.phrase_tokens)
        grid = tuple(np.linspace(reach / 6, reach, settings.points).round(9).tolist())
        measurements[axis] = Displacements(
            axis=axis, prefix=prefix, phrases=phrases, pooling=settings.pooling, grid=grid
        )
    return measurements


Layers = dict[int, np.ndarray]
ByLayer = Iterator[tuple[int, dict[str, float]]]


def _moving_layers(data: Arrays) -> Layers:
    moving = np.flatnonzero(data["relative_norm"].mean(axis=0) > _NOISE)
    return {int(layer): data["p"][:, layer].astype(np.float64) for layer in moving}


def _sizes(data: Arrays, layers: Layers) -> ByLayer:
    for layer in range(1, data["p"].shape[1]):
        values = {"norm": float(np.linalg.norm(data["p"][:, layer], axis=-1).mean())}
        keys = ["relative_norm"] + ["agreement", "agreement_with_mean"] * (layer in layers)
        yield layer, values | {key: float(data[key][:, layer].mean()) for key in keys}


def fit_layers(layers: Layers, designs: list[np.ndarray], masks: dict[str, np.ndarray]) -> ByLayer:
    """`designs` holds the model's own, then those of the perturbed ladders."""
    for split, held_out in masks.items():
        own, *perturbed = (subspace.predictor(design, held_out) for design in designs)
        for layer, p in layers.items():
            known, wanted = p[~held_out], p[held_out]
            others = [subspace.mean_cosine(predictor @ known, wanted) for predictor in perturbed]
            values = subspace.score(own @ known, wanted) | {
                "perturbed_mean": float(np.mean(others)),
                "perturbed_best": max(others),
                "constant_cosine": subspace.mean_cosine(known.mean(axis=0), wanted),
            }
            yield layer, {name + "_block" * (split == "block"): value for name, value in values.items()}


def transport_layers(layers: Layers, size: int, held_out: np.ndarray) -> ByLayer:
    for (layer, source), (_, target) in pairwise(layers.items()):
        transport = subspace.fit_transport(source[~held_out], target[~held_out], size)
        errors = transport.errors(source[held_out], target[held_out])
        correlation, cosine = subspace.compare_layers(np.stack((source, target)))
        stretches = np.quantile(transport.stretches, np.linspace(0, 1, 5))
        values = errors | {
            f"stretch_{name}": stretches[i] for i, name in enumerate(("min", "q1", "median", "q3", "max"))
        }
        values["flagged"] = float(errors["full_error"] > max(_FLAG_RATIO * errors["projection_error"], 0.01))
        yield layer, {f"transport_{name}": value for name, value in values.items()}
        yield layer, {"next_gram_correlation": correlation[0, 1], "next_cosine": cosine[0, 1]}
