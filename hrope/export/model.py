"""The transformers model around hrope's `Decoder`. Exported folders import these two classes by name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file, can_return_tuple

from data_modules.windows import IGNORED
from hrope.core.errors import HropeError
from hrope.export.coordinates import SEGMENTER_FILE, Coordinates, Segmenter
from hrope.export.decoder import build_decoder, settings_with_code
from hrope.model.capture import log_attention_by_layer
from hrope.model.decoder import prepend_start

FORMAT_VERSION = 1
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# Unlike `to(dtype)`, these keep the imaginary part of a complex buffer.
_CASTS = {
    torch.float64: nn.Module.double,
    torch.float32: nn.Module.float,
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
}
# Under label smoothing, transformers' Trainer predicts the next token only with the classes in this table.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["hrope"] = "HropeForCausalLM"


class HropeConfig(PreTrainedConfig):
    """Beside the usual sizes, it has `format_version`, and in `hrope` what `describe_decoder` returns."""

    model_type = "hrope"


class HropeForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = HropeConfig
    copies: dict[str, str] | None = None  # set by a folder's own module: where it has a copy of each `_target_`
    accepts_loss_kwargs = False
    _no_split_modules = ["Transformer", "Graft"]
    _is_stateful = True  # this refuses assisted generation, which needs a KV cache

    def __init__(self, config: HropeConfig) -> None:
        super().__init__(config)
        if self.copies is None:  # a config can name any function, and nobody has agreed to run this one's
            raise HropeError("Load an exported model with AutoModelForCausalLM and trust_remote_code=True.")
        if config.format_version > FORMAT_VERSION:
            raise HropeError("This model was exported by a newer hrope. Upgrade hrope to load it.")
        self.settings = settings_with_code(config.hrope, self.copies)
        self.decoder = _CASTS[config.dtype](build_decoder(config.hrope, self.settings))
        self.post_init()

    # transformers builds a model without memory, and fills in only what was saved. An encoding may also have tensors
    # that it computes itself, so these three methods let the decoder be built as in training and leave it so.
    @classmethod
    def get_init_context(cls, *_: Any, **__: Any) -> list[Any]:
        return []

    def named_non_persistent_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def _init_weights(self, module: nn.Module) -> None:
        pass

    @classmethod
    def from_pretrained(cls, *arguments: Any, output_loading_info: bool = False, **options: Any) -> Any:
        model, report = super().from_pretrained(*arguments, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise HropeError(f"{model.name_or_path} has no weights for {missing[0]}. Export the run again.")
        file = cached_file(model.name_or_path, SEGMENTER_FILE, **{k: options[k] for k in _HUB_OPTIONS if k in options})
        segmenter, config = Segmenter.model_validate_json(Path(file).read_bytes()), model.config
        model.coordinates = Coordinates(segmenter, model.settings, config.hrope["seed"], config.hrope["end_of_text"])
        model.decoder.to(model.device)  # `device_map` has moved only what was saved
        return (model, report) if output_loading_info else model

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **options: Any) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, SEGMENTER_FILE).write_text(self.coordinates.segmenter.model_dump_json(), "utf-8")
        super().save_pretrained(save_directory, *arguments, **options)

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.get_submodule("embedding")

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        coords: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        use_cache: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """`coords` is [batch, time, axes] or [time, axes]. The outputs at padding are zero, and it has no loss."""
        if unknown := [name for name, value in others.items() if value is not None]:
            raise HropeError(f"An hrope model takes no {unknown[0]}. It reads input_ids, and positions from coords.")
        real = _real_tokens(input_ids, attention_mask)
        if coords is None:
            coords = torch.zeros(*real.shape, len(self.settings.axes), dtype=torch.long, device=real.device)
            for row in real.any(dim=1).nonzero()[:, 0]:
                found = self.coordinates.of_each_token(input_ids[row, real[row]].cpu().numpy())
                coords[row, real[row]] = torch.from_numpy(found).to(real.device)
        elif coords.shape not in ((shape := (*real.shape, len(self.settings.axes))), shape[1:], (1, *shape[1:])):
            raise HropeError(f"coords must be {list(shape)}, with the columns {', '.join(self.settings.axes)}.")

        # Each row's real tokens move to its front, where causal attention hides the padding from them. The rest of
        # the row repeats the last of them, which every encoding can take.
        rows, lengths = torch.arange(len(real), device=real.device)[:, None], real.sum(dim=1, keepdim=True)
        places = torch.arange(max(1, int(lengths.max())), device=real.device)
        source = (~real).argsort(dim=1, stable=True)[rows, places.minimum(lengths - 1).clamp(min=0)]
        tokens, coords = (input_ids * real)[rows, source], coords.to(real.device).expand(*real.shape, -1)[rows, source]
        moved_to = (real.cumsum(dim=1) - 1).clamp(min=0)

        def back(states: Tensor) -> Tensor:
            return states[rows, moved_to].masked_fill(~real[..., None], 0)

        decoder, loss, attentions, states = self.decoder, None, None, None
        hidden = back(decoder.hidden(tokens, coords))
        logits = functional.linear(hidden[:, -logits_to_keep:], decoder.head)
        if labels is not None:
            following = labels[rows, source].roll(-1, dims=1).masked_fill(places >= lengths - 1, IGNORED)
            targets = following[rows, moved_to].masked_fill(~real, IGNORED)
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        if self.config.output_attentions if output_attentions is None else output_attentions:
            seen = real[:, None, :, None] & real[:, None, None, :]
            attentions = tuple(
                layer[rows[..., None], :, moved_to[..., None], moved_to[:, None]].movedim(-1, 1).exp() * seen
                for layer in log_attention_by_layer(decoder, tokens, coords)
            )
        if self.config.output_hidden_states if output_hidden_states is None else output_hidden_states:
            *earlier, _ = decoder.residual_stream(*prepend_start(decoder.start_token, tokens, coords))
            states = (*(back(state[:, decoder.start_length :]) for state in earlier), hidden)
        return CausalLMOutputWithPast(loss=loss, logits=logits, attentions=attentions, hidden_states=states)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, coords: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """As in `Run.generate`, the model sees each row's last `context` tokens."""
        if coords is not None:
            raise HropeError("generate derives the coordinates from the tokens, and takes no coords.")
        windows = []
        for row, real in zip(input_ids.cpu(), _real_tokens(input_ids, attention_mask).cpu(), strict=True):
            if not len(tokens := row[real]):
                raise HropeError("A prompt is empty. To start a new document, give the end-of-text token.")
            start = max(0, len(tokens) - self.settings.context)
            found = torch.from_numpy(self.coordinates.of_window(tokens.numpy(), start))
            windows.append((tokens[start:], torch.ones_like(tokens[start:]), found))
        return {
            name: pad_sequence(list(parts), batch_first=True, padding_side="left").to(self.device)
            for name, parts in zip(("input_ids", "attention_mask", "coords"), zip(*windows, strict=True), strict=True)
        } | {"logits_to_keep": 1, **{key: kwargs.get(key) for key in ("output_attentions", "output_hidden_states")}}


def _real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    if input_ids.ndim != 2 or not input_ids.numel() or mask.shape != input_ids.shape:
        raise HropeError("input_ids and attention_mask must both be [batch, time], with at least one token.")
    return mask.bool()
