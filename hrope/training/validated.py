"""Keep the weights that a validation measured, and check that they alone reproduce its loss.

A callback can swap in other weights for a validation, as weight averaging does. Those are the ones to save.
It can also change the model in ways that no weights file holds, and then every later measurement would be wrong.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hrope.core.errors import HropeError
from hrope.model.build import build_model
from hrope.runs.weights import CHANGED_MODEL_ADVICE, sample_output
from hrope.training.module import LanguageModel

_TOLERANCE = 1e-4  # nats a token, between two passes with the same kernels


@dataclass(frozen=True)
class Weights:
    """A model's weights at one step, as a weights file will hold them."""

    tensors: dict[str, Tensor]
    step: int
    sample: tuple[float, ...] = ()  # the model's `sample_output`


def weights_in(checkpoint: dict[str, Any]) -> Weights:
    tensors = {name.removeprefix("model."): weight for name, weight in checkpoint["state_dict"].items()}
    return Weights(tensors, checkpoint["step"], tuple(checkpoint.get("sample", ())))


def copy_weights(module: LanguageModel) -> Weights:
    tensors = {name: weight.to("cpu", copy=True) for name, weight in module.model.state_dict().items()}
    return Weights(tensors, module.global_step, tuple(sample_output(module.model)))


def check_reproducible(module: LanguageModel, weights: Weights, suspects: str) -> None:
    """Repeat the last validation with a newly built model that has `weights`. Every rank must call this."""
    trained, trainer = module.model, module.trainer
    model = build_model(trained.settings, trained.vocab_size, trained.auto_bases, module.plan.seed)
    try:
        model.load_state_dict(weights.tensors)
    except RuntimeError as error:
        raise _changed(suspects, f"its weights no longer fit it: {' '.join(str(error).split())[:200]}") from error
    model.to(module.device).eval()
    sums = module.no_sums()
    for batch in islice(trainer.datamodule.val_dataloader(), int(trainer.num_val_batches[0])):  # type: ignore[attr-defined]
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            sums[0] += model.loss(*(tensor.to(module.device) for tensor in batch[:3]))
        sums[1] += (batch.targets >= 0).sum()
    total, count = module.over_ranks(sums)
    recorded = module.last_validation["val_loss"]
    if not abs(total / count - recorded) <= _TOLERANCE:
        raise _changed(suspects, f"its validation loss is {recorded:.4f}, but reloaded it is {total / count:.4f}")


def _changed(suspects: str, evidence: str) -> HropeError:
    return HropeError(f"The run has stopped, because {suspects} changed the model: {evidence}. {CHANGED_MODEL_ADVICE}")
