"""A model's size and arithmetic, from its settings alone."""

from hrope.config import ModelSettings


def parameter_count(settings: ModelSettings, vocab_size: int) -> int:
    width = settings.width
    table = settings.context * width if settings.scheme == "learned" else 0
    axes = zip(settings.axes.items(), settings.planes, strict=True)
    frequencies = sum(n for (name, axis), n in axes if axis.learnable and settings.sees(name))
    table += frequencies if settings.scheme == "rotary" else 0
    return settings.layers * (12 * width**2 + 2 * width) + (vocab_size + 1) * width + table


def flops_per_token(settings: ModelSettings, vocab_size: int) -> int:
    """Forward and backward. Attention is counted as causal: a query sees half the window on average."""
    width = settings.width
    return 6 * (settings.layers * (12 * width**2 + settings.context * width) + vocab_size * width)
