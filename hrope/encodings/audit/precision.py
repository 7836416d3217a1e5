"""Run code that was written for float32 in float64, to tell a rounding error from a small leak."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64)
_WIDER[torch.complex64] = torch.complex128


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class _Float64(TorchFunctionMode):
    """Widens every tensor and dtype that torch is given, and reports float32, so that the code takes its usual path."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        result = func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})
        return torch.float32 if result is torch.float64 else result


@contextmanager
def in_float64() -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64():
            yield
    finally:
        torch.set_default_dtype(default)
