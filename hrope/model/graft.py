"""A pretrained model whose heads each get a few more pairs of channels, which the new axes rotate.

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
from hrope.encodings.interface import UNROTATED
from hrope.model.attention import Logits, Observer, named_coords
from hrope.model.base_models import import_transformers, load_language_model, pinned_options
from hrope.model.decoder import Decoder
from hrope.model.kernels import causal_attention
from hrope.positions.rotary import Rotation


def _attention(
    _module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    new_queries, new_keys = options["new_planes"]
    if (sharing := queries.shape[1] // keys.shape[1]) > 1:  # grouped queries: each still gets new keys of its own
        keys, values = keys.repeat_interleave(sharing, dim=1), values.repeat_interleave(sharing, dim=1)
    queries = torch.cat((queries, new_queries), dim=-1) * options["scaling"]
    keys, observer = torch.cat((keys, new_keys), dim=-1), options["observer"]
    read = observer(Logits(queries, keys), values) if observer else causal_attention(queries, keys, values, None, 1)
    return (torch.zeros_like(values) if read is None else read).transpose(1, 2), None


class GraftedLayer(nn.Module):
    """One of the base's layers, with the projections of its input that give the new queries and keys."""

    def __init__(self, base: Any, settings: ModelSettings, seed: int) -> None:
        super().__init__()
        self.base, self.heads = base, settings.heads
        self.queries, self.keys = (nn.Linear(settings.width, settings.heads * settings.rotary_dim) for _ in range(2))
        for weight in (self.queries.weight, self.queries.bias, self.keys.bias):  # so the model starts as it was
            nn.init.zeros_(weight)
        nn.init.normal_(self.keys.weight, std=settings.width**-0.5, generator=torch.Generator().manual_seed(seed))

    def forward(self, x: Tensor, own_rotation: Any, rotate: Rotation, observer: Observer | None) -> Tensor:
        normed = self.base.input_layernorm(x)
        new = [
            rotate(part(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)) for part in (self.queries, self.keys)
        ]
        return self.base(x, position_embeddings=own_rotation, new_planes=new, observer=observer)


class Graft(Decoder):
    """Its `state_dict` holds only what is trained. The rest is read from the pinned base model."""

    def __init__(
        self, settings: ModelSettings, vocab_size: int, auto_bases: Mapping[str, float] | None = None, seed: int = 0
    ) -> None:
        super().__init__(settings, vocab_size, auto_bases)
        graft = settings.graft
        assert graft and graft.shape and graft.start_token != "auto"
        self.start_token = graft.start_token
        import_transformers().AttentionInterface.register("hrope_graft", _attention)
        is_neox = graft.shape.model_type == "gpt_neox"
        options = pinned_options(graft) | ({"hidden_dropout": 0.0} if is_neox else {})  # the others have none
        whole = load_language_model(graft.source, attn_implementation="hrope_graft", **options)
        whole.requires_grad_(graft.train_base)
        base, self.embedding = whole.base_model, whole.get_input_embeddings()
        if not len(base.rotary_emb.inv_freq):
            raise HropeError(f"graft={graft.source} rotates no channel, so it has no rotary positions. Name another.")
        head = whole.get_output_embeddings().weight
        self.untied_head = None if head is self.embedding.weight else head
        self.own_rotary = base.rotary_emb
        self._add_encodings(seed)
        self.blocks = nn.ModuleList(
            GraftedLayer(layer, settings, derive_seed(seed, "graft", number))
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

    def residual_stream(self, tokens: Tensor, coords: Tensor, observer: Observer | None = None) -> Iterator[Tensor]:
        x, coords = self.embedding(tokens), coords[:, coords.shape[1] - tokens.shape[1] :]
        positions = coords[..., TOKEN_COLUMN] + self.start_length  # the base has its start token at position 0
        own_rotation = self.own_rotary(x, positions)
        rotate = self.encoding().rotation(named_coords(self.encoding(), list(self.settings.axes), coords))
        yield x
        for block in self.blocks:
            x = self._run(block, x, own_rotation, rotate, observer)
            yield x

    def frequencies(self) -> dict[str, Tensor]:
        return super().frequencies() | {"token": self.own_rotary.inv_freq}

    def channel_axes(self, layer: int) -> list[str]:
        assert self.settings.graft and self.settings.graft.shape
        rotated, own = 2 * len(self.own_rotary.inv_freq), self.settings.graft.shape.channels
        return ["token"] * rotated + [UNROTATED] * (own - rotated) + (super().channel_axes(layer) or [])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast to half precision leaves out the base's rotary frequencies, as it does those of the new axes."""
        exact = dict(self.own_rotary.named_buffers())
        super()._apply(fn, recurse)
        for name, frequencies in exact.items():
            if (converted := self.own_rotary.get_buffer(name)).itemsize < 4:
                setattr(self.own_rotary, name, frequencies.to(converted.device))
        return self


def _drop_frozen(model: Graft, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    for name in model._frozen:
        del state[prefix + name]


def _keep_frozen(model: Graft, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in model._frozen:
        state.setdefault(prefix + name, model.get_parameter(name))
