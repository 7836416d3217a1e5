"""A trained model, with everything that is needed to use it and to measure it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from data_modules.heldout import Window, cut_window
from data_modules.settings import Layout
from data_modules.store import Store
from data_modules.store.decoding import token_texts
from data_modules.store.encoder import TOKENIZER_FILE
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError
from hrope.core.files import file_digest
from hrope.core.plugins import Plugin, not_allowed
from hrope.core.seeds import digest
from hrope.core.user_code import Sources
from hrope.encodings.build import encoding_maker, shape_of
from hrope.encodings.traits import Traits, find_traits
from hrope.model.build import build_model
from hrope.model.capture import Continuation, KVCache, after_prefix, log_attention_by_layer, next_token_losses
from hrope.model.decoder import Decoder
from hrope.model.scores import ScoreFactors
from hrope.model.subject import Subject
from hrope.positions.labels import Labeller
from hrope.runs.checkpoints import Checkpoints
from hrope.runs.generation import generate
from hrope.runs.identity import describe
from hrope.runs.manifest import CODE_FOLDER, CORPUS_FOLDER, read_manifest
from hrope.runs.training_text import overlaps
from hrope.runs.weights import load_trained, weights_step


class Run(Subject):
    """A run folder at one checkpoint. The weights are read when `model` is first used.

    >>> run = hrope.load_run(folder)
    >>> tokens, coords = run.encode("One paragraph.\\n\\nAnd another.")
    >>> coords[-1, 0], run.attention(tokens, coords).shape[2:] == (len(tokens), len(tokens))
    (tensor(1), True)
    """

    def __init__(
        self, folder: Path, checkpoint: str | int = "last", device: str = "cpu", allow_code: bool = False
    ) -> None:
        self.folder, self.checkpoint, self.device, self.allow_code = folder, checkpoint, device, allow_code
        self.manifest = read_manifest(folder)
        self.settings = self.manifest.config
        self.task = self.settings.task
        self.corpus = self.training_corpus = self._open_corpus()
        self._unchecked: int | None = None  # how many documents `use_corpus` could not compare with the training text
        self.description = describe(self.manifest)
        self.attention_shape = self.settings.model.layers, self.settings.model.heads
        self.name, self.seed = folder.resolve().name, self.settings.seed
        self.context, self.axes = self.settings.model.context, list(self.settings.model.axes)
        self.defaults = self.settings.evaluation
        self.measurements = folder / "measurements"
        self.checkpoints = Checkpoints(folder, starts_from_seed=self.settings.init_from is None)
        self.has_corpus, self.training_context = True, self.context

    def __repr__(self) -> str:
        return f"<Run {self.folder}, checkpoint {self.checkpoint}>"

    def _open_corpus(self) -> Store:
        store = Store(self.folder / CORPUS_FOLDER)
        if store.info.fingerprint != self.manifest.corpus_fingerprint:
            raise HropeError(
                f"{store.folder} is damaged, or is not the corpus that this run was trained on. The run's "
                "training command restores it."
            )
        return store

    def allow(self, plugin: Plugin | None) -> Sources:
        """Let some outside code of this run load in the version that it was trained with, and return its sources."""
        if plugin and not self.allow_code:
            raise not_allowed(self.name, plugin)
        return plugin.use_version(self.manifest.code[plugin.target], self.folder / CODE_FOLDER) if plugin else {}

    @cached_property
    def traits(self) -> Traits:
        model = self.settings.model
        self.allow(model.outside_encoding)
        traits = find_traits(encoding_maker(model, self.manifest.auto_bases), shape_of(model))
        if not model.graft:
            return traits
        axes = (*traits.rotary_axes, "token")  # its base rotates by the token, with frequencies that we leave alone
        return replace(traits, rotary_axes=axes, continuous_axes=axes, interpolates=True, is_scalable=False)

    def has_step(self, step: int) -> bool:
        return step in self.checkpoints

    @property
    def kept_steps(self) -> list[int]:
        return self.checkpoints.steps

    def at(self, checkpoint: str | int) -> "Run":
        """This run, on the same corpus, at another checkpoint."""
        other = type(self)(self.folder, checkpoint, self.device, self.allow_code)
        other.corpus, other._unchecked, other.description = self.corpus, self._unchecked, self.description
        return other

    @cached_property
    def weights_path(self) -> Path | None:
        return self.checkpoints.file(self.checkpoint)

    @cached_property
    def step(self) -> int:
        return weights_step(self.weights_path) if self.weights_path else 0

    @cached_property
    def fingerprint(self) -> str:
        weights = self.weights_path and file_digest(self.weights_path)
        return digest([self.manifest.identity, weights, self.corpus.info.fingerprint])

    @cached_property
    def model(self) -> Decoder:
        self.allow(self.settings.model.outside_encoding)
        vocab_size = self.training_corpus.info.vocab_size
        model = build_model(self.settings.model, vocab_size, self.manifest.auto_bases, self.seed)
        if self.weights_path:
            load_trained(model, self.weights_path, self.manifest.device)
        return model.to(self.device).eval()

    def use_corpus(self, store: Store, cache_dir: str | None = None) -> None:
        """Take the held-out windows from a store, less the documents that repeat this model's training text.

        Random labels keep the density that they were trained at.
        """
        if file_digest(store.folder / TOKENIZER_FILE) != file_digest(self.training_corpus.folder / TOKENIZER_FILE):
            raise HropeError(f"{store.folder} has another tokenizer than {self.name}. Give corpus.path= instead.")
        Labeller(self.settings.model, store.info.lengths, self.seed)  # raises if an axis has no labels there
        found = list(overlaps(store, self.manifest, self.training_corpus, cache_dir))
        self.corpus = store.without(name for overlap in found for name in overlap.repeats)
        self._unchecked = max(overlap.unchecked for overlap in found)
        vars(self).pop("fingerprint", None)

    def windows(self, split: str = "test") -> Iterator[Window]:
        """The held-out windows that the analyses see by default."""
        if self._unchecked is None:
            self.use_corpus(self.corpus)
        return super().windows(split)

    def caveats(self) -> Iterator[str]:
        model = self.description.model
        if self.checkpoint == "last" and self.manifest.overfitting():
            yield f"{model} has overfitted: its last validation loss is well above that of checkpoint=best"
        if self._unchecked:
            yield (
                f"{self._unchecked:,} held-out documents could not be compared with the training text of {model}, "
                "because the store that it was trained on is not in the cache"
            )
        for key in ("headings", "separators"):
            trained, now = (getattr(store.info.settings, key) for store in (self.training_corpus, self.corpus))
            if trained != now:
                yield f"{model} was trained with corpus.{key}={trained} but is evaluated with {now}"

    @cached_property
    def labeller(self) -> Labeller:
        for plugin in self.settings.model.plugins:
            self.allow(plugin)
        return Labeller(self.settings.model, self.training_corpus.info.lengths, self.seed)

    def read(self, text: str, layout: Layout | None = None) -> TokenStream:
        """A text in tokens, sentences and paragraphs, prepared as the training corpus was."""
        store = self.training_corpus
        return self._with_every_axis(store.encoder.encode_text(text, layout or store.info.layout))

    def structure_of(self, tokens: Tensor) -> TokenStream:
        store, text = self.training_corpus, self.decode(tokens)
        return self._with_every_axis(store.encoder.structure_of(tokens.tolist(), text, store.info.layout))

    def _with_every_axis(self, stream: TokenStream) -> TokenStream:
        for axis in self.training_corpus.info.axes:
            stream.labels.setdefault(axis, 0 * stream.sentence_starts)
        return stream

    def encode(self, text: str, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
        """Tokens [time] and the coordinates [time, axes] that the model is fed. `layout` replaces the corpus's."""
        stream = self.read(text, layout)
        window = self.window(stream, "text", 0, len(stream))
        return window.tokens.to(self.device), window.coords.to(self.device)

    def generate(
        self, prompt: str, max_tokens: int = 50, temperature: float = 0.8, seed: int = 0, layout: Layout | None = None
    ) -> str:
        """The prompt and its continuation, up to the end of a document. `temperature=0` takes the likeliest tokens.

        An empty prompt starts a new document. New sentences and paragraphs get their coordinates as they are written.
        The model sees the last `context` tokens.
        """
        return generate(self, prompt, max_tokens, temperature, seed, layout)

    def score_factors(self, tokens: Tensor, coords: Tensor) -> ScoreFactors:
        cache = KVCache(keeps_logits=True)
        for _ in self.log_attention_by_layer(tokens, coords[None], 0, cache):
            pass
        return ScoreFactors.left_by(cache, self.model)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.training_corpus.encoder.tokenizer

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds."""
        return token_texts(self.tokenizer, tokens)

    def window(
        self, document: TokenStream, name: str, start: int, stop: int, rule: tuple[str, str] | None = None
    ) -> Window:
        labeller = self.labeller if rule is None else self.labeller.with_rule(*rule)
        return cut_window(document, name, start, stop, labeller, self.settings.model.indexing, self.axes)

    def sees(self, axis: str) -> bool:
        return self.settings.model.sees(axis)

    def top_frequency(self, axis: str) -> float:
        return self.settings.model.axes[axis].top if self.sees(axis) else 1.0

    def frequencies(self) -> dict[str, Tensor]:
        return self.model.frequencies()

    def position_table(self) -> Tensor:
        table = self.model.encoding().embed({"token": torch.arange(self.context, device=self.device)[None]})
        if table is None:
            raise HropeError(f"{self.name} adds no position table to its embeddings.")
        return table[0].detach()

    def after_prefix(self, prefix_tokens: Tensor, prefix_coords: Tensor) -> Continuation:
        return after_prefix(self.model, prefix_tokens, prefix_coords)

    def log_attention_by_layer(
        self, tokens: Tensor, coords: Tensor, first_query: int = 0, cache: KVCache | None = None
    ) -> Iterator[Tensor]:
        return log_attention_by_layer(self.model, tokens.to(self.device), coords.to(self.device), first_query, cache)

    @torch.no_grad()
    def token_losses(self, tokens: Tensor, coords: Tensor) -> Tensor:
        tokens, coords = tokens.to(self.device), coords.to(self.device)
        batch = torch.atleast_2d(tokens)
        hidden = self.model.hidden(batch[:, :-1], coords.expand(*batch.shape, -1)[:, :-1])
        return next_token_losses(hidden, self.model.head, tokens)
