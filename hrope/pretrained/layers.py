"""Step through a transformers decoder one layer at a time."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hrope.model.attention import Logits
from hrope.model.base_models import import_transformers

# By model_type: the attribute that holds the layers, and a layer's attention module.
FAMILIES = {
    "llama": ("layers", "self_attn"),
    "qwen2": ("layers", "self_attn"),
    "gpt_neox": ("layers", "attention"),
    "gpt2": ("h", "attn"),
}


ATTENTION = "hrope_logits"  # the name under which transformers knows `_attention`


def _attention(
    _module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, **options: Any
) -> tuple[Tensor, Logits]:
    """Give the logits where transformers expects the weights, which may have underflowed."""
    keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], dim=1) for part in (keys, values))
    queries = queries * (options.get("scaling") or queries.shape[-1] ** -0.5)
    read = scaled_dot_product_attention(queries, keys, values, mask, scale=1)
    return read.transpose(1, 2), Logits(queries, keys, mask)


@torch.no_grad()
def walk(model: Any, tokens: Tensor, positions: Tensor, cache: Any = None) -> Iterator[tuple[Tensor, Logits | None]]:
    """The embeddings, then each layer's output with its attention logits. tokens, positions: [batch, time]

    transformers would keep every layer's weights, and would return the last state only after the
    final norm. So it only prepares each layer's arguments here, and we call the layers.
    """
    import_transformers().AttentionInterface.register(ATTENTION, _attention)
    layers_name, attention_name = FAMILIES[model.config.model_type]
    layers = getattr(model.base_model, layers_name)
    calls = []

    def record(layer: Any, state: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        calls.append((layer, state, arguments, keywords))
        return state

    # Without a mask, transformers takes a jump in the positions for the start of another packed sequence.
    mask = tokens.new_ones(len(tokens), tokens.shape[1] + (0 if cache is None else cache.get_seq_length()))
    try:
        for layer in layers:
            layer.forward = partial(record, layer)
        model.base_model(tokens, attention_mask=mask, position_ids=positions, **_cache_arguments(model, cache))
    finally:
        for layer in layers:
            del layer.forward

    state = calls[0][1]
    yield state, None
    for layer, _, arguments, keywords in calls:
        logits: list[Logits] = []
        model.set_attn_implementation(ATTENTION)
        try:
            with getattr(layer, attention_name).register_forward_hook(partial(_keep_logits, logits)):
                state = layer(state, *arguments, **keywords)
        finally:
            model.set_attn_implementation("eager")
        yield state, logits.pop()


def _cache_arguments(model: Any, cache: Any) -> dict[str, Any]:
    """The arguments that pass a KV cache. Its name depends on the model and on the release of transformers."""
    if cache is None:
        return {"use_cache": False}
    name = "cache" if "cache" in inspect.signature(model.base_model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def _keep_logits(logits: list[Logits], _module: Any, _inputs: Any, outputs: tuple[Tensor, Logits]) -> None:
    logits.append(outputs[1])
