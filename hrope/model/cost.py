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


def training_bytes(settings: ModelSettings, vocab_size: int, micro_batch_size: int, precision: str) -> int:
    """An estimate of the memory that training takes on one device, if it keeps all its activations.

    A parameter has a weight, a gradient, two Adam moments and a copy for DDP. A layer keeps 34 bytes for each
    channel of each token in mixed precision (Korthikanti et al. 2022), and about twice that in float32.
    """
    channels = micro_batch_size * settings.context * settings.width * settings.layers
    return 20 * parameter_count(settings, vocab_size) + (68 if precision == "32-true" else 34) * channels
