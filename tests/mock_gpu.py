"""A mock for a CUDA or Apple GPU.

Every tensor really stays on the CPU, so the numbers are real. But one that was "moved" reports the GPU as its
device and is held to that device's rules. This checks no kernel and no compilation, and says nothing of speed.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ARITHMETIC = {"add", "sub", "mul", "div", "foreach_mul", "foreach_sub", "fused_adamw"}
_CROSS_DEVICES = {Tensor.copy_, Tensor.__setitem__, Tensor.data.__set__, torch._has_compatible_shallow_copy_type}


def _on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")  # marked on the storage, which views share


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


class _Rules(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.gpu = torch.device(kind, 0)
        self.operations = 0  # that ran on the GPU

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        tensors = _tensors_in([*arguments, *keywords.values()])
        if function in (Tensor.to, Tensor.cpu):
            return self._move(function, arguments, keywords)
        if function is not torch._C._nn._parse_to and str(keywords.get("device")) not in ("None", "meta"):
            wanted = torch.device(keywords["device"]).type != "cpu"
            return self._mark(function(*arguments, **keywords | {"device": "cpu"}), wanted)
        if function in _CROSS_DEVICES or not any(map(_on_gpu, tensors)):
            return function(*arguments, **keywords)
        if function == Tensor.device.__get__:
            return self.gpu
        if function == Tensor.is_cpu.__get__:
            return False
        self._check(function, arguments, keywords, tensors)
        self.operations += 1
        return self._mark(function(*arguments, **keywords), True)

    def _check(self, function, arguments, keywords, tensors):
        if function in (Tensor.numpy, Tensor.__array__):
            raise TypeError(f"a tensor on {self.gpu} cannot become a NumPy array")
        # A GPU tensor may be indexed from the CPU, and in plain arithmetic may meet a single number from there.
        takes_scalars = function.__name__.strip("_") in _ARITHMETIC
        operands = (
            arguments[:1] if function == Tensor.__getitem__ else [t for t in tensors if t.ndim or not takes_scalars]
        )
        if not all(map(_on_gpu, operands)) or keywords.get("generator"):
            raise RuntimeError(f"{function.__name__} mixes {self.gpu} and cpu")
        if function is torch.bincount and len(tensors) > 1 and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"a weighted bincount has no deterministic form on {self.gpu}")

    def _move(self, function, arguments, keywords):
        tensor, *target = arguments
        if function == Tensor.cpu:
            wanted, dtype = False, None
        elif target and isinstance(target[0], Tensor):
            wanted, dtype = _on_gpu(target[0]), target[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*target, **{k: v for k, v in keywords.items() if k != "copy"})
            wanted = _on_gpu(tensor) if device is None else device.type != "cpu"
        return self._mark(
            tensor.to(dtype or tensor.dtype, copy=keywords.get("copy") or wanted != _on_gpu(tensor)), wanted
        )

    def _mark(self, result, on_gpu):
        if not on_gpu:
            return result
        for tensor in _tensors_in(result):
            if self.gpu.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            tensor.untyped_storage().on_gpu = True
        return result


def _no_triton(*_, **__):
    def compiled(*_, **__):
        raise RuntimeError("Cannot find a working triton installation")

    return compiled


@contextmanager
def mock_gpu(kind, name="NVIDIA H100 80GB HBM3", capability=(9, 0), memory=80e9):
    """Make torch and Lightning find a "cuda" or "mps" device. It has no compiler, and its autocast is the CPU's."""
    answers = {
        "cuda": {
            "torch.cuda.is_available": True,
            "torch.cuda.device_count": 1,
            "torch.cuda.set_device": None,
            "torch.cuda.get_device_name": name,
            "torch.cuda.get_device_capability": capability,
            "torch.cuda.get_device_properties": SimpleNamespace(total_memory=memory),
            "torch.cuda.is_bf16_supported": capability[0] >= 8,
            "torch.cuda.is_current_stream_capturing": False,
            "torch.cuda.get_rng_state_all": [],
            "torch.cuda.set_rng_state_all": None,
        },
        "mps": {
            "torch.backends.mps.is_available": True,
            "pytorch_lightning.accelerators.MPSAccelerator.is_available": True,
            "lightning_fabric.accelerators.MPSAccelerator.is_available": True,
        },
    }[kind] | {"hrope.training.hardware.matmul_flops": 1e12}  # a product of a GPU's size would take a minute
    start, is_enabled, dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
    replacements = {target: lambda *_, answer=answer, **__: answer for target, answer in answers.items()} | {
        "torch.autocast.__init__": lambda self, device_type, *rest, **options: start(self, "cpu", *rest, **options),
        "torch.is_autocast_enabled": lambda *_: is_enabled("cpu"),
        "torch.get_autocast_dtype": lambda *_: dtype("cpu"),
        "torch.compile": _no_triton,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        yield stack.enter_context(_Rules(kind))
