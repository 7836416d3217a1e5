"""Save and load a model's weights, as safetensors files that know their step and their run."""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from hrope.core.errors import HropeError
from hrope.core.files import atomic_write
from hrope.model.decoder import Decoder
from hrope.runs.integrity import BLANK_CHECKSUM, check_weights, weights_metadata, with_checksum

_SAMPLE_LENGTH = 64
_SAMPLE_TOLERANCE = 0.01  # relative; it leaves room for TF32 on a GPU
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


@torch.no_grad()
def sample_output(model: Decoder) -> list[float]:
    """Some final hidden states of a model in eval mode, for a fixed input. They show whether it computes the same."""
    position, device = torch.arange(min(_SAMPLE_LENGTH, model.settings.context)), model.head.device
    coords = torch.stack([position // {"token": 1, "sentence": 4}.get(axis, 16) for axis in model.settings.axes], -1)
    hidden = model.hidden((position * 31 % model.vocab_size)[None].to(device), coords[None].to(device))
    return hidden[0, -4:, :16].flatten().tolist()


def load_trained(model: Decoder, path: Path) -> None:
    """Load a run's own weights into `model`, and refuse them if it does not compute what the trained model did."""
    load_weights(model, read_weights(path), path)
    if recorded := weights_metadata(path).get("sample"):
        then, now = torch.tensor(json.loads(recorded)), torch.tensor(sample_output(model.eval()))
        if (now - then).norm() > _SAMPLE_TOLERANCE * then.norm():
            raise HropeError(
                f"With the weights in {path}, the model does not give the outputs that it gave in training. "
                + CHANGED_MODEL_ADVICE
            )
