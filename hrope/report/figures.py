"""The figures of the attention study."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from hrope.analyses.evaluate import Results
from hrope.report.select import pooled
from hrope.report.style import Palette, Plate, curves_by_corpus, draw_curves, panels, wrap, zero_line

_EFFECTS = {
    ("well", "u_star"): "Depth U*",
    ("well", "gap"): "Gap in U* to the control",
    ("well", "gap_u_min"): "Gap in the lowest U to the control",
    ("interventions", "merge"): "Fake merge",
    ("interventions", "split"): "Fake split",
    ("shuffle", "u_min_change"): "Shuffle: change of the lowest U",
}


def wells(results: Results, palette: Palette) -> Iterator[Plate]:
    rows = pooled(results.table, "well", "u")
    if rows.empty:
        return
    figure, axes = curves_by_corpus(
        rows, palette, f"{rows['axis'].iloc[0]} displacement k", "U(k), change of log attention"
    )
    depths, places = (pooled(results.table, "well", quantity) for quantity in ("u_star", "location"))
    for depth, place in zip(depths.itertuples(), places.itertuples(), strict=True):
        if depth.status == "ok":
            colour = palette[depth.model]["color"]
            axes[depth.corpus].plot(place.value, depth.value, "*", color=colour, markersize=11, markeredgecolor="white")
    caption = "Log attention at displacement k, less that at displacement 0 and the same token distance."
    if results.settings.analysis["well"].get("estimator") == "linear":
        caption = "The residual of log attention at displacement k from a straight line against token distance."
    yield Plate("well", f"{caption} Bands are 95% intervals; a star marks U*.", figure)


def sensitivity(results: Results, palette: Palette) -> Iterator[Plate]:
    varied = {"u_star_by_min_pairs": "min_pairs", "u_star_by_fit_range": "K, the last displacement in the fit"}
    rows = pooled(results.table, "well", *varied)
    rows = rows[rows.groupby(["corpus", "model"])["value"].transform("count") > 0]
    if rows.empty:
        return
    cases = [(corpus, quantity) for corpus in rows["corpus"].unique() for quantity in varied]
    figure, axes = panels([corpus for corpus, _ in cases], columns=2)
    for ax, (corpus, quantity) in zip(axes, cases, strict=True):
        own = rows[(rows["corpus"] == corpus) & (rows["quantity"] == quantity)]
        draw_curves(ax, own, palette)
        zero_line(ax)
        if quantity == "u_star_by_min_pairs":
            ax.set_xscale("log")
            ax.xaxis.set_minor_locator(NullLocator())
        ticks = sorted(set(own["x"]))
        ax.set_xticks(ticks[:: 1 + len(ticks) // 9], [f"{tick:g}" for tick in ticks[:: 1 + len(ticks) // 9]])
        ax.set(xlabel=varied[quantity], ylabel="U*")
    palette.legend(figure, rows["model"])
    yield Plate("sensitivity", "How U* moves with the settings of its fit. A missing point has no well.", figure)


def doses(results: Results, palette: Palette) -> Iterator[Plate]:
    rows = pooled(results.table, "dose", "dose").dropna(subset="value")
    if not rows.empty:
        figure, _ = curves_by_corpus(
            rows, palette, f"{rows['axis'].iloc[0]} displacement, as set", "change of log attention"
        )
        yield Plate("dose", "The same pairs of tokens across one boundary, with only the displacement changed.", figure)


def forest(results: Results, palette: Palette) -> Iterator[Plate]:
    effects = {title: pooled(results.table, *key).dropna(subset="value") for key, title in _EFFECTS.items()}
    effects = {title: rows for title, rows in effects.items() if not rows.empty}
    if not effects:
        return
    labels = {
        title: [wrap(f"{r.corpus}: {' less '.join(filter(None, (r.model, r.control)))}", 64) for r in rows.itertuples()]
        for title, rows in effects.items()
    }
    heights = [0.3 + len(texts) * (0.08 + 0.15 * max(t.count("\n") + 1 for t in texts)) for texts in labels.values()]
    figure = Figure((8.5, sum(heights) + 0.55 * len(heights) + 0.3), layout="constrained")
    axes = figure.subplots(len(effects), height_ratios=heights, squeeze=False)[:, 0]
    for ax, (title, rows) in zip(axes, effects.items(), strict=True):
        for y, row in enumerate(rows.itertuples()):
            style = palette[row.model]
            ax.plot([row.ci_low, row.ci_high], [y, y], color=style["color"])
            ax.plot(row.value, y, color=style["color"], marker=style["marker"], markersize=5)
        ax.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
        ax.set_yticks(range(len(rows)), labels[title])
        ax.set_ylim(len(rows) - 0.4, -0.6)
        ax.set_title(title, loc="left", fontweight="bold")
    axes[-1].set_xlabel("change of log attention")
    yield Plate("effects", "Each effect with its 95% interval. One that crosses zero is unresolved.", figure)


def heads(results: Results, palette: Palette) -> Iterator[Plate]:
    table = results.table[results.table["analysis"] == "heads"]
    first_runs = table[table["run"] == table.groupby(["corpus", "model"])["run"].transform("first")]
    for quantity, name in (("u_min", "lowest U"), ("merge", "merge effect")):
        maps = {
            f"{corpus}: {model}": rows.pivot(index="layer", columns="x", values="value").to_numpy(float)
            for (corpus, model), rows in first_runs[first_runs["quantity"] == quantity].groupby(
                ["corpus", "model"], sort=False
            )
            if rows["value"].fillna(0).any()
        }
        if maps:
            limit = max(np.nanmax(np.abs(values)) for values in maps.values())
            figure, axes = panels(list(maps), size=(3.3, 2.9))
            for ax, values in zip(axes, maps.values(), strict=True):
                image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
                ax.set(xlabel="head", ylabel="layer")
                for axis in (ax.xaxis, ax.yaxis):
                    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
            figure.colorbar(image, ax=axes, label=name, aspect=25)
            yield Plate(
                f"heads_{quantity}", f"The {name} of each head, at each model's first seed. Exploratory.", figure
            )


def training(results: Results, palette: Palette) -> Iterator[Plate]:
    if results.training.empty:
        return
    curves: pd.DataFrame = results.training
    cases = [(corpus, column) for corpus in curves["corpus"].unique() for column in ("train_loss", "val_loss")]
    figure, axes = panels([corpus for corpus, _ in cases], columns=2)
    for ax, (corpus, column) in zip(axes, cases, strict=True):
        for (model, _), run in curves[curves["corpus"] == corpus].dropna(subset=column).groupby(["model", "run"]):
            style: dict[str, Any] = palette[str(model)] | ({"marker": ""} if len(run) > 25 else {})
            ax.plot(run["step"], run[column], **style, linewidth=1, alpha=0.8)
        ax.set(xlabel="step", ylabel=f"{'training' if column == 'train_loss' else 'validation'} loss, nats a token")
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    palette.legend(figure, curves["model"])
    yield Plate("training", "Loss during training, a line for each seed.", figure)


def passages(results: Results, palette: Palette) -> Iterator[Plate]:
    for exhibit in (exhibit for exhibit in results.exhibits if exhibit.kind == "passage"):
        at, future = int(exhibit.data["at"][0]), np.triu(np.ones_like(exhibit.data["before"], dtype=bool))
        before, after = (np.ma.array(exhibit.data[key], mask=future) for key in ("before", "after"))
        figure, axes = panels(["before the merge", "after the merge", "after less before"], size=(3.6, 3.1))
        low, high = np.quantile(before.compressed(), [0.01, 0.99])
        for ax, values in zip(axes, (before, after), strict=False):
            image = ax.imshow(values, cmap="cividis", vmin=low, vmax=high)
        figure.colorbar(image, ax=axes[:2], label="log attention", shrink=0.85)
        limit = float(np.abs(after - before).max()) or 1.0
        image = axes[2].imshow(after - before, cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.colorbar(image, ax=axes[2], label="change", shrink=0.85)
        for ax in axes:
            ax.plot([-0.5, at - 0.5, at - 0.5], [at - 0.5, at - 0.5, len(before) - 0.5], color="black", linewidth=0.8)
            ax.set(xlabel="key token", ylabel="query token")
        figure.suptitle(textwrap.shorten(f"{exhibit.corpus}: {exhibit.model}", 140))
        yield Plate("passage", "One passage. The box holds the pairs across the boundary that is merged.", figure)


FIGURES = (wells, doses, forest, sensitivity, heads, training, passages)
