"""The learning curves of some runs. They need only metrics.csv and no torch, so a run may be unfinished."""

import math
from collections.abc import Iterable
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from hrope.core.errors import log
from hrope.evaluation.plots import RC, Palette, curves_by_corpus, draw_curves
from hrope.runs.folder import METRICS_FILE

_LABELS = {"train_loss": ("step", "training loss, nats a token"), "val_loss": ("step", "validation loss, nats a token")}


@matplotlib.rc_context(RC)
def learning_curves(runs: Iterable[tuple[str, str, Path]], palette: Palette) -> Figure | None:
    """Draw each run's training and validation loss. A run is given by its corpus, its model's label and its folder."""
    curves = []
    for corpus, model, folder in runs:
        try:
            metrics = pd.read_csv(folder / METRICS_FILE, usecols=["step", *_LABELS], dtype=float)
            curves.append(
                metrics.melt("step", var_name="quantity").dropna().assign(corpus=corpus, model=model, run=folder)
            )
        except (OSError, ValueError):
            log.warning("%s has no readable metrics.csv, so it has no learning curve.", folder)
    if not any(map(len, curves)):
        return None
    rows = pd.concat(curves).rename(columns={"step": "x"}).assign(ci_low=math.nan, ci_high=math.nan)
    figure, axes = curves_by_corpus(rows, palette, _LABELS)
    for (corpus, quantity, _), curve in rows.groupby(["corpus", "quantity", "run"]):
        draw_curves(axes[corpus, quantity], curve, palette)
    return figure
