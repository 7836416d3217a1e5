"""The vocabulary head and its cross-entropy, a chunk of tokens at a time, so that full logits never exist.

The reference is `cross_entropy(hidden @ weight.T, targets, reduction="sum")`.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hrope.model.kernels import add_weight_gradient, is_cpu_bfloat16, product

_CPU_CHUNK = 512
_GPU_CHUNK = 4096
_CACHED_ROWS = 64  # the float32 logits of this many tokens fit a CPU's cache
_ALIGNMENT = 64  # tensor cores want the vocabulary to be a multiple of this


def chunked_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
    """Return the summed loss of hidden [tokens, width] under weight [vocab, width]. Negative targets do not count."""
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _HeadAndLoss.apply(hidden, weight, targets, compiled)
    return _token_losses(hidden, weight, targets).sum()


@torch.no_grad()
def next_token_losses(hidden: Tensor, head: Tensor, tokens: Tensor) -> Tensor:
    """Return the losses [..., time - 1] of all tokens but the first, from the final states of all but the last."""
    targets = tokens[..., 1:]
    return _token_losses(hidden.flatten(0, -2), head, targets.flatten()).view(targets.shape)


class _HeadAndLoss(torch.autograd.Function):
    """The head and loss as one operation. The loss is a sum, so each chunk's gradients are computed with its logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool) -> Tensor:
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight) if weight.requires_grad else None
        losses = _token_losses(hidden, weight, targets, for_hidden, for_weight, compiled)
        ctx.save_for_backward(for_hidden, for_weight)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        for_hidden, for_weight = ctx.saved_tensors
        return for_hidden * upstream, None if for_weight is None else for_weight * upstream, None, None


def _token_losses(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    for_hidden: Tensor | None = None,
    for_weight: Tensor | None = None,
    compiled: bool = False,
) -> Tensor:
    """Return each token's loss. The gradients of their sum are written to `for_hidden` and added to `for_weight`."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    vocab = len(weight)
    head = weight.to(dtype)

    # Choose the step from a chunk's logits to its losses and their gradients.
    in_place = dtype.itemsize >= 4 and not compiled
    if in_place:
        step = _step_in_place
    elif is_cpu_bfloat16(head):
        step = _step_in_blocks
    else:
        head = functional.pad(head, (0, 0, 0, -vocab % _ALIGNMENT))
        step = _compiled_step() if compiled else _step

    size = _CPU_CHUNK if hidden.is_cpu else _GPU_CHUNK
    buffer = head.new_empty(min(size, len(hidden)), len(head))
    losses = []
    with torch.autocast(device, enabled=False):
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            rows = hidden[chunk].to(dtype)  # [size, width]
            counted = targets[chunk, None] >= 0
            wanted = targets[chunk, None] * counted
            logits = product(rows, head, buffer[: len(rows)])  # [size, vocab]
            if for_hidden is None:
                loss = _loss_alone(logits[:, :vocab], wanted)
            else:
                loss, for_logits = step(logits, wanted, vocab)
                for_hidden[chunk] = product(for_logits, head.T) * counted
                if for_weight is not None and in_place:
                    add_weight_gradient(for_weight, rows * counted, for_logits)
                elif for_weight is not None:
                    for_weight.add_((for_logits.T @ (rows * counted))[:vocab])
                del for_logits
            losses.append(loss * counted)
            del logits  # before those of the next chunk exist
    return torch.cat(losses).squeeze(1)


def _reused(logits: Tensor) -> Tensor | None:
    """Return where a softmax may write its result. Only the CPU's kernel is known to allow its own input."""
    return logits if logits.is_cpu else None


def _loss_alone(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's loss. Logits in full precision may be overwritten."""
    wide = logits if logits.itemsize >= 4 else logits.float()
    return -torch.log_softmax(wide, dim=1, out=_reused(wide)).gather(1, targets)


def _step(logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Return each row's loss and its gradient for the logits, computed in float32. Padding gets no probability."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    log_probabilities = logits.float().masked_fill(columns >= vocab, -math.inf).log_softmax(dim=1)
    loss = -log_probabilities.gather(1, targets)
    return loss, (log_probabilities.exp() - (columns == targets).float()).to(logits.dtype)


@cache
def _compiled_step() -> Callable:
    return torch.compile(_step, fullgraph=True, dynamic=False)


def _step_in_place(logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """`_step` for logits in full precision, which the gradient may overwrite."""
    # The loss is read off the largest probability, which cannot underflow as the target's can.
    below_top = logits.amax(dim=1, keepdim=True) - logits.gather(1, targets)
    probabilities = torch.softmax(logits, dim=1, out=_reused(logits))
    loss = below_top - probabilities.amax(dim=1, keepdim=True).log()
    return loss, probabilities.scatter_add_(1, targets, torch.full_like(loss, -1))


def _step_in_blocks(logits: Tensor, targets: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """`_step` for bfloat16 logits on a CPU, through float32 copies that fit its cache."""
    losses = []
    for rows, wanted in zip(logits.split(_CACHED_ROWS), targets.split(_CACHED_ROWS), strict=True):
        loss, gradient = _step_in_place(rows.float(), wanted, vocab)
        rows.copy_(gradient)
        losses.append(loss)
    return torch.cat(losses), logits
