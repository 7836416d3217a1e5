"""Weights as safetensors files that know their step."""

from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor, nn

from hrope.core.errors import HropeError
from hrope.core.files import atomic_write


def save_weights(weights: dict[str, Tensor], path: Path, step: int) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, metadata={"step": str(step)}))


def weights_step(path: Path) -> int:
    """The step at which the weights were saved. Reading it also shows whether the file is whole."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return int(file.metadata()["step"])
    except (OSError, safetensors.SafetensorError, KeyError, TypeError) as error:
        raise HropeError(
            f"{path} is missing or damaged ({error}). Restore it from a copy; for last.safetensors, "
            "running the training command again also does."
        ) from error


def read_weights(path: Path) -> dict[str, Tensor]:
    weights_step(path)
    return safetensors.torch.load_file(path)


def load_weights(model: nn.Module, tensors: dict[str, Tensor], origin: Path) -> None:
    try:
        model.load_state_dict(tensors, strict=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise HropeError(
            f"The weights in {origin} do not fit this model ({cause}). They need the same layers, width, "
            "vocabulary and position scheme."
        ) from error
