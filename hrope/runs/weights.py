"""Save and load a model's weights, with a sample of the model's output that shows whether later code agrees."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hrope.core.errors import HropeError, one_line
from hrope.core.files import atomic_write
from hrope.model.capture import log_attention_by_layer
from hrope.model.transformer import Transformer
from hrope.runs.folder import BLANK_CHECKSUM, RunFolder

_SAMPLE_LENGTH = 64
_TOLERANCE = 0.001  # of the sample, relative to its norm
_LOOSE_TOLERANCE = 0.01  # leaves room for TF32, and for a graft's rounding
CHANGED_MODEL_ADVICE = (
    "Only a model's parameters and persistent buffers are saved: not hooks, replaced layers, patched code or edited "
    "batches. Make that change through the model's settings, an encoding or a label rule."
)


class Weights(NamedTuple):
    """A model's weights at one step."""

    tensors: dict[str, Tensor]
    step: int
    sample: Sequence[float] = ()  # the model's `sample_output`, if that is known

    def save(self, path: Path, run: str | None = None) -> None:
        """Write a safetensors file whose header holds the SHA-256 of the whole file. `run` is the run's identity."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        metadata = {"step": str(self.step), "sha256": BLANK_CHECKSUM}
        if run:
            metadata["run"] = run
        if self.sample:
            metadata["sample"] = json.dumps(self.sample)
        content = safetensors.torch.save(tensors, metadata)
        with atomic_write(path) as file:
            file.write(content.replace(BLANK_CHECKSUM.encode(), hashlib.sha256(content).hexdigest().encode(), 1))

    def load_into(self, model: Transformer, origin: Path, is_exact: bool = False) -> None:
        """Refuse a model that these weights do not fit, or that does not give their sample. `origin` is their file."""
        try:
            model.load_state_dict(self.tensors)
        except RuntimeError as error:
            raise HropeError(
                f"The weights in {origin} do not fit this model ({one_line(error)}). They need the same layers, width, "
                "vocabulary and position encoding."
            ) from error
        if not self.sample:
            return
        parts = _sample_parts(model)
        tolerance = _TOLERANCE if is_exact else _LOOSE_TOLERANCE
        for found, recorded in zip(parts, torch.tensor(self.sample).tensor_split([len(parts[0])]), strict=True):
            # A sample of format 3 has only the first part.
            if len(recorded) and (found - recorded).norm() > tolerance * recorded.norm():
                raise HropeError(
                    f"With the weights in {origin}, the model does not give the outputs that it gave in training. If "
                    "the code of hrope or of a library has changed since, restore it, or train a new run with "
                    f"tag=<name>. {CHANGED_MODEL_ADVICE}"
                )


def read_weights(path: Path) -> Weights:
    """Read a weights file, once it has proved to be whole."""
    metadata = RunFolder.holding(path).check_weights(path)
    return Weights(safetensors.torch.load_file(path), metadata["step"], json.loads(metadata.get("sample", "[]")))


def sample_output(model: Transformer) -> list[float]:
    """Return what a model computes for a fixed input."""
    return torch.cat(_sample_parts(model)).tolist()


@torch.no_grad()
def _sample_parts(model: Transformer) -> tuple[Tensor, Tensor]:
    """Return some final hidden states of a short window, and some log attention of a whole window's last token."""
    modes = {module: module.training for module in model.modules()}
    context = model.settings.context
    model.eval()
    hidden = model.hidden(*_sample_input(model, min(_SAMPLE_LENGTH, context)))[0, -4:, :16]
    keys = context - np.geomspace(1, context, 16).round().astype(int)
    layers = log_attention_by_layer(model, *_sample_input(model, context))
    attention = torch.cat([layer[0, :, -1, keys].clamp(min=-30).mean(dim=0) for layer in layers])
    for module, mode in modes.items():
        module.training = mode
    return hidden.flatten(), attention


def _sample_input(model: Transformer, length: int) -> tuple[Tensor, Tensor]:
    """Return made-up tokens [1, length] and their coordinates [1, length, axes]."""
    position = torch.arange(length, device=model.head.device)
    coarse = position * _SAMPLE_LENGTH // max(length, _SAMPLE_LENGTH)  # so that a long window has no more segments
    columns = {"token": position, "sentence": coarse // 4}
    coords = torch.stack([columns.get(axis, coarse // 16) for axis in model.settings.axes], dim=-1)
    return (position * 31 % model.vocab_size)[None], coords[None]
