"""Step through a transformers decoder one layer at a time."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# By model_type: the attribute that holds the layers, and a layer's attention module.
FAMILIES = {
    "llama": ("layers", "self_attn"),
    "qwen2": ("layers", "self_attn"),
    "gpt_neox": ("layers", "attention"),
    "gpt2": ("h", "attn"),
}


@torch.no_grad()
def walk(model: Any, tokens: Tensor, positions: Tensor, cache: Any = None) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The embeddings, then each layer's output with its attention weights. tokens, positions: [batch, time]

    transformers would keep every layer's weights, and would return the last state only after the
    final norm. So it only prepares each layer's arguments here, and we call the layers.
    """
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
        weights: list[Tensor] = []
        with getattr(layer, attention_name).register_forward_hook(partial(_keep_weights, weights)):
            state = layer(state, *arguments, **keywords)
        yield state, weights.pop()


@torch.no_grad()
def queries_and_keys(model: Any, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The rotated queries and keys [layers, heads, time, head_dim] of one text, with the queries scaled."""
    from transformers import AttentionInterface

    kept = []

    def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
        kept.append((query := query * (options.get("scaling") or query.shape[-1] ** -0.5), key))
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=1).transpose(1, 2), None

    AttentionInterface.register("hrope_keeping", attend)
    model.set_attn_implementation("hrope_keeping")
    try:
        model.base_model(tokens, position_ids=positions, use_cache=False)
    finally:
        model.set_attn_implementation("eager")
    queries, keys = zip(*kept, strict=True)
    kept.clear()  # transformers holds on to `attend`
    return torch.cat(queries), torch.cat(keys)


def _cache_arguments(model: Any, cache: Any) -> dict[str, Any]:
    """The arguments that pass a KV cache. Its name depends on the model and on the release of transformers."""
    if cache is None:
        return {"use_cache": False}
    name = "cache" if "cache" in inspect.signature(model.base_model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


def _keep_weights(weights: list[Tensor], _module: Any, _inputs: Any, outputs: tuple[Tensor, Tensor]) -> None:
    weights.append(outputs[1])
