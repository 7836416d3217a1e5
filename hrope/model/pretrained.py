"""A causal language model from the Hub or a folder, as a subject of the analyses."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from data_modules.build.cache import cache_root, open_store
from data_modules.build.tokenizer import load_named, start_token
from data_modules.heldout import Window, cut_window
from data_modules.settings import BUILT_IN_AXES, TOKEN_COLUMN, CorpusSettings, Layout
from data_modules.store.encoder import Encoder, untrained_encoder
from data_modules.store.stream import TokenStream
from hrope.config import Description, EvaluationDefaults, ModelSettings
from hrope.core.errors import HropeError, one_line
from hrope.core.seeds import digest
from hrope.encodings.build import Traits
from hrope.encodings.interface import UNROTATED
from hrope.model.attention import Observer
from hrope.model.base_models import folder_content, import_transformers, load, load_language_model
from hrope.model.graft import register_attention
from hrope.model.subject import Subject
from hrope.model.transformer import Transformer

_FINAL_NORMS = {"llama": "norm", "qwen2": "norm", "gpt_neox": "final_layer_norm", "gpt2": "ln_f"}  # by family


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
                f"give ({one_line(error.__cause__)}). Check the name and your connection."
            ) from error
        config = self._config = load("AutoConfig", self._location)
        if config.model_type not in _FINAL_NORMS:
            raise HropeError(f"{name} is a {config.model_type} model. Choices: {', '.join(_FINAL_NORMS)}.")
        self.attention_shape = config.num_hidden_layers, config.num_attention_heads
        self.start_token = start_token(self._location)
        self._position_limit = config.max_position_embeddings - int(self.start_token is not None)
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
        start = [] if self.start_token is None else [self.start_token]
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

    @property
    def transformer(self) -> Transformer:
        return _AsTransformer(self.model, self.start_token)


class _AsTransformer(Transformer):
    """A transformers model behind the interface of ours, so that one piece of code reads the attention of both.

    We call the layers ourselves. transformers would keep the attention weights of every layer, which may have
    underflowed, and would give the last state only after the final norm.
    """

    allows_cache = True

    def __init__(self, whole: Any, start_token: int | None) -> None:
        nn.Module.__init__(self)
        config = whole.config
        self.whole = whole
        self.start_token = start_token
        self.settings = ModelSettings.model_construct(layers=config.num_hidden_layers, heads=config.num_attention_heads)
        self.final_norm = getattr(whole.base_model, _FINAL_NORMS[config.model_type])

    @property
    def head(self) -> Tensor:
        return self.whole.get_output_embeddings().weight

    def residual_stream(
        self, tokens: Tensor, coords: Tensor, observer: Observer | None = None, *_: Any, **__: Any
    ) -> Iterator[Tensor]:
        base = self.whole.base_model
        queries = tokens.shape[1]
        keys = coords.shape[1]
        positions = coords[:, -queries:, TOKEN_COLUMN] + self.start_length  # a start token is at position 0
        x = base.get_input_embeddings()(tokens)
        if base.config.model_type == "gpt2":
            x = x + base.wpe(positions)
            layers = base.h
        else:
            rotation = base.rotary_emb(x, positions)
            layers = [partial(layer, position_embeddings=rotation) for layer in base.layers]
        yield x

        kinds = getattr(base.config, "layer_types", None)
        for number, layer in enumerate(layers):
            bias = None
            if kinds and kinds[number] == "sliding_attention":
                bias = x.new_full((1, 1, queries, keys), -math.inf).tril(keys - queries - base.config.sliding_window)
            base.set_attn_implementation(register_attention())
            try:
                x = layer(x, observer=observer, bias=bias)
            finally:  # the user may call `model` too, and expects transformers' own attention
                base.set_attn_implementation("eager")
            yield x

    def channel_axes(self, layer: int) -> list[str]:
        base = self.whole.base_model
        rotated = 2 * len(base.rotary_emb.inv_freq) if hasattr(base, "rotary_emb") else 0
        channels = getattr(base.config, "head_dim", None) or base.config.hidden_size // self.settings.heads
        return ["token"] * rotated + [UNROTATED] * (channels - rotated)


def load_pretrained(name: str, device: str = "cpu") -> Pretrained:
    """Load a transformers model from a Hub id or a folder, with a run's `encode`, `decode`, `attention` and `scores`.

    >>> model = hrope.load_pretrained("EleutherAI/pythia-70m")
    >>> list(model.scores(*model.encode("One paragraph.\\n\\nAnd another.")))
    ['token', 'unrotated']
    """
    model = Pretrained(str(name))
    model.device = device
    return model
