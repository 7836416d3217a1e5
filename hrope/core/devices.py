"""Which devices this machine has, and which of them a setting means."""

import torch

from hrope.core.errors import HropeError


def cuda_devices() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def choose_device(asked: str, key: str) -> str:
    """The device that the setting `key=asked` means. "auto" is CUDA, else Apple's GPU, else the CPU."""
    gpus = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()
    choices = {name: name for name in (*gpus, "cpu", *cuda_devices())}
    best = {"auto": next(iter(choices))} | ({"gpu": gpus[0]} if gpus else {})
    if asked not in best | choices:
        raise HropeError(f"{key}={asked} is not available here. Choices: auto, {', '.join(choices)}.")
    return (best | choices)[asked]


def widest_float(device: torch.device | str) -> torch.dtype:
    """float64, except on Apple's GPU, which does not have it."""
    return torch.float32 if torch.device(device).type == "mps" else torch.float64
