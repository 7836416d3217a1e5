"""The linear layer and causal attention, in the forms that are fastest on a CPU. Other devices get the plain ones."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_ROWS = 32  # oneDNN compiles a kernel for each shape, so rows are padded to a multiple of this
_SMALL_WEIGHT = 2**22
_QUERY_BLOCK, _KEY_BLOCK = 128, 512
_CPU_HALF = torch.bfloat16


def _is_amd_with_avx512() -> bool:
    """On such a CPU, torch's default library (MKL) has half the speed of oneDNN, which torch also ships."""
    info = Path("/proc/cpuinfo")
    amd = info.exists() and "AuthenticAMD" in info.read_text()
    return amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


# torch's public way to oneDNN, `to_mkldnn`, copies both operands and the result of every product. A torch that
# lacks this operator gets plain products.
PREFER_ONEDNN = _is_amd_with_avx512() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


def is_cpu_bfloat16(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == _CPU_HALF


def _suits_onednn(x: Tensor) -> bool:
    return PREFER_ONEDNN and _is_eager_cpu(x) and x.dtype == torch.float32 and math.prod(x.shape[:-1]) >= _ROWS


def product(x: Tensor, weight: Tensor, buffer: Tensor | None = None) -> Tensor:
    """x @ weight.T, where no gradient is needed. It may be written to `buffer`."""
    if not _suits_onednn(x):
        return torch.matmul(x, weight.T, out=buffer)
    rows = x.flatten(0, -2)
    padded = functional.pad(rows, (0, 0, 0, -len(rows) % _ROWS)) if len(rows) % _ROWS else rows
    result = torch.ops.mkldnn._linear_pointwise(padded, weight, None, "none", [], "")
    return result[: len(rows)].unflatten(0, x.shape[:-1])


def _weight_gradient(x: Tensor, upstream: Tensor) -> Tensor:
    """upstream.T @ x. oneDNN copies a transposed first operand, so that is the smaller one."""
    inputs, outputs = x.flatten(0, -2).T, upstream.flatten(0, -2).contiguous().T
    return product(outputs, inputs) if len(outputs) <= len(inputs) else product(inputs, outputs).T


def add_weight_gradient(total: Tensor, x: Tensor, upstream: Tensor) -> None:
    """total += upstream.T @ x, with no second tensor of that size if it is large."""
    if _suits_onednn(x) and total.numel() <= _SMALL_WEIGHT:
        total.add_(_weight_gradient(x, upstream))
    else:
        total.addmm_(upstream.T, x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return product(upstream, weight.T), _weight_gradient(x, upstream)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # Gradients of a model in eval mode are a user's own, who may want any part of autograd.
        if _suits_onednn(x) and (self.training or not torch.is_grad_enabled()):
            return _Product.apply(x, self.weight)
        return super().forward(x)


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """Causal attention for tensors [batch, heads, time, channels]. A `bias` must hold the causal mask too."""
    time, is_half = queries.shape[2], is_cpu_bfloat16(values)
    if time > _KEY_BLOCK or not (is_half or (_is_eager_cpu(queries) and time > _QUERY_BLOCK)):
        return _fused(queries, keys, values, bias, scale)
    # The CPU kernel skips masked keys only in whole blocks, so in a short window it would skip none. Plain products
    # are faster than it in bfloat16, and wherever it would pad the values or has no gradient for the bias.
    bias = values.new_full((time, time), -math.inf).triu(1) if bias is None else bias.to(values.dtype)
    is_plain = is_half or bias.requires_grad or keys.shape[-1] != values.shape[-1]
    attend, size = _by_products if is_plain else _fused, _QUERY_BLOCK * (2 if is_half else 1)
    parts = []
    for number, (block, rows) in enumerate(zip(queries.split(size, dim=2), bias.split(size, dim=-2), strict=True)):
        stop = size * (number + 1)
        parts.append(attend(block, keys[:, :, :stop], values[:, :, :stop], rows[..., :stop], scale).transpose(1, 2))
    return torch.cat(parts, dim=1).transpose(1, 2)


def _fused(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    """torch's kernels need equal widths, so the narrower of the keys and values are padded with zeros."""
    width = max(keys.shape[-1], values.shape[-1])
    q, k, v = (
        x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1])) for x in (queries, keys, values)
    )
    mask = None if bias is None else bias.to(q.dtype)
    read = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=bias is None, scale=scale)
    return read if width == values.shape[-1] else read[..., : values.shape[-1]]


def _by_products(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
    return ((queries * scale) @ keys.mT + bias).softmax(-1) @ values


class _SquaredRelu(torch.autograd.Function):
    """The square of ReLU, with its own gradient. Autograd would make three more passes over the activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := functional.relu(x))
        return positive * positive

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return torch.addcmul(upstream.new_zeros(()), upstream, ctx.saved_tensors[0], value=2)


def squared_relu(x: Tensor, training: bool) -> Tensor:
    return _SquaredRelu.apply(x) if training and _is_eager_cpu(x) else functional.relu(x).square()
