"""A picture of one text's attention: token by token, and paragraph by paragraph."""

import io
from functools import partial

import matplotlib
import numpy as np
import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from data_modules.store.tokens import token_texts
from hrope.core.errors import HropeError
from hrope.evaluation.plots import RC
from hrope.model.subject import Subject

_MOST_LABELS = 40


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def shown_in_notebooks(figure: Figure) -> Figure:
    """Make a notebook show the figure even if pyplot has never been imported."""
    vars(figure)["_repr_png_"] = partial(_png, figure)
    return figure


def paragraph_map(attention: Tensor, paragraph: Tensor) -> Tensor:
    """Give the share of each paragraph's attention that goes to each paragraph, as [..., paragraphs, paragraphs].

    `paragraph` has each token's paragraph, counted from 0.
    """
    *heads, _, length = attention.shape
    count = int(paragraph[-1]) + 1
    paragraph = paragraph.to(attention.device)
    by_query = attention.new_zeros(*heads, count, length).index_add_(-2, paragraph, attention)
    sums = attention.new_zeros(*heads, count, count).index_add_(-1, paragraph, by_query)
    return sums / sums.sum(dim=-1, keepdim=True)


def check_head(shape: tuple[int, int], layer: int | None, head: int | None) -> None:
    for name, number, count in zip(("layer", "head"), (layer, head), shape, strict=True):
        if number is not None and not -count <= number < count:
            raise HropeError(f"There is no {name} {number}. This model has 0 to {count - 1}.")


@matplotlib.rc_context(RC)
def plot_attention(
    run: Subject, tokens: Tensor, coords: Tensor, layer: int | None = None, head: int | None = None
) -> Figure:
    """Draw a matplotlib figure of the attention, averaged over the layers and heads that are not chosen.

    `run` comes from `load_run` or `load_pretrained`. Lines mark the paragraphs of `coords`, so an edit shows.
    For a model that has no such coordinate, they mark the text's paragraphs.

    >>> run = hrope.load_run(folder)
    >>> hrope.plot_attention(run, *run.encode("One paragraph.\\n\\nAnd another."), layer=0).savefig("attention.png")
    """
    check_head(run.attention_shape, layer, head)
    heads = slice(None) if head is None else [head]
    log_attention = run.log_attention_by_layer(tokens, coords[None])
    layers = torch.stack([each[0, heads].exp().mean(dim=0).cpu() for each in log_attention])
    attention = layers.mean(dim=0) if layer is None else layers[layer]
    labels = coords[:, 0].cpu()
    if not run.sees("paragraph") and not labels.any():
        labels = torch.from_numpy(run.structure_of(tokens).coordinates(0, len(tokens), "global")["paragraph"])
    paragraph = labels.unique_consecutive(return_inverse=True)[1]

    # On the left, token by token.
    figure = Figure((10.5, 5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    weights = np.ma.masked_equal(attention.tril(), 0)
    image = left.imshow(weights, "cividis", LogNorm(min(0.1, np.quantile(weights.compressed(), 0.02)), 1))
    figure.colorbar(image, label="attention", shrink=0.8, format="{x:g}").minorticks_off()
    for edge in np.flatnonzero(paragraph.diff()) + 0.5:
        left.plot([-0.5, edge, edge], [edge, edge, len(tokens) - 0.5], color="white", linewidth=0.8)
    left.set(xlabel="key token", ylabel="query token")
    if len(tokens) <= _MOST_LABELS:
        texts = [repr(text)[1:-1] for text in token_texts(run.tokenizer, tokens.tolist())]
        left.set_xticks(range(len(texts)), texts, rotation=90, fontsize=7, parse_math=False)
        left.set_yticks(range(len(texts)), texts, fontsize=7, parse_math=False)

    # On the right, paragraph by paragraph.
    image = right.imshow(np.ma.masked_equal(paragraph_map(attention, paragraph), 0), "cividis", vmin=0)
    figure.colorbar(image, label="share of the attention", shrink=0.8)
    right.set(xlabel="key paragraph", ylabel="query paragraph")
    right.locator_params(nbins=10, steps=None, integer=True, min_n_ticks=1)
    which_layer = "all layers" if layer is None else f"layer {layer}"
    which_head = "all heads" if head is None else f"head {head}"
    figure.suptitle(f"{run.description.model}, {which_layer}, {which_head}")
    return shown_in_notebooks(figure)
