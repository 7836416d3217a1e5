"""Which layers and heads carry the well and the merge effect? Exploratory: no intervals, no pooled seeds."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from data_modules.heldout import Window
from hrope.analyses.well import AnalysisOfWells
from hrope.analyses.well.sums import PairCells
from hrope.evaluation.attention import FromPass, Reader, Seen, floored_log, labels_of
from hrope.evaluation.boundaries import Editor, choose_sites
from hrope.evaluation.findings import Findings
from hrope.evaluation.groups import Group, Pair
from hrope.evaluation.measurement import Arrays, Measurement
from hrope.evaluation.plots import ReportFigure, panels
from hrope.evaluation.rows import Flag, ResultRow, mark_without_axis
from hrope.evaluation.study import Study
from hrope.model.subject import Subject
from hrope.positions.edits import Site
from hrope.stats.curves import Cells, Exact
from hrope.stats.intervals import Estimate, divide

EXPLORATORY = Flag("exploratory", "exploratory")


class HeadCells(FromPass):
    """Each head's cells and merge effect, summed over all documents: per document they would run to gigabytes."""

    axis: str
    displacements: int

    def needs(self, subject: Subject) -> Literal["prefix"]:
        return "prefix"

    def zeros(self, subject: Subject) -> Arrays:
        counts = np.zeros((subject.context, self.displacements + 2), np.int32)
        sums, merge = np.zeros((math.prod(subject.attention_shape), *counts.shape)), np.zeros(subject.attention_shape)
        return {"total_sums": sums, "counts": counts, "total_merge": merge, "merges": np.array(0)}

    def reader(self, subject: Subject, window: Window) -> Reader:
        cells = PairCells(labels_of(subject, window, self.axis), subject.context, self.displacements, subject.device)
        sites = choose_sites(subject, window, self.axis, "merge", 1)
        site = sites[0] if sites and subject.sees(self.axis) else None
        sums, before = [], []

        def across(site: Site, later_rows: Tensor) -> Tensor:
            return floored_log(site.box(later_rows)).mean(dim=(-2, -1))

        def layer(attention: Tensor) -> None:
            sums.append(cells.add_up(floored_log(cells.pairs_of(attention))))
            if site:
                before.append(across(site, attention[:, site.at :]))

        def finish(seen: Seen) -> Arrays:
            arrays = {"total_sums": torch.cat(sums).cpu().numpy(), "counts": cells.counts()}
            if site:
                edited = Editor(subject, window, self.axis, seen.prefix).edited(site.at, [0], site.stop)
                after = torch.cat([across(site, attention) for attention in edited])
                arrays["total_merge"] = (after - torch.stack(before)).cpu().numpy()
            return arrays | {"merges": np.array(len(sites))}

        return Reader(finish, layer)


class Heads(AnalysisOfWells):
    name = "heads"

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [HeadCells(**self.well.cells(subject).model_dump())]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[ResultRow]:
        for whole in groups:
            for subject in whole.subjects:
                group, data = whole.at_seeds([subject.seed]), study.data(subject, *self.measurements(subject))
                rules, counts = self.well.rules(group), data["counts"]
                cells = Exact([Cells(counts, counts)], rules.min_pairs, rules.min_documents, rules.fit_range)
                documents = int(cells.contributes.any(axis=1).sum())
                merge = divide(data["total_merge"], data["merges"].sum())
                for (layer, head), sums in zip(np.ndindex(merge.shape), data["total_sums"], strict=True):
                    curve = cells.pooled_curve(Cells(sums[None], cells.arms[0].pairs[None]))
                    estimates = {
                        "u_min": Estimate(np.fmin.reduce(curve), n_documents=documents),
                        "merge": Estimate(float(merge[layer, head]), n_documents=int((data["merges"] > 0).sum())),
                    }
                    for quantity, estimate in estimates.items():
                        row = ResultRow(group, quantity, estimate, head, flags=(EXPLORATORY,), single=True, layer=layer)
                        yield from mark_without_axis([row], self.axis) if quantity == "merge" else [row]

    def figures(self, findings: Findings) -> Iterator[ReportFigure]:
        for quantity, name in (("u_min", "lowest U"), ("merge", "merge effect")):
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
                limit = max(np.nanmax(np.abs(values)) for values in maps.values())
                figure, axes = panels(list(maps), size=(3.3, 2.9))
                for ax, values in zip(axes, maps.values(), strict=True):
                    image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
                    ax.set(xlabel="head", ylabel="layer")
                    ax.locator_params(nbins="auto", integer=True, min_n_ticks=1)
                figure.colorbar(image, ax=axes, label=name, aspect=25)
                caption = f"The {name} of each head, at each model's first seed. Exploratory."
                yield ReportFigure(f"heads_{quantity}", caption, figure, in_appendix=True)
