"""Save and load a model's weights, as safetensors files that know their step and their run."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from hrope.core.errors import HropeError
from hrope.core.files import atomic_write
from hrope.model.capture import log_attention_by_layer
from hrope.model.decoder import Decoder
from hrope.runs.integrity import BLANK_CHECKSUM, check_weights, weights_metadata, with_checksum

_SAMPLE_LENGTH = 64
_TOLERANCE, _LOOSE_TOLERANCE = 0.001, 0.01  # relative. The latter leaves room for TF32, and for a graft's rounding
CHANGED_MODEL_ADVICE = (
    "Only a model's parameters and persistent buffers are saved: not hooks, replaced layers, patched code or edited "
    "batches. Make that change through the model's settings, an encoding or a label rule."
)


def save_weights(
    weights: dict[str, Tensor], path: Path, step: int, run: str | None = None, sample: Sequence[float] = ()
) -> None:
    """`run` is the run's identity, and `sample` the `sample_output` of the model that had these weights."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
    metadata = {"step": str(step), "sha256": BLANK_CHECKSUM, "run": run, "sample": sample and json.dumps(sample)}
    content = safetensors.torch.save(tensors, metadata={key: str(value) for key, value in metadata.items() if value})
    with atomic_write(path) as file:
        file.write(with_checksum(content))


def weights_step(path: Path) -> int:
    """The step at which the weights were saved."""
    return int(weights_metadata(path)["step"])


def read_weights(path: Path) -> dict[str, Tensor]:
    check_weights(path)
    return safetensors.torch.load_file(path)


def load_weights(model: nn.Module, tensors: dict[str, Tensor], origin: Path) -> None:
    try:
        model.load_state_dict(tensors, strict=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise HropeError(
            f"The weights in {origin} do not fit this model ({cause}). They need the same layers, width, "
            "vocabulary and position encoding."
        ) from error


def _sample_input(model: Decoder, length: int) -> tuple[Tensor, Tensor]:
    position = torch.arange(length, device=model.head.device)
    coarse = position * _SAMPLE_LENGTH // max(length, _SAMPLE_LENGTH)  # so that a long window has no more segments
    columns = {"token": position, "sentence": coarse // 4}
    coords = torch.stack([columns.get(axis, coarse // 16) for axis in model.settings.axes], dim=-1)
    return (position * 31 % model.vocab_size)[None], coords[None]


@torch.no_grad()
def _sample_parts(model: Decoder) -> tuple[Tensor, Tensor]:
    """Some final hidden states for a short window, and each layer's log attention from the end of a whole one."""
    modes, context = {module: module.training for module in model.modules()}, model.settings.context
    model.eval()
    hidden = model.hidden(*_sample_input(model, min(_SAMPLE_LENGTH, context)))[0, -4:, :16]
    keys = context - np.geomspace(1, context, 16).round().astype(int)
    layers = log_attention_by_layer(model, *_sample_input(model, context))
    attention = torch.cat([layer[0, :, -1, keys].clamp(min=-30).mean(dim=0) for layer in layers])
    for module, mode in modes.items():
        module.training = mode
    return hidden.flatten(), attention


def sample_output(model: Decoder) -> list[float]:
    """What a model computes for a fixed input. It shows whether other code computes the same."""
    return torch.cat(_sample_parts(model)).tolist()


def check_sample(model: Decoder, sample: Sequence[float], origin: Path, is_exact: bool) -> None:
    """Refuse a model that does not compute what the trained one did. Format 3 has only the hidden states."""
    parts, tolerance = _sample_parts(model), _TOLERANCE if is_exact else _LOOSE_TOLERANCE
    recorded = torch.tensor(sample).tensor_split([len(parts[0])])
    if any(
        len(then) and (now - then).norm() > tolerance * then.norm() for now, then in zip(parts, recorded, strict=True)
    ):
        raise HropeError(
            f"With the weights in {origin}, the model does not give the outputs that it gave in training. If the code "
            "of hrope or of a library has changed since, restore it, or train a new run with tag=<name>. "
            + CHANGED_MODEL_ADVICE
        )


def load_trained(model: Decoder, path: Path, trained_on: str) -> None:
    """Load a run's own weights into `model`, and check its outputs. `trained_on` is the name of a device."""
    load_weights(model, read_weights(path), path)
    if recorded := weights_metadata(path).get("sample"):
        check_sample(model, json.loads(recorded), path, is_exact=trained_on == "cpu" and not model.settings.graft)
