"""The transformers model around hrope's `Transformer`, and the coordinates that it derives from token ids.

Exported folders import `HropeConfig` and `HropeForCausalLM` from this module by name.
"""

import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput, cached_file, can_return_tuple

from data_modules.settings import DOCUMENT, Layout
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.stream import TokenStream
from data_modules.windows import IGNORED
from hrope.config import ModelSettings
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.model.attention import Logits, attention_weights
from hrope.model.graft import Graft
from hrope.model.labels import BOUNDARY_RULES, Labeller
from hrope.model.padding import Padding
from hrope.model.transformer import Transformer
from hrope.runs.structure import GrowingText

FORMAT_VERSION = 1
SEGMENTER_FILE = "segmenter.json"
_GIVE_COORDS = "Pass coords=, such as those of hrope's run.encode(text)."
_MOST_RECENT_TEXTS = 256  # a larger batch finds its boundaries anew for each generated token
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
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
    has_head = True  # false in the class that a folder's own module gives to `AutoModel`
    accepts_loss_kwargs = False
    _no_split_modules = ["Transformer", "Graft"]
    _is_stateful = True  # this refuses assisted generation, whose drafts could run over the end of the window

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
        # `to(dtype)` would drop the imaginary part of a complex buffer.
        self.decoder = decoder._apply(lambda values: values.to(config.dtype) if values.is_floating_point() else values)
        self._has_own_rule = any(isinstance(axis.rule, Plugin) for axis in self.settings.axes.values())
        self._recent_texts: OrderedDict[tuple, GrowingText] = OrderedDict()  # by their token ids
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
        position_ids: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,  # the cache's name in earlier versions of transformers
        **kwargs: Any,
    ) -> ModelOutput:
        """Run one pass, which gives all outputs. The logits and the attention at padding are zero, and it has no loss.

        `coords` is [batch, time, axes] or [time, axes]. Like `attention_mask`, it also covers any cached tokens.
        """
        for name, value in kwargs.items():
            if value is not None:
                raise HropeError(f"An hrope model takes no {name}. It reads input_ids, and positions from coords.")
        if output_attentions is None:
            output_attentions = self.config.output_attentions
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        decoder = self.decoder
        new = slice(-input_ids.shape[-1], None)  # the columns of `input_ids`, after those of any cached tokens

        # The coordinates follow from all the tokens so far.
        if cache is None:
            cache = past_key_values
        if cache is None and use_cache:
            cache = DynamicCache()
        tokens = input_ids if cache is None else self._with_cached_tokens(input_ids, cache)
        real = _real_tokens(tokens, attention_mask)  # [batch, time]
        if position_ids is not None:
            _check_positions(position_ids, real, new)
        padding = Padding(real)
        coords = padding.unpack(padding.pack(self._batch_coords(tokens, real, coords)))

        # Each layer's attention is taken in the caller's columns, so the weights that are returned were also used.
        kv_cache = cache if decoder.allows_cache else None
        is_read = functional.pad(real, (decoder.start_length, 0), value=True)
        entries = count(1)  # of the cache
        weights_by_layer = []

        def observe(logits: Logits, values: Tensor) -> Tensor:
            queries = values.shape[2]
            if kv_cache:
                keys, values = kv_cache.update(logits.keys, values, next(entries))
                logits = logits._replace(keys=keys)
            block = logits.masked_block(0, queries)
            is_pair = is_read[:, None, -queries:, None] & is_read[:, None, None, :]
            block = block.where(is_pair, torch.finfo(block.dtype).min)  # minus infinity would give the padding NaN
            weights = attention_weights(block).to(values.dtype) * is_pair
            if output_attentions:
                weights_by_layer.append(_part_of(weights, np.s_[..., new, decoder.start_length :]))
            return weights @ values

        # Run the layers. Beside cached keys they read only the new tokens.
        is_continued = kv_cache and tokens.shape != input_ids.shape
        tokens, coords = decoder.prepend_start(tokens * real, coords)
        has_gaps = (real[:, 1:] > real[:, :-1]).any()  # the causal mask already hides any padding at a row's end
        states = []
        for state in decoder.residual_stream(
            tokens[:, new] if is_continued else tokens,
            coords,
            observe if output_attentions or kv_cache or has_gaps else None,  # without it, attention stays fused
            padding=padding if has_gaps else None,
        ):
            states.append(_part_of(state, np.s_[:, new]) if output_hidden_states else state)
        hidden = states[-1] = decoder.final_norm(state[:, new]) * real[:, new, None]

        hidden_states = tuple(states) if output_hidden_states else None
        attentions = tuple(weights_by_layer) or None
        if not self.has_head:
            return BaseModelOutputWithPast(hidden, cache, hidden_states, attentions)
        logits = functional.linear(hidden[:, -logits_to_keep:], decoder.head)
        loss = None
        if labels is not None:  # each real token but the last predicts the label of the next real token
            real = real[:, new]
            so_far = real.cumsum(dim=1)
            targets = torch.full_like(labels, IGNORED)
            targets[real & (so_far < so_far[:, -1:])] = labels[real & (so_far > 1)]
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        return CausalLMOutputWithPast(loss, logits, cache, hidden_states, attentions)

    def _with_cached_tokens(self, input_ids: Tensor, cache: Cache) -> Tensor:
        """Add token ids to the cache's first entry, and return all of its ids. The layers have the later entries.

        As an entry, the ids follow whatever transformers does to a cache, such as reordering it in a beam search.
        """
        if not cache.get_seq_length():
            cache.layers = [DynamicLayer() for _ in range(1 + self.settings.layers)]
        entry = input_ids[:, None, :, None]
        return cache.update(entry, entry, 0)[0].flatten(1)

    def _batch_coords(self, tokens: Tensor, real: Tensor, given: Tensor | None) -> Tensor:
        """Return [batch, time, axes]: the coordinates that were given, or else those of each row's real tokens."""
        shape = (*real.shape, len(self.settings.axes))
        if given is None:
            given = real.new_zeros(shape, dtype=torch.long)
            for row in real.any(dim=1).nonzero()[:, 0]:
                found = self.coords_of(tokens[row, real[row]].cpu().numpy())
                given[row, real[row]] = torch.from_numpy(found).to(real.device)
        elif given.shape not in (shape, shape[1:], (1, *shape[1:])):
            raise HropeError(f"coords must be {list(shape)}, with the columns {', '.join(self.settings.axes)}.")
        return given.to(real.device).expand(shape)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, coords: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """As in `Run.generate`, the model sees each row's last `context` tokens."""
        if coords is not None:
            raise HropeError("generate derives the coordinates from the tokens, and takes no coords.")
        real = _real_tokens(input_ids, attention_mask)
        wanted = {name: kwargs.get(name) for name in ("output_attentions", "output_hidden_states")}
        wanted["logits_to_keep"] = 1

        # Once the window slides, every token has lost some of its context, so its cached key and value are wrong.
        # A user's label rule may change earlier labels too.
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        fits = real.sum(dim=1).max() <= self.settings.context
        if cache is not None and fits and real[:, -1].all() and not self._has_own_rule:
            uncached = input_ids[:, cache.get_seq_length() :]
            return {"input_ids": uncached, "attention_mask": real, "cache": cache} | wanted

        windows = []
        labels = []
        for row, is_real in zip(input_ids, real, strict=True):
            tokens = row[is_real].cpu()
            if not len(tokens):
                raise HropeError("A prompt is empty. To start a new document, give the end-of-text token.")
            start = max(0, len(tokens) - self.settings.context)
            found = self.labeller(self._structure(tokens.numpy()), start, len(tokens), ("text", start))
            windows.append(tokens[start:])
            labels.append(torch.from_numpy(found))
        padded = pad_sequence(windows, batch_first=True, padding_value=-1, padding_side="left").to(self.device)
        coords = pad_sequence(labels, batch_first=True, padding_side="left")
        return {"input_ids": padded, "attention_mask": padded >= 0, "coords": coords} | wanted

    def coords_of(self, tokens: np.ndarray) -> np.ndarray:
        """Return the coordinates [time, axes] of one text. No row depends on a later token."""
        stream = self._structure(tokens)
        coords = self.labeller(stream, 0, len(tokens), ("text", 0))
        if self._has_own_rule:  # it sees the whole window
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
        # While the model generates, each text is one of the recent texts with one more token.
        ids = tuple(tokens.tolist())
        text = self._recent_texts.pop(ids[:-1], None)
        text = text or GrowingText(self.text_encoder, segmenter.layout, segmenter.axes, end_of_text)
        for token in ids[len(text.tokens) :]:
            text.append(token)
        self._recent_texts[ids] = text
        if len(self._recent_texts) > _MOST_RECENT_TEXTS:
            self._recent_texts.popitem(last=False)
        return text.stream


def _part_of(whole: Tensor, index: tuple) -> Tensor:
    """Return the part of a tensor that the caller asked about, which leaves out a graft's start token.

    The part is written back, so that what the pass computes from `whole` has a gradient for the part.
    """
    if whole[index].shape == whole.shape:
        return whole
    part = whole[index].clone()
    whole[index] = part
    return part


def _check_positions(position_ids: Tensor, real: Tensor, new: slice) -> None:
    """Tools pass positions that count the real tokens, or all columns. Any others would be ignored in silence."""
    for counted in (real, torch.ones_like(real)):
        plain = counted.cumsum(dim=1)[:, new] - 1
        if (position_ids == plain)[real[:, new]].all():
            return
    raise HropeError("position_ids must count each row's tokens from 0. For other positions, pass coords.")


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
        raise HropeError("input_ids and attention_mask must be [batch, time], and the mask covers cached tokens too.")
    return mask.bool()
