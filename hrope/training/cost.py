"""A model's size and arithmetic, from its settings and its encoding."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from hrope.config import BaseShape, ModelSettings
from hrope.encodings.audit import require_sound
from hrope.encodings.build import build_encodings, encoding_maker, shape_of
from hrope.encodings.interface import Encoding, overrides
from hrope.model.attention import Logits, attend, mask_later_keys, prepare

_TRIAL_LENGTHS = 64, 128, 192, 256  # a cost is at most cubic in the length, so these give it for a longer window
_SOLVER_FLOPS = {torch.ops.aten.linalg_solve_triangular: lambda matrix, known, **_: math.prod(known) * matrix[-1]}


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


def _attention_cost(encodings: Sequence[Encoding], settings: ModelSettings, time: int) -> np.ndarray:
    """Run every layer's attention on one window. Return the bytes kept for the backward pass, and the FLOPs."""
    kept = {}

    def keep(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    def observe(logits: Logits, _values: Tensor) -> None:
        block = logits.block()
        if logits.formed is not None or (logits.bias is not None and logits.bias.requires_grad):
            keep(mask_later_keys(block).softmax(dim=-1).bfloat16())  # not fused: the weights in both precisions
        elif logits.bias is not None:
            keep(logits.bias)

    steps, counter = torch.arange(time)[None], FlopCounterMode(display=False, custom_mapping=_SOLVER_FLOPS)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, keep), counter:
        for layer in range(settings.layers):
            if layer < len(encodings):
                coords = {axis: steps if axis == "token" else steps // 64 for axis in encodings[layer].axes}
                positions = prepare(encodings[layer], coords, is_observed=True)
            q, k, v = (torch.randn(1, settings.heads, time, settings.head_dim).requires_grad_() for _ in range(3))
            attend(q, k, v, torch.randn(1, time, settings.width).requires_grad_(), positions, observe)
    return np.array([sum(storage.nbytes() for storage in kept.values()), counter.get_total_flops()])


def _encoding_cost(settings: ModelSettings) -> tuple[int, int]:
    """What the real encoding adds to plain attention, for each token: bytes kept, and FLOPs of the forward pass."""
    encodings, context = build_encodings(settings, None, 0), settings.context
    if not any(overrides(encodings[0], method) for method in ("rotate", "logits", "bias")):
        return 0, 0
    lengths, plain = _TRIAL_LENGTHS if context > _TRIAL_LENGTHS[-1] else [context], [Encoding(shape_of(settings))]
    try:
        with torch.random.fork_rng(devices=[]):
            costs = [_attention_cost(encodings, settings, n) - _attention_cost(plain, settings, n) for n in lengths]
    except Exception:  # a user's code may fail in any way, and the audit says how to mend it
        require_sound(encoding_maker(settings), shape_of(settings), type(encodings[0]).__name__)
        raise
    size, flops = np.polyval(np.polyfit(lengths, costs, len(lengths) - 1), context).clip(min=0) / context
    return round(size), round(flops)


def flops_per_token(settings: ModelSettings, vocab_size: int) -> int:
    """The FLOPs of a forward and a backward pass. Attention is causal, so a query sees half the window on average."""
    width = settings.width
    if settings.graft and (base := settings.graft.shape):
        attention = settings.layers * settings.context * settings.heads * (base.channels + settings.rotary_dim)
        per_weight = 6 if settings.graft.train_base else 4  # a frozen weight needs no gradient
        return per_weight * (_block_weights(base) + base.vocab_size * width) + 6 * (attention + _new_planes(settings))
    plain = 6 * (settings.layers * (12 * width**2 + settings.context * width) + vocab_size * width)
    return plain + 3 * _encoding_cost(settings)[1]


def training_bytes(settings: ModelSettings, vocab_size: int, micro_batch_size: int, precision: str) -> int:
    """An estimate of the memory that training takes on one device, if it keeps all its activations.

    A trained parameter has a weight, a gradient, two Adam moments and a copy for DDP; a frozen one has a weight and
    its copy in half precision. A layer keeps 34 bytes for each channel of each token in mixed precision
    (Korthikanti et al. 2022), 16 of them for an MLP of four times the width, and about twice that in float32.
    What the encoding keeps besides is measured.
    """
    per_token, frozen = 34 * settings.width, 0
    if settings.graft and (base := settings.graft.shape):
        per_token = 18 * settings.width + (8 if _is_gated(base) else 4) * base.intermediate_size
        frozen = 0 if settings.graft.train_base else base_weights(base)
    per_token = settings.layers * per_token * (2 if precision == "32-true" else 1) + _encoding_cost(settings)[0]
    activations = micro_batch_size * settings.context * per_token
    return 20 * parameter_count(settings, vocab_size) + 6 * frozen + activations
