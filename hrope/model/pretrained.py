"""A causal language model from the Hub or a folder, as a subject of the analyses."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from data_modules.build.cache import cache_root, open_store
from data_modules.build.tokenizer import load_named, start_token
from data_modules.heldout import Window, cut_window
from data_modules.settings import BUILT_IN_AXES, TOKEN_COLUMN, CorpusSettings, Layout
from data_modules.store.encoder import Encoder, untrained_encoder
from data_modules.store.stream import TokenStream
from hrope.config import Description, EvaluationDefaults
from hrope.core.errors import HropeError
from hrope.core.seeds import digest
from hrope.encodings.build import Traits
from hrope.encodings.interface import UNROTATED
from hrope.model.attention import Logits, fused_attention, mask_later_keys
from hrope.model.base_models import GRAFT_FAMILIES, folder_content, import_transformers, load, load_language_model
from hrope.model.capture import Continuation, KVCache, ScoreFactors
from hrope.model.graft import register_attention
from hrope.model.loss import next_token_losses
from hrope.model.subject import Subject
from hrope.model.transformer import prepend_start

_FAMILIES = (*GRAFT_FAMILIES, "gpt2")


class Pretrained(Subject):
    """A transformers model. It is fed reading order alone, so its displacements are those of the true paragraphs.

    If its tokenizer puts a start token before a text, the model reads one before each window. No result includes it.
    """

    seed = 0
    step = None
    training_context = None
    device = "cpu"
    axes = list(BUILT_IN_AXES)
    defaults = EvaluationDefaults(min_pairs=200, max_windows=3, max_documents=120)

    def __init__(
        self, name: str, context: int = 512, corpus: CorpusSettings | None = None, cache_dir: str | None = None
    ) -> None:
        folder = Path(name).expanduser()
        self.name = name
        self._location = str(folder) if folder.is_dir() else name
        self.description = Description(name, "pretrained")
        self.measurements = cache_root(cache_dir) / "measurements"
        try:
            self._tokenizer = load_named(self._location)
        except HropeError as error:
            raise HropeError(
                f"pretrained={name} is neither a folder with a tokenizer.json nor a model that the Hub would "
                f"give ({' '.join(str(error.__cause__).split())[:200]}). Check the name and your connection."
            ) from error
        config = self._config = load("AutoConfig", self._location)
        if config.model_type not in _FAMILIES:
            raise HropeError(f"{name} is a {config.model_type} model. Choices: {', '.join(_FAMILIES)}.")
        self.attention_shape = config.num_hidden_layers, config.num_attention_heads
        self.start_token = start_token(self._location)
        self._start_length = int(self.start_token is not None)
        self._position_limit = config.max_position_embeddings - self._start_length
        self.context = min(context, self._position_limit)
        self.has_corpus = corpus is not None
        if corpus:
            self.corpus = open_store(corpus.for_evaluation(self._location), cache_dir)
            if self.corpus.encoder.tokenizer.get_vocab() != self._tokenizer.get_vocab():
                raise HropeError(f"{self.corpus.folder} has another tokenizer than {name}. Give corpus.path= instead.")

    @cached_property
    def model(self) -> Any:
        return load_language_model(self._location, attn_implementation="eager").to(self.device).eval()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def traits(self) -> Traits:
        if self._config.model_type == "gpt2":
            return Traits(is_additive=True, position_limit=self._position_limit)
        return Traits(rotary_axes=("token",), continuous_axes=("token",), position_limit=self._position_limit)

    @cached_property
    def fingerprint(self) -> str:
        folder = Path(self._location)
        if folder.is_dir():
            content = folder_content(folder)
        else:  # the Hub's client keeps a file in a folder that is named after the commit
            config = import_transformers().utils.cached_file(self._location, "config.json")
            content = [self._location, Path(config).parent.name]
        corpus = self.corpus.info.fingerprint if self.has_corpus else None
        start = [self.start_token] if self._start_length else []
        return digest([content, self.context, corpus, *start])

    def sees(self, axis: str) -> bool:
        return axis == "token"

    def frequencies(self) -> dict[str, Tensor]:
        """These are the model's own buffer, so partial and scaled rotary encodings come out as they are applied."""
        return {"token": self.model.base_model.rotary_emb.inv_freq} if self.traits.rotary_axes else {}

    def position_table(self) -> Tensor:
        return self.model.base_model.wpe.weight.detach()

    def window(
        self, document: TokenStream, name: str, start: int, stop: int, rule: tuple[str, str] | None = None
    ) -> Window:
        coords = np.outer(np.arange(stop - start), np.arange(len(self.axes)) == TOKEN_COLUMN)
        return cut_window(document, name, start, stop, lambda *_: coords, "nested", self.axes)

    @cached_property
    def _encoder(self) -> Encoder:
        return self.corpus.encoder if self.has_corpus else untrained_encoder(self.tokenizer)

    def encode(self, text: str, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
        """The text is tokenised as it stands. The model is fed the token column alone; the others describe the text."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
        true = self._encoder.structure_of(tokens, text, layout or "blank_lines").coordinates(0, len(tokens), "nested")
        coords = np.stack((true["paragraph"], true["sentence"], np.arange(len(tokens))), axis=1)
        return torch.tensor(tokens, dtype=torch.int64, device=self.device), torch.from_numpy(coords).to(self.device)

    def structure_of(self, tokens: Tensor) -> TokenStream:
        return self._encoder.structure_of(tokens.tolist(), self.decode(tokens), "blank_lines")

    def _inputs(self, tokens: Tensor, coords: Tensor, cached: int = 0) -> list[Tensor]:
        """Return token ids and positions [batch, time]. Any start token comes first, unless a prefix is `cached`."""
        if not cached:
            tokens, coords = prepend_start(self.start_token, tokens, coords)
        positions = torch.atleast_2d(coords[..., TOKEN_COLUMN]).to(self.device) + self._start_length
        return torch.broadcast_tensors(tokens.to(self.device), positions)

    @torch.no_grad()
    def _residual_stream(self, tokens: Tensor, coords: Tensor, cache: KVCache, cached: int = 0) -> Iterator[Tensor]:
        """Yield the embeddings and then each layer's output. `cache` has the `cached` tokens before these.

        We call the layers ourselves. transformers would keep the attention weights of every layer, which may have
        underflowed, and would give the last state only after the final norm.
        """

        def observe(number: int, mask: Tensor, logits: Logits, values: Tensor) -> Tensor:
            logits, values = cache.update(number, cached, logits._replace(bias=mask), values)
            return fused_attention(logits.queries, logits.keys, values, mask, 1)

        tokens, positions = self._inputs(tokens, coords, cached)
        base = self.model.base_model
        x = base.get_input_embeddings()(tokens)
        if self.traits.is_additive:
            x = x + base.wpe(positions)
            layers = base.h
        else:
            rotation = base.rotary_emb(x, positions)
            layers = [partial(layer, position_embeddings=rotation) for layer in base.layers]
        yield x

        time = tokens.shape[1]
        kinds = getattr(self._config, "layer_types", None)
        for number, layer in enumerate(layers):
            mask = mask_later_keys(x.new_zeros(1, 1, time, cached + time))
            if kinds and kinds[number] == "sliding_attention":
                mask += torch.full_like(mask, -math.inf).tril(cached - self._config.sliding_window)
            self.model.set_attn_implementation(register_attention())
            try:
                x = layer(x, observer=partial(observe, number, mask))
            finally:
                self.model.set_attn_implementation("eager")
            yield x

    def _logits_by_layer(self, tokens: Tensor, coords: Tensor) -> Iterator[Logits]:
        cache = KVCache(keeps_keys=False, keeps_logits=True)
        for _ in islice(self._residual_stream(tokens, coords, cache), 1, None):
            yield cache.logits.pop()

    def log_attention_by_layer(
        self, tokens: Tensor, coords: Tensor, first_query: int = 0, cache: KVCache | None = None
    ) -> Iterator[Tensor]:
        skipped = self._start_length
        for logits in self._logits_by_layer(tokens, coords):
            yield logits.block(slice(skipped + first_query, None)).log_softmax(dim=-1)[..., skipped:]

    def score_factors(self, tokens: Tensor, coords: Tensor) -> ScoreFactors:
        layers = [logits._replace(bias=None) for logits in self._logits_by_layer(tokens, coords)]
        rotated = 2 * len(self.frequencies().get("token", ()))  # the first channels of a head
        owners = ["token"] * rotated + [UNROTATED] * (layers[0].keys.shape[-1] - rotated)
        return ScoreFactors(layers, [owners for _ in layers], self._start_length)

    @torch.no_grad()
    def token_losses(self, tokens: Tensor, coords: Tensor) -> Tensor:
        inputs, positions = self._inputs(tokens[..., :-1], coords[..., :-1, :])
        # Without a mask, transformers takes a jump in the positions for the start of another packed sequence.
        mask = torch.ones_like(inputs)
        output = self.model.base_model(inputs, attention_mask=mask, position_ids=positions, use_cache=False)
        hidden = output.last_hidden_state[:, self._start_length :]
        return next_token_losses(hidden, self.model.get_output_embeddings().weight, tokens.to(self.device))

    def after_prefix(self, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
        cache = KVCache()
        cached = self._start_length + len(prefix_tokens)
        if cached:
            list(self._residual_stream(prefix_tokens, prefix_coords, cache))
        return partial(self._residual_stream, cache=cache.of_window(0), cached=cached)


def load_pretrained(name: str, device: str = "cpu") -> Pretrained:
    """Load a transformers model from a Hub id or a folder, with a run's `encode`, `decode`, `attention` and `scores`.

    >>> model = hrope.load_pretrained("EleutherAI/pythia-70m")
    >>> list(model.scores(*model.encode("One paragraph.\\n\\nAnd another.")))
    ['token', 'unrotated']
    """
    model = Pretrained(str(name))
    model.device = device
    return model
