"""Put an encoding in place of the RoPE of a transformers model, for training in the user's own code.

The model keeps its own layers. One hook works out a batch's positions, and another turns off a layer's rotation and
hands the layer's attention to `attend`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors import safe_open
from torch import Tensor, nn

from data_modules.settings import DOCUMENT
from data_modules.windows import IGNORED
from hrope.audit.faults import require_sound
from hrope.core.errors import HropeError
from hrope.encodings.auxiliary import ADDED_LOSS, Collector, collecting
from hrope.encodings.build import check_class
from hrope.encodings.interface import Coords, Encoding, Shape
from hrope.model.attention import Logits, Positions, allows_cache, attend, for_each_head, plain_attention, prepare
from hrope.model.base_models import import_transformers

FAMILIES = ("llama", "qwen2", "qwen3", "gpt_neox")
# The saved config names this attention, so transformers refuses to run the saved model with its own RoPE.
_IMPLEMENTATION = "needs_hrope_attach"
_AUDITED_CONTEXT = 256


def attach(model: Any, cls: type[Encoding], /, **kwargs: Any) -> None:
    """Replace the RoPE of a Llama, Qwen or GPT-NeoX by `cls(shape, **kwargs)` in every layer. A fault raises.

    The model then takes `coords`, with [batch, time] for each of the encoding's axes other than the token.

    >>> import transformers
    >>> model = transformers.AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-70m")
    >>> hrope.attach(model, hrope.encodings.Rope2d, base=1000)
    >>> model(torch.tensor([[5, 6, 7]]), coords={"paragraph": torch.tensor([[0, 0, 1]])}).logits.shape[:2]
    torch.Size([1, 3])
    """
    check_class(cls, "attach")
    config: Any = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in FAMILIES or not model.can_generate():
        raise HropeError(f"attach takes a causal language model of transformers, of the type {', '.join(FAMILIES)}.")
    if getattr(config, "use_sliding_window", False) or config.attention_dropout:
        raise HropeError("An attached encoding keeps no sliding window and no attention dropout. Turn those off.")
    base = model.base_model
    if hasattr(base, "position_encodings"):
        raise HropeError("This model already has an encoding attached. Load the model again.")

    # Audit the encoding, and make an instance for each layer.
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    shape = Shape(0, len(base.layers), heads, head_dim, config.hidden_size, config.max_position_embeddings)
    if not cls.__module__.startswith("hrope."):
        require_sound(partial(cls, **kwargs), replace(shape, context=_AUDITED_CONTEXT), cls.__name__)
    count = 1 if cls.shared else shape.layers
    attachment = Attachment(cls(replace(shape, layer=layer), **kwargs) for layer in range(count))
    attachment.to(model.device, model.dtype).train(model.training)
    if saved := getattr(config, "hrope_encoding", None):
        _load_saved(attachment, model, saved, f"{cls.__name__}{kwargs}")

    # Only now change the model.
    import_transformers().AttentionInterface.register(_IMPLEMENTATION, _attention)
    model.set_attn_implementation(_IMPLEMENTATION)
    config.attn_implementation = _IMPLEMENTATION
    config.hrope_encoding = f"{cls.__name__}{kwargs}"
    base.position_encodings = attachment
    base.register_forward_pre_hook(attachment.before_model, with_kwargs=True)
    for layer in base.layers:
        module = layer.attention if config.model_type == "gpt_neox" else layer.self_attn
        module.register_forward_pre_hook(attachment.before_attention, with_kwargs=True)
    model.forward = update_wrapper(partial(attachment.with_added_loss, model.forward), model.forward)
    model.generate = partial(attachment.generate, model.generate)


def _load_saved(attachment: "Attachment", model: Any, saved: str, asked: str) -> None:
    """Give the encodings the weights that `save_pretrained` stored with the model, which transformers has skipped."""
    if saved != asked:
        raise HropeError(f"This model was saved with the encoding {saved}. Attach that one, and not {asked}.")
    weights = {}
    for path in Path(model.name_or_path).glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if own_name := name.partition(".position_encodings.")[2]:
                    weights[own_name] = file.get_tensor(name)
    if weights.keys() != attachment.state_dict().keys():
        raise HropeError(f"{model.name_or_path} lacks the weights of {saved}. Load the model from a local folder.")
    attachment.load_state_dict(weights)


class Piece(NamedTuple):
    """A part of a batch that attends within itself, without padding in front: all its rows, or one text in a row."""

    rows: slice
    keys: Tensor  # the indices of its tokens in the whole window
    queries: Tensor  # the indices of its tokens among those that are not in the KV cache
    share: float  # of the batch's tokens
    positions: list[Positions]  # for each encoding


class Attachment(nn.ModuleList):
    """The encodings of an attached model: one for each layer, or a single shared one."""

    logged: dict[str, Tensor]  # what the encodings logged in the last forward pass
    _prompt_coords: Coords | None = None  # set during `generate`

    @property
    def encodings(self) -> list[Any]:
        return list(self)

    def with_added_loss(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Run the model. In training mode, the encodings' added loss joins the model's."""
        with collecting() as collector:
            output = forward(*arguments, **options)
        values = collector.values()
        self.logged = {name: value.detach() for name, value in values.items()}
        if self.training and ADDED_LOSS in values and options.get("labels") is not None:
            # Under accumulation, transformers' Trainer weighs a loss by its share of the step's targets.
            targets = (options["labels"][:, 1:] != IGNORED).sum()
            share = targets / (options.get("num_items_in_batch") or targets.clamp(min=1))
            output["loss"] = output["loss"] + share * values[ADDED_LOSS]
        return output

    def generate(
        self, generate: Callable[..., Any], *arguments: Any, coords: Coords | None = None, **options: Any
    ) -> Any:
        """`coords` are the prompts'. New tokens keep a prompt's last coordinates, except on the token axis."""
        if not allows_cache(self.encodings[0]):
            options["use_cache"] = False
        self._prompt_coords = coords
        try:
            return generate(*arguments, **options)
        finally:
            self._prompt_coords = None

    def before_model(self, base: Any, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Cut the batch into pieces, and compute each piece's positions and any vectors that its embeddings gain."""
        input_ids = arguments[0] if arguments else options.pop("input_ids", None)
        x = options["inputs_embeds"] if input_ids is None else base.get_input_embeddings()(input_ids)
        caches = [value for value in options.values() if isinstance(value, import_transformers().Cache)]
        cached = caches[0].get_seq_length() if caches else 0
        if cached and not allows_cache(self.encodings[0]):
            raise HropeError("This encoding needs whole windows, so it takes no KV cache. Pass use_cache=False.")
        real = options.get("attention_mask")
        if real is None:
            real = x.new_ones(len(x), cached + x.shape[1])
        if real.shape != (len(x), cached + x.shape[1]):
            raise HropeError("An attached model takes an attention_mask [batch, time], with the cached tokens too.")
        real = real.bool()
        coords = self._coords(options.pop("coords", None), real, options.get("position_ids"), cached)

        pieces = []
        for rows, keys in _texts(real, coords["token"]):
            queries = keys[keys >= cached] - cached
            Collector.share = share = x[rows, queries, 0].numel() / x[..., 0].numel()
            own = [{axis: coords[axis][rows, keys] for axis in each.axes} for each in self.encodings]
            if (added := self.encodings[0].embed(own[0])) is not None:
                x = x.clone()
                x[rows, queries] += added[:, -len(queries) :].to(x.dtype)
            positions = [prepare(*each, len(queries), cached > 0) for each in zip(self.encodings, own, strict=True)]
            pieces.append(Piece(rows, keys, queries, share, positions))
        return (), options | {"inputs_embeds": x, "pieces": pieces}

    def _coords(self, given: Coords | None, real: Tensor, position_ids: Tensor | None, cached: int) -> Coords:
        """Return every axis's coordinates for the whole window. `real` is [batch, time], and false at padding."""
        batch, time = real.shape
        token = real.cumsum(dim=1) - 1
        if position_ids is not None:
            chosen = position_ids.where(real[:, cached:], token[:, cached:])
            if cached and not chosen.equal(token[:, cached:]):
                raise HropeError("With a KV cache, position_ids must count the tokens. Leave them out.")
            token[:, cached:] = chosen
        coords = {"token": token, DOCUMENT: torch.zeros_like(token)} | (given or {})
        for axis, values in (self._prompt_coords or {}).items():
            places = torch.arange(time).clamp(max=values.shape[1] - 1)
            coords[axis] = values.repeat_interleave(batch // len(values), dim=0)[:, places]  # a row for each beam
        for encoding in self.encodings:
            for axis in encoding.axes:
                if axis not in coords or coords[axis].shape != real.shape:
                    raise HropeError(
                        f"The encoding needs coords={{'{axis}': ...}} of the shape {list(real.shape)}. Under "
                        "transformers' Trainer, have the collator give `coords`, and set remove_unused_columns=False."
                    )
        return {axis: values.to(real.device) for axis, values in coords.items()}

    def before_attention(self, module: Any, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Turn off a layer's own rotation, and give `_attention` what to call."""
        x = arguments[0] if arguments else options["hidden_states"]
        cos, sin = options["position_embeddings"]
        options["position_embeddings"] = torch.ones_like(cos), torch.zeros_like(sin)
        options["attend"] = partial(_attend, x, options.pop("pieces"), module.layer_idx % len(self), cos.shape[-1])
        return arguments, options


def _texts(real: Tensor, token: Tensor) -> list[tuple[slice, Tensor]]:
    """Return the rows and the tokens' indices of each piece. A packed text begins where the positions restart.

    Causal attention hides padding at the end of a row, so a batch with no other padding stays whole.
    """
    continues = (token.diff() > 0) & real[:, :-1]
    if (continues | ~real[:, 1:]).all():
        return [(slice(None), torch.arange(real.shape[1], device=real.device))]
    texts = []
    for row in range(len(real)):
        indices = real[row].nonzero()[:, 0]
        restarts = (token[row, indices].diff() <= 0).nonzero()[:, 0] + 1
        texts += [(slice(row, row + 1), text) for text in indices.tensor_split(restarts.tolist()) if len(text)]
    return texts


def _attention(_module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, **options: Any) -> tuple[Tensor, None]:
    """The attention that transformers calls. `k` and `v` include the cached tokens, and none of them is rotated."""
    if "attend" not in options:
        raise HropeError("This model was saved with an encoding attached. Call hrope.attach on it again.")
    heads = q.shape[1]
    return options["attend"](q, for_each_head(k, heads), for_each_head(v, heads)).transpose(1, 2), None


def _attend(x: Tensor, pieces: list[Piece], number: int, rotated: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Run one layer's attention under the encoding of that `number`. The model's own RoPE had `rotated` channels."""
    # transformers pairs channel c with channel c + rotated / 2, where an encoding pairs neighbours.
    order = torch.arange(q.shape[-1], device=q.device)
    order[:rotated] = order[:rotated].view(2, -1).T.flatten().clone()
    q = q[..., order].to(v.dtype)
    k = k[..., order].to(v.dtype)

    read = torch.zeros_like(q)
    for rows, keys, queries, share, positions in pieces:
        Collector.share = share
        own_k = k[rows, :, keys]
        own_v = v[rows, :, keys]
        observer = partial(_with_cached_keys, positions[number], own_k) if k.shape[2] > q.shape[2] else None
        new_k = own_k[:, :, len(keys) - len(queries) :]
        own_read = attend(q[rows, :, queries], new_k, own_v, x[rows, queries], positions[number], observer)
        read[rows, :, queries] = cast(Tensor, own_read)
    return read


def _with_cached_keys(positions: Positions, keys: Tensor, logits: Logits, values: Tensor) -> Tensor:
    """Let the new queries attend to all `keys`, which transformers has cached unrotated."""
    if rotation := positions.encoding.rotation(positions.coords):
        keys = rotation(keys)
    return plain_attention(logits._replace(keys=keys).masked_block(0, logits.queries.shape[2]), values)
