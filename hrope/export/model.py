"""The transformers model around hrope's `Transformer`, and the coordinates that it derives from token ids.

Exported folders import `HropeConfig` and `HropeForCausalLM` from this module by name.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file, can_return_tuple

from data_modules.settings import DOCUMENT, Layout
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.stream import TokenStream
from data_modules.windows import IGNORED
from hrope.config import ModelSettings
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.model.capture import log_attention_by_layer
from hrope.model.graft import Graft
from hrope.model.labels import BOUNDARY_RULES, Labeller
from hrope.model.transformer import Transformer
from hrope.runs.structure import GrowingText

FORMAT_VERSION = 1
SEGMENTER_FILE = "segmenter.json"
_GIVE_COORDS = "Pass coords=, such as those of hrope's run.encode(text)."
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
    """Beside the usual sizes, the config has `format_version`, and in `hrope` all that builds the model again."""

    model_type = "hrope"


class Segmenter(BaseModel):
    """All that an export keeps of its corpus. It has its own tokenizer, so that a model saved alone is whole."""

    layout: Layout
    headings: str
    separators: str
    axes: list[str]
    lengths: dict[str, dict[int, int]]  # how often each length of a segment occurs; a control draws from these
    punkt: str  # the content of a store's punkt.json
    tokenizer: str  # the content of a store's tokenizer.json

    def encoder(self) -> Encoder:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, PUNKT_FILE).write_text(self.punkt, "utf-8")
            Path(folder, TOKENIZER_FILE).write_text(self.tokenizer, "utf-8")
            encoder = Encoder(Path(folder), self.headings, self.separators)
            _ = encoder.tokenizer, encoder.looks_ahead  # each reads its file
        return encoder


class HropeForCausalLM(PreTrainedModel, GenerationMixin):
    """An exported run. Its token ids get the coordinates that `Run.encode` gives their text, random labels included."""

    config_class = HropeConfig
    copies: dict[str, str] | None = None  # a folder's own module says here where it has a copy of each `_target_`
    accepts_loss_kwargs = False
    _no_split_modules = ["Transformer", "Graft"]
    _is_stateful = True  # this refuses assisted generation, which needs a KV cache

    def __init__(self, config: HropeConfig) -> None:
        super().__init__(config)
        if self.copies is None:  # a config can name any function, and nobody has agreed to run this config's
            raise HropeError("Load an exported model with AutoModelForCausalLM and trust_remote_code=True.")
        if config.format_version > FORMAT_VERSION:
            raise HropeError("This model was exported by a newer hrope. Upgrade hrope to load it.")
        saved = config.hrope
        self.settings = _settings_with_code(saved["settings"], saved["code"], self.copies)
        # A graft's weights include those of its base, so no base is downloaded.
        build = partial(Graft, base_config=saved["base"]) if self.settings.graft else Transformer
        decoder = build(self.settings, saved["vocab_size"], saved["auto_bases"], saved["seed"])
        self.decoder = _CASTS[config.dtype](decoder)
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
        if missing := report["missing_keys"]:
            raise HropeError(f"{model.name_or_path} has no weights for {min(missing)}. Export the run again.")
        hub_options = {name: options[name] for name in _HUB_OPTIONS if name in options}
        file = Path(cached_file(model.name_or_path, SEGMENTER_FILE, **hub_options))
        model.segmenter = Segmenter.model_validate_json(file.read_bytes())
        model.text_encoder = model.segmenter.encoder()
        model.labeller = Labeller(model.settings, model.segmenter.lengths, model.config.hrope["seed"])
        model.decoder.to(model.device)  # `device_map` has moved only what was saved
        return (model, report) if output_loading_info else model

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **options: Any) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, SEGMENTER_FILE).write_text(self.segmenter.model_dump_json(), "utf-8")
        super().save_pretrained(save_directory, *arguments, **options)

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embedding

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
        """`coords` is [batch, time, axes] or [time, axes]. The outputs at padding are zero, and padding has no loss."""
        for name, value in others.items():
            if value is not None:
                raise HropeError(f"An hrope model takes no {name}. It reads input_ids, and positions from coords.")
        real = _real_tokens(input_ids, attention_mask)  # [batch, time]
        device = real.device
        shape = (*real.shape, len(self.settings.axes))
        if coords is None:
            coords = real.new_zeros(shape, dtype=torch.long)
            for row in real.any(dim=1).nonzero()[:, 0]:
                found = self.coords_of(input_ids[row, real[row]].cpu().numpy())
                coords[row, real[row]] = torch.from_numpy(found).to(device)
        elif coords.shape not in (shape, shape[1:], (1, *shape[1:])):
            raise HropeError(f"coords must be {list(shape)}, with the columns {', '.join(self.settings.axes)}.")

        # Each row's real tokens move to its front, where causal attention hides the padding from them. The rest of
        # the row repeats the last real token, which every encoding can take.
        rows = torch.arange(len(real), device=device)[:, None]
        moved_to = (real.cumsum(dim=1) - 1).clamp(min=0)
        last = moved_to[:, -1:]
        places = torch.arange(int(last.max()) + 1, device=device).minimum(last)
        source = (~real).argsort(dim=1, stable=True)[rows, places]
        tokens = (input_ids * real)[rows, source]
        coords = coords.to(device).expand(shape)[rows, source]

        def move_back(values: Tensor) -> Tensor:
            """Move values [batch, time, ...] to the places of their tokens, with zeros at the padding."""
            values = values[rows, moved_to]
            values[~real] = 0
            return values

        decoder = self.decoder
        hidden = move_back(decoder.hidden(tokens, coords))
        logits = functional.linear(hidden[:, -logits_to_keep:], decoder.head)
        loss = attentions = states = None
        if labels is not None:  # each real token but the last predicts the label of the next real token
            targets = torch.full_like(labels, IGNORED)
            targets[real & (moved_to < last)] = labels[real & (moved_to > 0)]
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        if self.config.output_attentions if output_attentions is None else output_attentions:
            attentions = tuple(  # the keys move back, and then the queries
                move_back(move_back(layer.exp().transpose(1, 3)).transpose(1, 2)).movedim(3, 1)
                for layer in log_attention_by_layer(decoder, tokens, coords)
            )
        if self.config.output_hidden_states if output_hidden_states is None else output_hidden_states:
            *earlier, _ = decoder.residual_stream(*decoder.prepend_start(tokens, coords))
            states = (*(move_back(state[:, decoder.start_length :]) for state in earlier), hidden)
        return CausalLMOutputWithPast(loss=loss, logits=logits, attentions=attentions, hidden_states=states)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, coords: Tensor | None = None, **options: Any
    ) -> dict[str, Any]:
        """As in `Run.generate`, the model sees each row's last `context` tokens."""
        if coords is not None:
            raise HropeError("generate derives the coordinates from the tokens, and takes no coords.")
        windows = []
        labels = []
        for row, real in zip(input_ids, _real_tokens(input_ids, attention_mask), strict=True):
            tokens = row[real].cpu()
            if not len(tokens):
                raise HropeError("A prompt is empty. To start a new document, give the end-of-text token.")
            start = max(0, len(tokens) - self.settings.context)
            found = self.labeller(self._structure(tokens.numpy()), start, len(tokens), ("text", start))
            windows.append(tokens[start:])
            labels.append(torch.from_numpy(found))
        padded = pad_sequence(windows, batch_first=True, padding_value=-1, padding_side="left").to(self.device)
        return {
            "input_ids": padded,
            "attention_mask": padded >= 0,
            "coords": pad_sequence(labels, batch_first=True, padding_side="left"),
            "logits_to_keep": 1,
            "output_attentions": options.get("output_attentions"),
            "output_hidden_states": options.get("output_hidden_states"),
        }

    def coords_of(self, tokens: np.ndarray) -> np.ndarray:
        """Return the coordinates [time, axes] of one text. No row depends on a later token."""
        stream = self._structure(tokens)
        coords = self.labeller(stream, 0, len(tokens), ("text", 0))
        if any(isinstance(axis.rule, Plugin) for axis in self.settings.axes.values()):  # it sees the whole window
            for stop in range(1, len(tokens)):
                if not np.array_equal(self.labeller(stream, 0, stop, ("text", 0))[-1], coords[stop - 1]):
                    raise HropeError(
                        f"This model's label rule looks ahead: the label of token {stop - 1} changes with the tokens "
                        f"after it, so its logits would give those away. {_GIVE_COORDS}"
                    )
        return coords

    def _structure(self, tokens: np.ndarray) -> TokenStream:
        """Find the documents in token ids, and their paragraphs and sentences if the model reads those."""
        segmenter = self.segmenter
        end_of_text = self.config.hrope["end_of_text"]
        if not reads_structure(self.settings):
            starts = np.flatnonzero(np.append(True, tokens[:-1] == end_of_text))  # of the documents
            return TokenStream(tokens, starts, starts, starts, dict.fromkeys(segmenter.axes, 0 * starts), 0 * tokens)
        if segmenter.separators == "drop":
            raise HropeError(
                "This model was trained with corpus.separators=drop, so its token ids do not show where a paragraph "
                f"ends. {_GIVE_COORDS}"
            )
        text = GrowingText(self.text_encoder, segmenter.layout, segmenter.axes, end_of_text)
        for token in tokens.tolist():
            text.append(token)
        return text.stream


