"""Which layers and heads carry the well and the merge effect? Exploratory: no intervals, no pooled seeds."""

from collections.abc import Iterator

import numpy as np
import torch

from data_modules.heldout import HeldOutDocument
from hrope.analyses.attention import CellSums, floored_log, labels_of
from hrope.analyses.boundaries import Editor, choose_sites
from hrope.analyses.groups import Group, Pair
from hrope.analyses.measurement import Arrays, Measurement, PerDocument, windows_of
from hrope.analyses.rows import Row
from hrope.analyses.study import Study
from hrope.analyses.subject import Subject
from hrope.analyses.well import UsesWell
from hrope.stats.curves import Cells, Exact
from hrope.stats.intervals import Estimate
from hrope.stats.means import divide


class HeadCells(PerDocument):
    """Sums per head are kept over all documents only: per document they would run to gigabytes."""

    axis: str
    displacements: int

    def measure(self, subject: Subject, document: HeldOutDocument) -> Arrays:
        layers, heads = subject.attention_shape
        cells = CellSums(subject.context, self.displacements, subject.device, layers * heads)
        merge, merges = np.zeros((layers, heads)), 0
        for window in windows_of(subject, document.load(), document.name):
            cells.open_window(labels_of(subject, window, self.axis))
            sites = choose_sites(subject, window, self.axis, "merge", 1)
            merges += len(sites)
            site = sites[0] if sites and subject.sees(self.axis) else None
            editor, before = Editor(subject, window, self.axis), []
            for layer, attention in enumerate(editor.unedited()):
                for head in range(heads):
                    log_attention = floored_log(attention[0, head])
                    cells.add(log_attention, layer * heads + head)
                    if site:
                        before.append(site.across(log_attention[site.at :]))
            if site:
                after = [site.across(floored_log(attention[0])) for attention in editor.edited(site.at, [0], site.stop)]
                merge += (torch.stack(after) - torch.stack(before).view(layers, heads)).cpu().numpy()
        sums, counts = cells.arrays()
        return {"total_sums": sums, "counts": counts, "total_merge": merge, "merges": np.array(merges)}


class Heads(UsesWell):
    name = "heads"

    def measurements(self, subject: Subject) -> list[Measurement]:
        return [HeadCells(**self.well.cells(subject).model_dump())]

    def summarise(self, study: Study, groups: list[Group], pairs: list[Pair]) -> Iterator[Row]:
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
                        yield Row(group, quantity, estimate, head, note="exploratory", single=True, layer=layer)
