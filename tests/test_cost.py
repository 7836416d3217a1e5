"""The memory and FLOPs of an encoding, against what a real model does."""

import pytest
import torch

from helpers import settings_of
from hrope.evaluation.cost import flops_per_token, training_bytes
from hrope.model.graft import build_model
from hrope.training.hardware import choose_hardware, micro_batch_size
from mock_gpu import mock_gpu


def kept_bytes(settings):
    model, kept = build_model(settings, 64, {}), {}
    tokens, coords = torch.zeros(1, settings.context).long(), torch.arange(settings.context)[None, :, None]

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, keep):
        model.hidden(tokens, coords.expand(-1, -1, 3))
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize("name", ["rope", "cope", "fox", "fire", "path", "pope", "rnope", "rope block=llama"])
def test_the_estimate_is_near_what_a_longer_window_keeps(name):
    model = settings_of(*f"model={name}".split(), "scale=quick", "model.context=700").model
    estimate = training_bytes(model, 64, 1, "32-true") - training_bytes(model, 64, 0, "32-true")
    assert 0.85 < estimate / kept_bytes(model) < 1.45  # it allows for a second copy of the weights in half precision


def test_flops_count_an_encodings_own_products():
    models = (settings_of(f"model={name}").model.model_copy(update={"layers": 2}) for name in ("rope", "pope", "cope"))
    rope, pope, cope = (flops_per_token(model, 100) for model in models)
    assert pope - rope == pytest.approx(3 * 2 * 2 * 1024 * 512)  # its queries and keys are twice as wide
    assert cope - rope == pytest.approx(3 * 2 * 2 * 64 * 512)  # each query meets a table of 64 rows


def test_the_micro_batch_follows_the_encoding_and_the_memory():
    sizes = {}
    for name, memory in (("rope", 24e9), ("cope", 24e9), ("cope", 80e9)):
        with mock_gpu("cuda", memory=memory):
            settings = settings_of(f"model={name}")
            sizes[name, memory] = micro_batch_size(settings, choose_hardware(settings), 50_257)
    assert list(sizes.values()) == [16, 4, 16]
