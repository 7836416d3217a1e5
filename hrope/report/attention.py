"""A picture of one text's attention: token by token, and paragraph by paragraph."""

import io
from functools import partial

import matplotlib
import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from data_modules.store.decoding import token_texts
from hrope.core.errors import HropeError
from hrope.evaluation.plots import RC
from hrope.model.subject import Subject

_MOST_LABELS = 40


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def shown_in_notebooks(figure: Figure) -> Figure:
    """Make a notebook show the figure even if pyplot has never been imported."""
    vars(figure)["_repr_png_"] = partial(_png, figure)
    return figure


def paragraph_map(attention: Tensor, paragraph: Tensor) -> Tensor:
    """[..., paragraphs, paragraphs]: the share of each one's attention that goes to each. `paragraph` counts from 0."""
    paragraph, count, (*heads, _, length) = paragraph.to(attention.device), int(paragraph[-1]) + 1, attention.shape
    by_query = attention.new_zeros(*heads, count, length).index_add_(-2, paragraph, attention)
    sums = attention.new_zeros(*heads, count, count).index_add_(-1, paragraph, by_query)
    return sums / sums.sum(dim=-1, keepdim=True)


def check_head(shape: tuple[int, int], layer: int | None, head: int | None) -> None:
    for name, number, count in zip(("layer", "head"), (layer, head), shape, strict=True):
        if number is not None and not -count <= number < count:
            raise HropeError(f"There is no {name} {number}. This model has 0 to {count - 1}.")


def plot_attention(
    run: Subject, tokens: Tensor, coords: Tensor, layer: int | None = None, head: int | None = None
) -> Figure:
    """A matplotlib figure of the attention, averaged over the layers and heads that are not chosen.

    `run` comes from `load_run` or `load_pretrained`. Lines mark the paragraphs of `coords`, so an edit shows.
    For a model that has no such coordinate, they mark those of the text.

    >>> run = hrope.load_run(folder)
    >>> hrope.plot_attention(run, *run.encode("One paragraph.\\n\\nAnd another."), layer=0).savefig("attention.png")
    """
    check_head(run.attention_shape, layer, head)
    heads = slice(None) if head is None else [head]
    layers = torch.stack(
        [each[0, heads].exp().mean(dim=0).cpu() for each in run.log_attention_by_layer(tokens, coords[None])]
    )
    attention, labels = layers.mean(dim=0) if layer is None else layers[layer], coords[:, 0].cpu()
    if not run.sees("paragraph") and not labels.any():
        labels = torch.from_numpy(run.structure_of(tokens).coordinates(0, len(tokens), "global")["paragraph"])
    paragraph = labels.unique_consecutive(return_inverse=True)[1]

    with matplotlib.rc_context(RC):
        figure = shown_in_notebooks(Figure((10.5, 5), layout="constrained"))
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        weights = np.ma.masked_equal(attention.tril().numpy(), 0)
        image = left.imshow(weights, cmap="cividis", norm=LogNorm(min(0.1, np.quantile(weights.compressed(), 0.02)), 1))
        bar = figure.colorbar(image, ax=left, label="attention", shrink=0.8, format="{x:g}")
        bar.minorticks_off()
        for edge in (paragraph.diff().nonzero().flatten() + 0.5).tolist():
            left.plot([-0.5, edge, edge], [edge, edge, len(tokens) - 0.5], color="white", linewidth=0.8)
        left.set(xlabel="key token", ylabel="query token")
        if len(tokens) <= _MOST_LABELS:
            texts = [repr(text)[1:-1] for text in token_texts(run.tokenizer, tokens.tolist())]
            left.set_xticks(range(len(texts)), texts, rotation=90, fontsize=7, parse_math=False)
            left.set_yticks(range(len(texts)), texts, fontsize=7, parse_math=False)

        image = right.imshow(np.ma.masked_equal(paragraph_map(attention, paragraph).numpy(), 0), "cividis", vmin=0)
        figure.colorbar(image, ax=right, label="share of the attention", shrink=0.8)
        right.set(xlabel="key paragraph", ylabel="query paragraph")
        for axis in (right.xaxis, right.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        chosen = (f"all {name}s" if n is None else f"{name} {n}" for name, n in (("layer", layer), ("head", head)))
        figure.suptitle(", ".join((run.description.model, *chosen)))
    return figure
