"""Which layers and heads carry the well and the merge effect? This is exploratory, so it gives no intervals."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from data_modules.heldout import Window
from hrope.analyses.interventions import mean_change
from hrope.analyses.well.fits import TOO_FEW_DOCUMENTS, AnalysisOfWells, summing_device, within_products
from hrope.evaluation.analysis import Findings
from hrope.evaluation.attention import Editor, WindowHooks, WindowMeasurement, WindowOutputs, choose_sites, labels_of
from hrope.evaluation.groups import Group
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.plots import ReportFigure, panels
from hrope.evaluation.rows import Flag, ResultRow, mark_without_axis
from hrope.evaluation.study import Study
from hrope.model.subject import Subject
from hrope.stats.intervals import Estimate, divide
from hrope.stats.well import SMALL_DEPTH
from hrope.stats.within import DEPTH_RANGE, REACH, SIZE, Products

EXPLORATORY = Flag("exploratory", "exploratory")
_NAMES = {"depth_within": "depth", "u_min": "lowest within-query W", "merge": "merge effect"}


def head_products(
    log_attention: Tensor, labels: Tensor, device: str, drop_first_token: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the within-query fit's sums for one layer's log attention [heads, time, time].

    They are each head's cross products [heads, SIZE, SIZE], and the number of pairs at each displacement [REACH].
    """
    products, pairs = within_products(log_attention.to(summing_device(device)), [labels.cpu().numpy()])
    return products[int(drop_first_token), 0], pairs[int(drop_first_token), 0]


def head_curves(products: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Fit each head alone, and return W [layers, heads, REACH]. It is NaN where the pairs do not decide it."""
    by_head = products.reshape(-1, SIZE, SIZE)
    return Products(by_head, pairs).curves(np.eye(len(by_head))).reshape(*products.shape[:2], REACH)


class HeadProducts(WindowMeasurement):
    """Each head's sums for the within-query fit and for the merge effect, added up over all documents."""

    axis: str
    drop_first_token: bool

    def needs(self, subject: Subject) -> Literal["cache"]:
        return "cache"

    def zeros(self, subject: Subject) -> Arrays:
        shape = subject.attention_shape
        return {
            "total_products": np.zeros((*shape, SIZE, SIZE)),
            "pairs": np.zeros(REACH),
            "total_merge": np.zeros(shape),
            "total_visible": np.zeros(shape),
            "merges": np.array(0),
        }

    def reader(self, subject: Subject, window: Window) -> WindowHooks:
        labels = labels_of(subject, window, self.axis)
        sites = choose_sites(subject, window, self.axis, "merge", 1)
        site = sites[0] if sites and subject.sees(self.axis) else None
        sums = []  # of each layer
        before = []  # each layer's log attention across the site

        def layer(log_attention: Tensor) -> None:
            sums.append(head_products(log_attention, labels, subject.device, self.drop_first_token))
            if site:
                before.append(site.box(log_attention[:, site.at :]).clone())

        def finish(outputs: WindowOutputs) -> Arrays:
            products, pairs = zip(*sums, strict=True)
            arrays = {
                "total_products": np.stack(products),
                "pairs": np.max(pairs, axis=0),
                "merges": np.array(len(sites)),
            }
            if site:
                edited = Editor(subject, window, self.axis, outputs.cache).edited(site.at, [0], site.stop)
                after = torch.cat([site.box(log_attention).clone() for log_attention in edited])
                arrays["total_merge"], arrays["total_visible"] = mean_change(after, torch.stack(before))
            return arrays

        return WindowHooks(finish, layer)


class Heads(AnalysisOfWells):
    name = "heads"
    title = "Which layers and heads carry the effects?"

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [HeadProducts(axis=self.axis, drop_first_token=self.well.first_token == "drop")]

    def summarise(self, study: Study) -> Iterator[ResultRow]:
        for group in study.groups:
            for subject in group.subjects:
                yield from self._rows(group.at_seeds([subject.seed]), study.data(subject, *self.measurements(subject)))

    def _rows(self, run: Group, data: Arrays) -> Iterator[ResultRow]:
        """Give each head's numbers for a group of one run."""
        present = data["pairs"] > 0  # [documents, REACH]
        curves = head_curves(data["total_products"], data["pairs"])
        curves[..., present.sum(axis=0) < self.well.min_documents] = np.nan
        for (layer, head), merge in np.ndenumerate(divide(data["total_merge"], data["total_visible"])):
            row = partial(ResultRow, run, x=head, single=True, layer=layer)
            curve = curves[layer, head]
            lowest = np.fmin.reduce(curve[: self.well.last_fitted(run.first)])
            for quantity, value in (("depth_within", curve[:DEPTH_RANGE].mean()), ("u_min", lowest)):
                flags = (EXPLORATORY, TOO_FEW_DOCUMENTS(self.well.min_documents)) if np.isnan(value) else (EXPLORATORY,)
                yield row(quantity, Estimate(value, n_documents=int(present.any(axis=1).sum())), flags=flags)
            estimate = Estimate(merge, n_documents=int(np.count_nonzero(data["merges"])))
            yield from mark_without_axis([row("merge", estimate, flags=(EXPLORATORY,))], self.axis)

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        by_run = findings.rows.groupby(["quantity", "corpus", "model", "run"])
        for quantity, name in _NAMES.items():
            maps = {}
            for group in findings.groups:
                values = by_run.get_group((quantity, *group.key, group.first.name))["value"]
                if values.fillna(0).any():
                    maps[": ".join(group.key)] = values.to_numpy().reshape(group.first.attention_shape)
            if not maps:
                continue
            # The scale has a floor, so that values near zero stay pale.
            limit = max(SMALL_DEPTH, *(np.nanmax(abs(values)) for values in maps.values()))
            figure, axes = panels(list(maps), size=(3.3, 2.9))
            for ax, values in zip(axes, maps.values(), strict=True):
                image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
                ax.set(xlabel="head", ylabel="layer")
                ax.locator_params(nbins="auto", integer=True, min_n_ticks=1)
            figure.colorbar(image, ax=axes, label=name, aspect=25)
            caption = f"The {name} of each head, at each model's first seed. It is exploratory."
            yield ReportFigure(f"heads_{quantity}", caption, figure)
