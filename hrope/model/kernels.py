"""Fast paths on a CPU: float32 products through oneDNN on AMD processors, and the squared ReLU's gradient.

`nn.Linear` and autograd are the references.
"""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_ROWS = 32  # oneDNN compiles a kernel for each shape, so rows are padded to a multiple of this
_SMALL_WEIGHT = 2**22
_CPU_HALF = torch.bfloat16
_CPU_INFO = Path("/proc/cpuinfo")

# On an AMD processor with AVX-512, torch's default library (MKL) has half the speed of oneDNN, which torch also ships.
# The public way to oneDNN, `to_mkldnn`, copies both operands and the result of every product, so we call an operator
# of torch's compiler. A torch that lacks this operator gets plain products.
PREFER_ONEDNN = (
    _CPU_INFO.exists()
    and "AuthenticAMD" in _CPU_INFO.read_text()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `x` is on a CPU, with neither the compiler nor autocast at work."""
    return x.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu")


def is_cpu_bfloat16(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == _CPU_HALF


def _suits_onednn(x: Tensor) -> bool:
    return PREFER_ONEDNN and is_eager_cpu(x) and x.dtype == torch.float32 and math.prod(x.shape[:-1]) >= _ROWS


def product(x: Tensor, weight: Tensor, buffer: Tensor | None = None) -> Tensor:
    """Return x @ weight.T, where no gradient is needed. The result may be written to `buffer`."""
    if not _suits_onednn(x):
        return torch.matmul(x, weight.T, out=buffer)
    rows = x.flatten(0, -2)
    missing = -len(rows) % _ROWS
    padded = functional.pad(rows, (0, 0, 0, missing)) if missing else rows
    result = torch.ops.mkldnn._linear_pointwise(padded, weight, None, "none", [], "")
    return result[: len(rows)].unflatten(0, x.shape[:-1])


def _weight_gradient(x: Tensor, upstream: Tensor) -> Tensor:
    """Return upstream.T @ x. oneDNN copies a transposed first operand, so the smaller operand goes first."""
    inputs = x.flatten(0, -2).T
    outputs = upstream.flatten(0, -2).contiguous().T
    return product(outputs, inputs) if len(outputs) <= len(inputs) else product(inputs, outputs).T


def add_weight_gradient(total: Tensor, x: Tensor, upstream: Tensor) -> None:
    """Add upstream.T @ x to `total`. A large `total` gets no second tensor of its size."""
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
    """A linear layer without a bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        # The gradients of a model in eval mode are for a user, who may want any part of autograd.
        if _suits_onednn(x) and (self.training or not torch.is_grad_enabled()):
            return _Product.apply(x, self.weight)
        return super().forward(x)


class _SquaredRelu(torch.autograd.Function):
    """The gradient takes two passes over memory, where autograd takes four."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return (upstream * ctx.saved_tensors[0]).mul_(2)


class SquaredRelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.is_cpu and not torch.compiler.is_compiling():
            return _SquaredRelu.apply(x)
        return x.relu().square()
