"""The vocabulary head and its cross-entropy, a chunk of tokens at a time, so that full logits never exist."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hrope.model.kernels import add_weight_gradient, is_cpu_bfloat16, product

_CPU_CHUNK, _GPU_CHUNK = 512, 4096
_CACHED_ROWS = 64
_ALIGNMENT = 64  # tensor cores want the vocabulary to be a multiple of this

Gradients = tuple[Tensor, Tensor | None]  # for the hidden states, and for the head's weight unless it is frozen
_Step = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]


def chunked_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
    """The summed loss of hidden [tokens, width] under weight [vocab, width]. Negative targets do not count."""
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _HeadAndLoss.apply(hidden, weight, targets, compiled)
    return token_losses(hidden, weight, targets).sum()


def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The loss of each token, without gradients."""
    return _through_head(hidden.detach(), weight.detach(), targets, None, False)


class _HeadAndLoss(torch.autograd.Function):
    """The head and loss as one operation. The loss is a sum, so each chunk's gradients are computed with its logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool) -> Tensor:
        gradients = torch.empty_like(hidden), torch.zeros_like(weight) if weight.requires_grad else None
        losses = _through_head(hidden, weight, targets, gradients, compiled)
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        for_hidden, for_weight = ctx.saved_tensors
        return for_hidden * upstream, None if for_weight is None else for_weight * upstream, None, None


def _through_head(
    hidden: Tensor, weight: Tensor, targets: Tensor, gradients: Gradients | None, compiled: bool
) -> Tensor:
    device, vocab = hidden.device.type, len(weight)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    in_place = dtype.itemsize >= 4 and not compiled
    head = weight.to(dtype)
    if in_place or is_cpu_bfloat16(head):
        softmax_step: _Step = _step_in_place if in_place else _step_in_blocks
    else:
        head = functional.pad(head, (0, 0, 0, -vocab % _ALIGNMENT))
        softmax_step = _compiled_step() if compiled else _step
    size = _CPU_CHUNK if device == "cpu" else _GPU_CHUNK
    buffer = head.new_empty(min(size, len(hidden)), len(head))
    losses = []
    with torch.autocast(device, enabled=False):
        for start in range(0, len(hidden), size):
            rows, wanted = hidden[start : start + size].to(dtype), targets[start : start + size, None]
            logits = product(rows, head, buffer[: len(rows)])
            counted = wanted >= 0
            if gradients is None:
                loss = _loss_alone(logits[:, :vocab], wanted)
            else:
                loss, for_logits = softmax_step(logits, wanted, vocab)
                gradients[0][start : start + size] = product(for_logits, head.T) * counted
                if gradients[1] is not None and in_place:
                    add_weight_gradient(gradients[1], rows * counted, for_logits)
                elif gradients[1] is not None:
                    gradients[1].add_((for_logits.T @ (rows * counted))[:vocab])
                del for_logits
            losses.append((loss * counted).squeeze(1))
            del logits  # before the next chunk's exist
    return torch.cat(losses)


def _reused(logits: Tensor) -> Tensor | None:
    """Where a softmax may write its result. Only the CPU's kernel is known to take its own input for that."""
    return logits if logits.is_cpu else None


def _loss_alone(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. Logits in full precision may be overwritten."""
    wide = logits if logits.itemsize >= 4 else logits.float()
    return -torch.log_softmax(wide, dim=1, out=_reused(wide)).gather(1, targets.clamp(min=0))


def _step_in_place(logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient for the logits, which it may overwrite."""
    targets = targets.clamp(min=0)
    # Read off the largest probability, which cannot underflow as the target's can.
    below_top = logits.amax(dim=1, keepdim=True) - logits.gather(1, targets)
    probabilities = torch.softmax(logits, dim=1, out=_reused(logits))
    loss = below_top - probabilities.amax(dim=1, keepdim=True).log()
    return loss, probabilities.scatter_add_(1, targets, torch.full_like(loss, -1))


def _step_in_blocks(logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Each row's loss and gradient for bfloat16 logits on a CPU, through float32 copies that fit its cache."""
    losses = []
    for rows, wanted in zip(logits.split(_CACHED_ROWS), targets.split(_CACHED_ROWS), strict=True):
        loss, gradient = _step_in_place(rows.float(), wanted, vocab)
        rows.copy_(gradient)
        losses.append(loss)
    return torch.cat(losses), logits


def _step(logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Each row's loss and gradient for half-precision logits, in float32. Their padding gets no probability."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    log_probabilities = logits.float().masked_fill(columns >= vocab, -math.inf).log_softmax(dim=1)
    loss = -log_probabilities.gather(1, targets.clamp(min=0))
    return loss, (log_probabilities.exp() - (columns == targets).float()).to(logits.dtype)


@cache
def _compiled_step() -> _Step:
    return torch.compile(_step, fullgraph=True, dynamic=False)