def reads_structure(settings: ModelSettings) -> bool:
    """Whether some coordinate that the model reads may follow the true sentences or paragraphs."""
    blind = ["none", "constant", "reading_order"]
    if settings.indexing == "global":
        blind += BOUNDARY_RULES
    read = [axis for name, axis in settings.axes.items() if settings.sees(name) and name != DOCUMENT]
    return any(axis.rule not in blind for axis in read)


def _settings_with_code(settings: dict[str, Any], hashes: dict[str, str], copies: dict[str, str]) -> ModelSettings:
    """Point each `_target_` at its copy in the folder. A target without a copy must be installed, and be unchanged."""

    def resolved(value: Any) -> Any:
        target = value.get("_target_") if isinstance(value, dict) else None
        if target in copies:
            return value | {"_target_": copies[target]}
        if target in hashes and Plugin(**value).package_digest() != hashes[target]:
            raise HropeError(f"The source of {target} is not that with which this model was trained. Install that.")
        return value

    axes = {name: axis | {"rule": resolved(axis["rule"])} for name, axis in settings["axes"].items()}
    return ModelSettings.model_validate(settings | {"axes": axes, "encoding": resolved(settings["encoding"])})


def _real_tokens(input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Return [batch, time], true where a token is no padding."""
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    if input_ids.ndim != 2 or not input_ids.numel() or mask.shape != input_ids.shape:
        raise HropeError("input_ids and attention_mask must both be [batch, time], with at least one token.")
    return mask.bool()
