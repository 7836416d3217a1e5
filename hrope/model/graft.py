"""A pretrained model whose heads each get a few more pairs of channels, or planes, which the new axes rotate.

The layers are transformers' own. They call `_attention` with their queries and keys, and it appends the new ones.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from data_modules.settings import TOKEN_COLUMN
from hrope.config import ModelSettings
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_seed
from hrope.encodings.interface import UNROTATED, Encoding, Rotation
from hrope.model.attention import Logits, Observer, causal_attention, for_each_head, mask_later_keys
from hrope.model.base_models import blank_language_model, import_transformers, load_language_model, pinned_options
from hrope.model.transformer import Transformer


def _attention(
    _module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Attention for a layer of transformers, whose caller passes `observer`, and any `new_planes` or `bias`.

    The inputs are [batch, heads, time, head_dim], and the result is [batch, time, heads, head_dim].
    """
    scale = options.get("scaling") or queries.shape[-1] ** -0.5
    keys = for_each_head(keys, queries.shape[1])
    values = for_each_head(values, queries.shape[1])
    if "new_planes" in options:
        new_queries, new_keys = options["new_planes"]
        queries = torch.cat((queries, new_queries), dim=-1)
        keys = torch.cat((keys, new_keys), dim=-1)
    queries = queries * scale
    bias = options.get("bias")
    if observer := options["observer"]:
        read = observer(Logits(queries, keys, bias), values)
    else:
        read = causal_attention(queries, keys, values, None if bias is None else mask_later_keys(bias), 1)
    if read is None:
        read = torch.zeros_like(values)
    return read.transpose(1, 2), None


def register_attention() -> str:
    """Make `_attention` known to transformers, and return the `attn_implementation` that selects it."""
    import_transformers().AttentionInterface.register("hrope", _attention)
    return "hrope"


class GraftedLayer(nn.Module):
    """One of the base's layers, with the projections of its input that give the new queries and keys."""

    def __init__(self, base: Any, settings: ModelSettings, seed: int) -> None:
        super().__init__()
        self.base = base
        self.heads = settings.heads
        self.queries, self.keys = (nn.Linear(settings.width, settings.heads * settings.rotary_dim) for _ in range(2))
        for weight in (self.queries.weight, self.queries.bias, self.keys.bias):  # so the model starts as its base
            nn.init.zeros_(weight)
        nn.init.normal_(self.keys.weight, std=settings.width**-0.5, generator=torch.Generator().manual_seed(seed))

    def forward(self, x: Tensor, own_rotation: Any, rotate: Rotation, observer: Observer | None) -> Tensor:
        normed = self.base.input_layernorm(x)
        new = [  # the new queries and keys, each [batch, heads, time, 2 * planes]
            rotate(part(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)) for part in (self.queries, self.keys)
        ]
        return self.base(x, position_embeddings=own_rotation, new_planes=new, observer=observer)


class Graft(Transformer):
    """A model with a pretrained base. Its `state_dict` holds only what is trained; the pinned base has the rest."""

    def __init__(self, *arguments: Any, base_config: dict[str, Any] | None = None) -> None:
        """With `base_config`, the base is left blank and is all trainable, so that a `state_dict` fills it."""
        self._base_config = base_config
        super().__init__(*arguments)

    def _build(self, positions: Encoding | nn.ModuleList, seed: int) -> None:
        graft = self.settings.graft
        assert graft and graft.shape and graft.start_token != "auto"
        self.start_token = graft.start_token
        is_neox = graft.shape.model_type == "gpt_neox"
        options: dict[str, Any] = {"attn_implementation": register_attention()}
        if is_neox:  # the other families have no such dropout
            options["hidden_dropout"] = 0.0
        if self._base_config:
            whole = blank_language_model(self._base_config | options)
        else:
            whole = load_language_model(graft.source, **options, **pinned_options(graft))
            whole.requires_grad_(graft.train_base)

        base = whole.base_model
        if not len(base.rotary_emb.inv_freq):
            raise HropeError(f"graft={graft.source} rotates no channel, so it has no rotary positions. Name another.")
        self.embedding = whole.get_input_embeddings()
        head = whole.get_output_embeddings().weight
        self.untied_head = None if head is self.embedding.weight else head
        self.own_rotary = base.rotary_emb
        self.positions = positions
        self.blocks = nn.ModuleList(
            GraftedLayer(layer, self.settings, derive_seed(seed, "graft", number))
            for number, layer in enumerate(base.layers)
        )
        self.final_norm = base.final_layer_norm if is_neox else base.norm
        self._frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        self.register_state_dict_post_hook(_drop_frozen)
        self.register_load_state_dict_pre_hook(_keep_frozen)
        self.train()  # transformers hands its modules over in eval mode

    @property
    def head(self) -> Tensor:
        return self.embedding.weight if self.untied_head is None else self.untied_head

    def residual_stream(
        self, tokens: Tensor, coords: Tensor, observer: Observer | None = None, *_: Any, **__: Any
    ) -> Iterator[Tensor]:
        """Both rotations follow from each token's own coordinates, so padding changes neither."""
        x = self.embedding(tokens)
        coords = coords[:, -tokens.shape[1] :]
        positions = coords[..., TOKEN_COLUMN] + self.start_length  # the base has its start token at position 0
        own_rotation = self.own_rotary(x, positions)
        rotate = self.encoding().rotation(self._named_coords(coords))
        yield x
        for block in self.blocks:
            x = self._run(block, x, own_rotation, rotate, observer)
            yield x

    def frequencies(self) -> dict[str, Tensor]:
        return super().frequencies() | {"token": self.own_rotary.inv_freq}

    def channel_axes(self, layer: int) -> list[str]:
        assert self.settings.graft and self.settings.graft.shape
        rotated = 2 * len(self.own_rotary.inv_freq)
        unrotated = self.settings.graft.shape.channels - rotated
        return ["token"] * rotated + [UNROTATED] * unrotated + (super().channel_axes(layer) or [])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast to half precision leaves out the base's rotary frequencies, as it does those of the new axes."""
        exact = dict(self.own_rotary.named_buffers())
        super()._apply(fn, recurse)
        for name, frequencies in exact.items():
            converted = self.own_rotary.get_buffer(name)
            if converted.itemsize < 4:
                setattr(self.own_rotary, name, frequencies.to(converted.device))
        return self


def _drop_frozen(model: Graft, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    for name in model._frozen:
        del state[prefix + name]


def _keep_frozen(model: Graft, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in model._frozen:
        state.setdefault(prefix + name, model.get_parameter(name))


def build_model(
    settings: ModelSettings, vocab_size: int, auto_bases: Mapping[str, float], seed: int = 0
) -> Transformer:
    """Build the model that the settings describe: a graft, or a transformer from scratch."""
    kind = Graft if settings.graft else Transformer
    return kind(settings, vocab_size, auto_bases, seed)
