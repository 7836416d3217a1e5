"""A causal language model from the Hub or a folder, as a subject of the analyses."""

from collections.abc import Iterator
from functools import cached_property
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
from hrope.encodings.interface import UNROTATED
from hrope.encodings.traits import Traits
from hrope.model.base_models import folder_content, load, load_language_model
from hrope.model.capture import Continuation, KVCache, next_token_losses
from hrope.model.decoder import prepend_start
from hrope.model.scores import ScoreFactors
from hrope.model.subject import Subject
from hrope.pretrained.layers import FAMILIES, walk


class Pretrained(Subject):
    """A transformers model. It is fed reading order alone, so its displacements are those of the true paragraphs.

    If its tokenizer puts a start token before a text, the model reads one before each window. No result includes it.
    """

    seed, step, training_context = 0, None, None
    defaults = EvaluationDefaults(min_pairs=200, max_windows=3, max_documents=120)

    def __init__(
        self, name: str, context: int = 512, corpus: CorpusSettings | None = None, cache_dir: str | None = None
    ) -> None:
        folder = Path(name).expanduser()
        self.name, self._location = name, str(folder) if folder.is_dir() else name
        self.device, self.axes = "cpu", list(BUILT_IN_AXES)
        self.description = Description(name, "pretrained")
        self.measurements = cache_root(cache_dir) / "measurements"
        try:
            self._tokenizer = load_named(self._location)
        except HropeError as error:
            raise HropeError(
                f"pretrained={name} is neither a folder with a tokenizer.json nor a model that the Hub would "
                f"give ({' '.join(str(error.__cause__).split())[:200]}). Check the name and your connection."
            ) from error
        self._config = load("AutoConfig", self._location)
        if self._config.model_type not in FAMILIES:
            raise HropeError(f"{name} is a {self._config.model_type} model. Choices: {', '.join(FAMILIES)}.")
        self.attention_shape = self._config.num_hidden_layers, self._config.num_attention_heads
        self.start_token = start_token(self._location)
        self._start_length = int(self.start_token is not None)
        self.context = min(context, self.traits.position_limit or context)
        self.has_corpus = corpus is not None
        if corpus is not None:
            self.corpus = open_store(corpus.for_evaluation(self._location), cache_dir)
            if self.corpus.encoder.tokenizer.get_vocab() != self._tokenizer.get_vocab():
                raise HropeError(f"{self.corpus.folder} has another tokenizer than {name}. Give corpus.path= instead.")

    @cached_property
    def traits(self) -> Traits:
        limit = self._config.max_position_embeddings - self._start_length
        if self._config.model_type == "gpt2":
            return Traits(is_additive=True, position_limit=limit)
        return Traits(rotary_axes=("token",), continuous_axes=("token",), position_limit=limit)

    @cached_property
    def model(self) -> Any:
        return load_language_model(self._location, attn_implementation="eager").to(self.device).eval()

    @cached_property
    def fingerprint(self) -> str:
        folder = Path(self._location)
        if not folder.is_dir():
            from transformers.utils import cached_file

            folder = Path(cached_file(self._location, "config.json")).parent  # named after the commit
            content = [self._location, folder.name]
        else:
            content = folder_content(folder)
        corpus = self.corpus.info.fingerprint if self.has_corpus else None
        return digest([content, self.context, corpus, *[self.start_token] * self._start_length])

    def sees(self, axis: str) -> bool:
        return axis == "token"

    def frequencies(self) -> dict[str, Tensor]:
        """The model's own buffer, so partial and scaled rotary encodings come out as they are applied."""
        return {"token": self.model.base_model.rotary_emb.inv_freq} if self.traits.rotary_axes else {}

    def position_table(self) -> Tensor:
        return self.model.base_model.wpe.weight.detach()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def window(
        self, document: TokenStream, name: str, start: int, stop: int, rule: tuple[str, str] | None = None
    ) -> Window:
        coords = np.outer(np.arange(stop - start), np.arange(len(self.axes)) == TOKEN_COLUMN)
        return cut_window(document, name, start, stop, lambda *_: coords, "nested", self.axes)

    @cached_property
    def _encoder(self) -> Encoder:
        return self.corpus.encoder if self.has_corpus else untrained_encoder(self.tokenizer)

    def encode(self, text: str, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
        """The text is tokenised as it stands. The model is fed the token column alone; the others show the text's."""
        tokens = torch.tensor(self.tokenizer.encode(text, add_special_tokens=False).ids, dtype=torch.int64)
        true = self.structure_of(tokens, text, layout).coordinates(0, len(tokens), "nested")
        coords = np.stack((true["paragraph"], true["sentence"], np.arange(len(tokens))), axis=1)
        return tokens.to(self.device), torch.from_numpy(coords).to(self.device)

    def structure_of(self, tokens: Tensor, text: str | None = None, layout: Layout | None = None) -> TokenStream:
        text = self.decode(tokens) if text is None else text
        return self._encoder.structure_of(tokens.tolist(), text, layout or "blank_lines")

    def _inputs(self, tokens: Tensor, coords: Tensor, continues: bool = False) -> tuple[Tensor, Tensor]:
        """Token ids and positions [batch, time]. Any start token comes first, unless the text `continues` a prefix."""
        tokens, coords = prepend_start(None if continues else self.start_token, tokens, coords)
        positions = torch.atleast_2d(coords[..., TOKEN_COLUMN]).to(self.device) + self._start_length
        tokens, positions = torch.broadcast_tensors(tokens.to(self.device), positions)
        return tokens, positions

    def score_factors(self, tokens: Tensor, coords: Tensor) -> ScoreFactors:
        layers = [logits._replace(bias=None) for _, logits in walk(self.model, *self._inputs(tokens, coords)) if logits]
        rotated = 2 * len(self.frequencies().get("token", ()))  # the first channels of a head
        owners = ["token"] * rotated + [UNROTATED] * (layers[0].keys.shape[-1] - rotated)
        return ScoreFactors(layers, [owners for _ in layers], self._start_length)

    def log_attention_by_layer(
        self, tokens: Tensor, coords: Tensor, first_query: int = 0, cache: KVCache | None = None
    ) -> Iterator[Tensor]:
        skipped = self._start_length
        for _, logits in walk(self.model, *self._inputs(tokens, coords)):
            if logits:
                yield logits.block(slice(skipped + first_query, None)).log_softmax(dim=-1)[..., skipped:]

    @torch.no_grad()
    def token_losses(self, tokens: Tensor, coords: Tensor) -> Tensor:
        inputs, positions = self._inputs(tokens[..., :-1], coords[..., :-1, :])
        options = {"attention_mask": torch.ones_like(inputs), "position_ids": positions, "use_cache": False}
        hidden = self.model.base_model(inputs, **options).last_hidden_state[:, self._start_length :]
        return next_token_losses(hidden, self.model.get_output_embeddings().weight, tokens.to(self.device))

    def after_prefix(self, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
        from transformers import DynamicCache

        once = DynamicCache()
        if self._start_length + len(prefix_tokens):
            for _ in walk(self.model, *self._inputs(prefix_tokens, prefix_coords), once):
                pass

        def continuation(tokens: Tensor, coords: Tensor) -> Iterator[Tensor]:
            cache = DynamicCache()
            for index, layer in enumerate(once.layers):
                cache.update(*(part.expand(len(tokens), -1, -1, -1) for part in (layer.keys, layer.values)), index)
            return (state for state, _ in walk(self.model, *self._inputs(tokens, coords, continues=True), cache))

        return continuation


def load_pretrained(name: str, device: str = "cpu") -> Pretrained:
    """A transformers model from a Hub id or a folder, with a run's `encode`, `decode`, `attention` and `scores`.

    >>> model = hrope.load_pretrained("EleutherAI/pythia-70m")
    >>> list(model.scores(*model.encode("One paragraph.\\n\\nAnd another.")))
    ['token', 'unrotated']
    """
    model = Pretrained(str(name))
    model.device = device
    return model
