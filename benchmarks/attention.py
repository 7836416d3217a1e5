"""Measuring the well against GPT-NeoX returning its attentions, and edits against whole forward passes."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.baseline import GPT2_VOCAB, neox
from benchmarks.harness import Finding, in_turns, settings_for
from hrope.analyses.interventions import Dose, Interventions
from hrope.analyses.well.fits import WellCells, within_products
from hrope.config import ModelSettings
from hrope.evaluation.attention import choose_sites, log_mean_attention
from hrope.evaluation.measurement import PerDocument, Sample
from hrope.model.capture import log_attention_by_layer
from hrope.model.transformer import Transformer
from hrope.runs.run import load_run
from hrope.training.job import train


def _our_well(shape: ModelSettings) -> Callable[[], None]:
    model, tokens = Transformer(shape, GPT2_VOCAB).eval(), torch.randint(GPT2_VOCAB, (shape.context,))
    coords = torch.arange(shape.context)[:, None] // torch.tensor([128, 32, 1])

    def work() -> None:
        log_attention = log_mean_attention(log_attention_by_layer(model, tokens, coords[None]))
        WellCells(axis="paragraph", displacements=16).add_up(log_attention[0], coords[:, 0], shape.context)
        within_products(log_attention[0], [coords[:, 0].numpy()])

    return work


def _their_attentions(shape: ModelSettings) -> Callable[[], None]:
    model, tokens = neox(shape, GPT2_VOCAB, "eager").eval(), torch.randint(GPT2_VOCAB, (1, shape.context))

    @torch.no_grad()
    def work() -> None:
        model(tokens, output_attentions=True)

    return work


def _edits(folder: str, analysis: Dose | Interventions, whole: bool) -> Callable[[], None]:
    subject = load_run(folder)
    documents, measurement = Sample("test", 1, 8).documents(subject), analysis.measurements(subject)[0]
    assert isinstance(measurement, PerDocument)

    def reusing_the_prefix() -> None:
        for document in documents:
            measurement.measure(subject, document)

    def one_pass_per_edit() -> None:
        for window in (w for d in documents for w in subject.windows_of(d.load(), d.name)):
            merges, splits = (
                len(choose_sites(subject, window, "paragraph", kind, analysis.boundaries))
                for kind in ("merge", "split")
            )
            edits = (
                merges * (analysis.displacements + 1)
                if isinstance(analysis, Dose)
                else merges + splits + bool(merges + splits)
            )
            for _ in range(edits):
                log_mean_attention(subject.log_attention_by_layer(window.tokens, window.coords[None]))

    return one_pass_per_edit if whole else reusing_the_prefix


def run(scratch: Path) -> Iterator[Finding]:
    shape = settings_for(scratch, "scale=paper").model
    ours, theirs = in_turns({"ours": partial(_our_well, shape), "neox": partial(_their_attentions, shape)}, 5).values()
    detail = f"{ours.median:.2f} against {theirs.median:.2f} s a window"
    yield Finding(
        "`well`, `paper` shape: speed over GPT-NeoX returning attentions", ours.speed_over(theirs), 1.5, detail=detail
    )
    detail = f"{ours.peak_bytes / 1e9:.2f} against {theirs.peak_bytes / 1e9:.2f} GB"
    yield Finding(
        "The same: peak memory over GPT-NeoX's", [ours.peak_bytes / theirs.peak_bytes], high=0.5, detail=detail
    )

    folder = train(settings_for(scratch, "scale=laptop", "steps=1", "logger=none")).detail
    for analysis in (Dose(), Interventions()):
        ours, theirs = in_turns(
            {str(whole): partial(_edits, folder, analysis, whole) for whole in (False, True)}, 3
        ).values()
        what = f"`{analysis.name}`, `laptop` shape: speed over a whole pass per edit"
        yield Finding(what, ours.speed_over(theirs), low=3 if isinstance(analysis, Dose) else -math.inf)
