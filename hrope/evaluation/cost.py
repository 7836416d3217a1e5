"""A model's number of parameters, FLOPs and memory, from its settings and its encoding."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from hrope.audit import SavedTensors, require_sound
from hrope.config import BaseShape, ModelSettings
from hrope.encodings.build import build_encodings, encoding_maker, shape_of
from hrope.encodings.interface import Encoding, overrides
from hrope.model.attention import Logits, attend, attention_weights, mask_later_keys, prepare

_PROBE_LENGTHS = 64, 128, 192, 256  # a cost is at most cubic in the length, so these lengths give it for any other
_SOLVER_FLOPS = {torch.ops.aten.linalg_solve_triangular: lambda matrix, known, **_: math.prod(known) * matrix[-1]}


def _is_gated(base: BaseShape) -> bool:
    """Whether the MLPs of a pretrained model have a third matrix."""
    return base.model_type != "gpt_neox"


def _block_weights(base: BaseShape) -> int:
    """Count the weights in all blocks of a pretrained model, without its norms and biases."""
    heads = base.num_attention_heads + (base.num_key_value_heads or base.num_attention_heads)
    outputs = 2 * heads * base.channels + (3 if _is_gated(base) else 2) * base.intermediate_size
    return base.num_hidden_layers * base.hidden_size * outputs


def base_weights(base: BaseShape) -> int:
    """Count the weights of a pretrained model, without its norms and biases."""
    return _block_weights(base) + (1 if base.tie_word_embeddings else 2) * base.vocab_size * base.hidden_size


def _own_block_weights(settings: ModelSettings) -> int:
    """Count the weights in all blocks of a model of ours, without its norms."""
    attention = 2 * (settings.heads + settings.key_heads) * settings.head_dim
    mlp = (3 if settings.activation == "swiglu" else 2) * settings.mlp_width
    return settings.layers * settings.width * (attention + mlp)


def _new_planes(settings: ModelSettings) -> int:
    """Count the weights and biases that a graft adds."""
    return settings.layers * 2 * (settings.width + 1) * settings.heads * settings.rotary_dim


def parameter_count(settings: ModelSettings, vocab_size: int) -> int:
    """Count the parameters that are trained."""
    encodings = build_encodings(settings, None, 0)
    own = sum(weight.numel() for encoding in encodings for weight in encoding.parameters() if weight.requires_grad)
    if settings.graft and (base := settings.graft.shape):
        return own + _new_planes(settings) + (base_weights(base) if settings.graft.train_base else 0)
    norms = settings.width * (2 * settings.layers + 1)
    if settings.qk_norm:
        norms += 2 * settings.layers * settings.head_dim
    return own + _own_block_weights(settings) + norms + settings.width * vocab_size


def flops_per_token(settings: ModelSettings, vocab_size: int) -> int:
    """Count the FLOPs of a forward and a backward pass. Attention is causal, so a query sees half a window."""
    width = settings.width
    if settings.graft and (base := settings.graft.shape):
        attention = settings.layers * settings.context * settings.heads * (base.channels + settings.rotary_dim)
        per_weight = 6 if settings.graft.train_base else 4  # a frozen weight needs no gradient
        return per_weight * (_block_weights(base) + base.vocab_size * width) + 6 * (attention + _new_planes(settings))
    plain = 6 * (_own_block_weights(settings) + width * (settings.layers * settings.context + vocab_size))
    return plain + 3 * _encoding_cost(settings)[1]


def training_bytes(settings: ModelSettings, vocab_size: int, micro_batch_size: int, precision: str) -> int:
    """Estimate the memory that training takes on one device, if it keeps all its activations.

    A trained parameter has a weight, a gradient, two Adam moments and a copy for DDP; a frozen one has a weight and
    its copy in half precision. A layer keeps 34 bytes for each channel of each token in mixed precision
    (Korthikanti et al. 2022), 16 of them for an MLP of four times the width, and about twice that in float32.
    What the encoding keeps besides is measured.
    """
    total = 20 * parameter_count(settings, vocab_size)
    per_layer = 18 * settings.width + (8 if settings.activation == "swiglu" else 4) * settings.mlp_width  # a token's
    rms_norms = 2 * settings.qk_norm + 2 * (settings.block == "llama")  # each keeps a float32 copy of its input
    per_layer += 4 * rms_norms * settings.width
    if settings.mask_documents:
        per_layer += 2 * settings.context
    if settings.graft and (base := settings.graft.shape):
        per_layer = 18 * settings.width + (8 if _is_gated(base) else 4) * base.intermediate_size
        if not settings.graft.train_base:
            total += 6 * base_weights(base)
    if precision == "32-true":
        per_layer *= 2
    if micro_batch_size:  # the weights alone need no probe of the encoding
        total += micro_batch_size * settings.context * (settings.layers * per_layer + _encoding_cost(settings)[0])
    return total


def _encoding_cost(settings: ModelSettings) -> tuple[int, int]:
    """Measure what the encoding adds to plain attention, for each token: bytes kept, and FLOPs of the forward pass."""
    encodings = build_encodings(settings, None, 0)
    if not any(overrides(encodings[0], method) for method in ("rotate", "logits", "bias", "mask")):
        return 0, 0
    context = settings.context
    lengths = _PROBE_LENGTHS if context > _PROBE_LENGTHS[-1] else [context]
    plain = [Encoding(shape_of(settings))]
    try:
        with torch.random.fork_rng(devices=[]):
            costs = [_attention_cost(encodings, settings, n) - _attention_cost(plain, settings, n) for n in lengths]
    except Exception:  # a user's code may fail in any way, and the audit says how to mend it
        require_sound(encoding_maker(settings), shape_of(settings), type(encodings[0]).__name__)
        raise
    size, flops = np.polyval(np.polyfit(lengths, costs, len(lengths) - 1), context).clip(min=0) / context
    return round(size), round(flops)


def _attention_cost(encodings: list[Encoding], settings: ModelSettings, time: int) -> np.ndarray:
    """Run every layer's attention on one window. Return the bytes kept for the backward pass, and the FLOPs."""
    saved = SavedTensors()
    counter = FlopCounterMode(display=False, custom_mapping=_SOLVER_FLOPS)

    def observe(logits: Logits, _values: Tensor) -> None:
        """Keep what a GPU would: the weights in both precisions where attention is not fused, or else any bias."""
        block = logits.block()
        if logits.formed is not None or (logits.bias is not None and logits.bias.requires_grad):
            saved.keep(attention_weights(mask_later_keys(block)).bfloat16())
        elif logits.bias is not None:
            saved.keep(logits.bias)
        elif logits.hidden is not None:
            saved.keep(logits.hidden.float())

    steps = torch.arange(time)[None]
    with torch.enable_grad(), saved, counter:
        for layer in range(settings.layers):
            if layer < len(encodings):
                coords = {axis: steps if axis == "token" else steps // 64 for axis in encodings[layer].axes}
                positions = prepare(encodings[layer], coords, is_observed=True)
            q, k, v = (torch.randn(1, settings.heads, time, settings.head_dim, requires_grad=True) for _ in range(3))
            attend(q, k, v, torch.randn(1, time, settings.width, requires_grad=True), positions, observe)
    return np.array([saved.nbytes(), counter.get_total_flops()])
