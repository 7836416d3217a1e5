"""Small functions that several of the built-in encodings need."""

import torch
from torch import Tensor


def check_setting(name: str, value: float, low: float, high: float, whole: bool = False) -> None:
    """Refuse a hyperparameter that is not a number from `low` to `high`."""
    types = (int,) if whole else (int, float)
    if type(value) not in types or not low <= value <= high:
        kind = "whole number" if whole else "number"
        raise ValueError(f"{name}={value} should be a {kind} from {low:g} to {high:g}")


def widened(tensor: Tensor) -> Tensor:
    """Convert half precision and integers to float32. float64 stays as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def causal_distance(position: Tensor) -> Tensor:
    """Return how far each key lies before each query, [batch, time, time]. A later key gets 0."""
    return widened(position[:, :, None] - position[:, None, :]).clamp(min=0)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """Return each head's entry of `table` [heads, entries] for `index` [batch, time, time], as an attention bias."""
    rows = table[None, :, None].expand(len(index), -1, index.shape[1], -1)
    return rows.gather(-1, index[:, None].expand(-1, len(table), -1, -1))


def index_in_segment(labels: Tensor) -> Tensor:
    """Count the tokens since the label [batch, time] last changed. A window's first token begins a segment."""
    segment = (labels.diff(prepend=labels[:, :1]) != 0).cumsum(-1)
    return torch.arange(labels.shape[1], device=labels.device) - torch.searchsorted(segment, segment)
