"""Which layers and heads carry the well and the merge effect? This is exploratory, so it gives no intervals."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from data_modules.heldout import Window
from hrope.analyses.well import AnalysisOfWells
from hrope.analyses.well.flags import TOO_FEW_DOCUMENTS
from hrope.analyses.well.sums import summing_device, within_products
from hrope.evaluation.analysis import LOG_ATTENTION
from hrope.evaluation.attention import WindowHooks, WindowMeasurement, WindowOutputs, labels_of, visible_change
from hrope.evaluation.boundaries import Editor, choose_sites
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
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
        products, merge = np.zeros((*subject.attention_shape, SIZE, SIZE)), np.zeros(subject.attention_shape)
        merges = {"total_merge": merge, "total_visible": merge, "merges": np.array(0)}
        return {"total_products": products, "pairs": np.zeros(REACH)} | merges

    def reader(self, subject: Subject, window: Window) -> WindowHooks:
        labels = labels_of(subject, window, self.axis)
        sites = choose_sites(subject, window, self.axis, "merge", 1)
        site = sites[0] if sites and subject.sees(self.axis) else None
        sums, before = [], []

        def layer(log_attention: Tensor) -> None:
            sums.append(head_products(log_attention, labels, subject.device, self.drop_first_token))
            if site:
                before.append(site.box(log_attention[:, site.at :]).clone())

        def finish(outputs: WindowOutputs) -> Arrays:
            products, pairs = zip(*sums, strict=True)
            arrays = {"total_products": np.stack(products), "pairs": np.max(pairs, axis=0)}
            if site:
                edited = Editor(subject, window, self.axis, outputs.cache).edited(site.at, [0], site.stop)
                after = torch.cat([site.box(log_attention).clone() for log_attention in edited])
                change, visible = visible_change(after, torch.stack(before)).sum(dim=(-2, -1)).cpu().numpy()
                arrays |= {"total_merge": divide(change, visible, 0), "total_visible": visible > 0}
            return arrays | {"merges": np.array(len(sites))}

        return WindowHooks(finish, layer)


class Heads(AnalysisOfWells):
    name = "heads"
    title, units = "Which layers and heads carry the effects?", {"": LOG_ATTENTION}

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [HeadProducts(axis=self.axis, drop_first_token=self.well.first_token == "drop")]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for whole in groups:
            for subject in whole.subjects:
                group, data = whole.at_seeds([subject.seed]), study.data(subject, *self.measurements(subject))
                curves, present = head_curves(data["total_products"], data["pairs"]), data["pairs"] > 0
                curves[..., present.sum(axis=0) < self.well.min_documents] = np.nan
                fitted, merged = present.any(axis=1), data["merges"] > 0
                quantities = {
                    "depth_within": (curves[..., :DEPTH_RANGE].mean(axis=-1), fitted),
                    "u_min": (np.fmin.reduce(curves[..., : self.well.rules(group).fit_range], axis=-1), fitted),
                    "merge": (divide(data["total_merge"], data["total_visible"]), merged),
                }
                for layer, head in np.ndindex(subject.attention_shape):
                    for quantity, (values, documents) in quantities.items():
                        estimate = Estimate(float(values[layer, head]), n_documents=int(documents.sum()))
                        flags: tuple[Flag, ...] = (EXPLORATORY,)
                        if quantity != "merge" and np.isnan(estimate.value):
                            flags += (TOO_FEW_DOCUMENTS(self.well.min_documents),)
                        row = ResultRow(group, quantity, estimate, head, flags=flags, single=True, layer=layer)
                        yield from mark_without_axis([row], self.axis) if quantity == "merge" else [row]

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        for quantity, name in _NAMES.items():
            rows, maps = findings.rows[findings.rows["quantity"] == quantity], {}
            for group in findings.groups:
                own = rows[
                    (rows["run"] == group.first.name)
                    & (rows["model"] == group.label)
                    & (rows["corpus"] == group.corpus)
                ]
                if own["value"].fillna(0).any():
                    maps[f"{group.corpus}: {group.label}"] = own.pivot(
                        index="layer", columns="x", values="value"
                    ).to_numpy(float)
            if maps:
                # The scale has a floor, so that values near zero stay pale.
                limit = max(SMALL_DEPTH, *(np.nanmax(np.abs(values)) for values in maps.values()))
                figure, axes = panels(list(maps), size=(3.3, 2.9))
                for ax, values in zip(axes, maps.values(), strict=True):
                    image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
                    ax.set(xlabel="head", ylabel="layer")
                    ax.locator_params(nbins="auto", integer=True, min_n_ticks=1)
                figure.colorbar(image, ax=axes, label=name, aspect=25)
                caption = f"The {name} of each head, at each model's first seed. It is exploratory."
                yield ReportFigure(f"heads_{quantity}", caption, figure)
