"""A model's size and arithmetic, from its settings and its encoding."""

from hrope.config import BaseShape, ModelSettings
from hrope.encodings.build import build_encodings
from hrope.encodings.interface import overrides


def _is_gated(base: BaseShape) -> bool:
    """Whether its MLPs have a third matrix."""
    return base.model_type != "gpt_neox"


def _block_weights(base: BaseShape) -> int:
    heads = base.num_attention_heads + (base.num_key_value_heads or base.num_attention_heads)
    outputs = 2 * heads * base.channels + (3 if _is_gated(base) else 2) * base.intermediate_size
    return base.num_hidden_layers * base.hidden_size * outputs


def base_weights(base: BaseShape) -> int:
    """The number of weights in a pretrained model, without its norms and biases."""
    return _block_weights(base) + (1 if base.tie_word_embeddings else 2) * base.vocab_size * base.hidden_size


def _new_planes(settings: ModelSettings) -> int:
    """The number of weights and biases that a graft adds."""
    return settings.layers * 2 * (settings.width + 1) * settings.heads * settings.rotary_dim


def parameter_count(settings: ModelSettings, vocab_size: int) -> int:
    """The number of parameters that are trained."""
    width, encodings = settings.width, build_encodings(settings, None, 0)
    own = sum(weight.numel() for encoding in encodings for weight in encoding.parameters() if weight.requires_grad)
    if settings.graft and (base := settings.graft.shape):
        return _new_planes(settings) + own + base_weights(base) * settings.graft.train_base
    return settings.layers * (12 * width**2 + 2 * width) + (vocab_size + 1) * width + own


def flops_per_token(settings: ModelSettings, vocab_size: int) -> int:
    """The FLOPs of a forward and a backward pass. Attention is causal, so a query sees half the window on average."""
    width = settings.width
    if settings.graft and (base := settings.graft.shape):
        attention = settings.layers * settings.context * settings.heads * (base.channels + settings.rotary_dim)
        per_weight = 6 if settings.graft.train_base else 4  # a frozen weight needs no gradient
        return per_weight * (_block_weights(base) + base.vocab_size * width) + 6 * (attention + _new_planes(settings))
    return 6 * (settings.layers * (12 * width**2 + settings.context * width) + vocab_size * width)


def training_bytes(settings: ModelSettings, vocab_size: int, micro_batch_size: int, precision: str) -> int:
    """An estimate of the memory that training takes on one device, if it keeps all its activations.

    A trained parameter has a weight, a gradient, two Adam moments and a copy for DDP; a frozen one has a weight and
    its copy in half precision. A layer keeps 34 bytes for each channel of each token in mixed precision
    (Korthikanti et al. 2022), 16 of them for an MLP of four times the width, and about twice that in float32.
    """
    per_token, frozen = 34 * settings.width, 0
    if settings.graft and (base := settings.graft.shape):
        per_token = 18 * settings.width + (8 if _is_gated(base) else 4) * base.intermediate_size
        frozen = 0 if settings.graft.train_base else base_weights(base)
    encoding = build_encodings(settings, None, 0)[0]
    if overrides(encoding, "logits") or (overrides(encoding, "bias") and list(encoding.parameters())):
        per_token += 8 * settings.heads * settings.context  # the logits and the attention weights are kept too
    activations = (
        micro_batch_size * settings.context * settings.layers * per_token * (2 if precision == "32-true" else 1)
    )
    return 20 * parameter_count(settings, vocab_size) + 6 * frozen + activations
