"""A trained model, with everything that is needed to use it and to measure it; and how runs are opened."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from tokenizers import Tokenizer
from torch import Tensor

from data_modules.build.cache import cached_stores
from data_modules.build.overlap import Overlap, find_overlap
from data_modules.heldout import Window, cut_window
from data_modules.settings import SPLITS, Layout
from data_modules.store import Store
from data_modules.store.encoder import TOKENIZER_FILE
from data_modules.store.stream import TokenStream
from data_modules.store.tokens import token_texts
from data_modules.tasks.examples import TaskExamples
from hrope.core.errors import HropeError
from hrope.core.files import file_digest
from hrope.core.plugins import NotAllowed, Plugin, Sources, not_allowed
from hrope.core.seeds import derive_rng, digest
from hrope.encodings.build import Traits, find_traits
from hrope.model.capture import NextToken
from hrope.model.graft import build_model
from hrope.model.labels import Labeller
from hrope.model.subject import Subject
from hrope.model.transformer import Transformer
from hrope.runs.folder import MOST_REPEATS, Manifest, RunFolder, initial_weights_file, read_manifest, weights_metadata
from hrope.runs.identity import describe
from hrope.runs.listing import run_folders
from hrope.runs.structure import GrowingText
from hrope.runs.weights import read_weights


class Run(Subject):
    """A run folder at one checkpoint. The weights are read when `model` is first used.

    >>> run = hrope.load_run(folder)
    >>> tokens, coords = run.encode("One paragraph.\\n\\nAnd another.")
    >>> coords[-1, 0], run.attention(tokens, coords).shape[2:] == (len(tokens), len(tokens))
    (tensor(1), True)
    """

    has_corpus = True
    _unchecked: int | None = None  # how many documents `use_corpus` could not compare with the training text

    def __init__(
        self, folder: Path, checkpoint: str | int = "last", device: str = "cpu", allow_code: bool = False
    ) -> None:
        self.folder = folder
        self.checkpoint = checkpoint
        self.device = device
        self.allow_code = allow_code
        self.name = folder.resolve().name
        self.measurements = folder / "measurements"
        self.files = RunFolder(folder)
        self.manifest = manifest = self.files.read_manifest()
        self.corpus = self.training_corpus = self.files.open_corpus(manifest)
        self.description = describe(manifest)
        self.settings = settings = manifest.config
        self.task = settings.task
        self.seed = settings.seed
        self.defaults = settings.evaluation
        self.attention_shape = settings.model.layers, settings.model.heads
        self.context = self.training_context = settings.model.context
        self.axes = list(settings.model.axes)

    def __repr__(self) -> str:
        return f"<Run {self.folder}, checkpoint {self.checkpoint}>"

    # The checkpoints

    @cached_property
    def _files_by_step(self) -> dict[int, Path | None]:
        """The weights of step 0 need no file, unless the run began from other weights: they follow from the seed."""
        files = {weights_metadata(file)["step"]: file for file in self.files.weights_files()}
        return {0: None, **files} if self.settings.init_from is None else {**files}

    def has_step(self, step: int) -> bool:
        return step in self._files_by_step

    @property
    def kept_steps(self) -> list[int]:
        """The first step, the snapshots' steps and the last. The best is left out, since each seed has its own."""
        return [step for step, file in self._files_by_step.items() if file != self.files.weights_file("best")]

    def at(self, checkpoint: str | int) -> "Run":
        """Return this run at another checkpoint, on the same corpus."""
        other = type(self)(self.folder, checkpoint, self.device, self.allow_code)
        other.corpus = self.corpus
        other._unchecked = self._unchecked
        other.description = self.description
        return other

    @cached_property
    def weights_path(self) -> Path | None:
        """The file of this checkpoint, or None for untrained weights. A step may be that of "last" or "best"."""
        path = self.files.weights_file(self.checkpoint)
        if self.checkpoint in ("last", "best") or path.is_file():
            return path
        steps = {str(step): file for step, file in sorted(self._files_by_step.items())}
        if str(self.checkpoint) not in steps:
            raise HropeError(
                f"{self.name} has no checkpoint '{self.checkpoint}'. Choices: last, best, {', '.join(steps)}. "
                "Train with snapshots=[...] to keep other steps."
            )
        return steps[str(self.checkpoint)]

    @cached_property
    def step(self) -> int:
        return weights_metadata(self.weights_path)["step"] if self.weights_path else 0

    @cached_property
    def fingerprint(self) -> str:
        weights = self.weights_path and file_digest(self.weights_path)
        return digest([self.manifest.identity, weights, self.corpus.info.fingerprint])

    # The model, and the user's code that it needs

    def allow(self, plugin: Plugin | None) -> Sources:
        """Let a piece of the user's code load, in the version that this run was trained with. Return its sources."""
        if plugin is None:
            return {}
        if not self.allow_code:
            raise not_allowed(self.name, plugin)
        return plugin.use_version(self.manifest.code[plugin.target], self.files.code_folder)

    @cached_property
    def model(self) -> Transformer:
        settings = self.settings.model
        self.allow(settings.outside_encoding)
        model = build_model(settings, self.training_corpus.info.vocab_size, self.manifest.auto_bases, self.seed)
        if self.weights_path:
            is_exact = self.manifest.device == "cpu" and not settings.graft
            read_weights(self.weights_path).load_into(model, self.weights_path, is_exact)
        return model.to(self.device).eval()

    @cached_property
    def traits(self) -> Traits:
        settings = self.settings.model
        self.allow(settings.outside_encoding)
        traits = find_traits(settings, self.manifest.auto_bases)
        if not settings.graft:
            return traits
        axes = *traits.rotary_axes, "token"  # the base model rotates by the token, with frequencies of its own
        return replace(traits, rotary_axes=axes, continuous_axes=axes, interpolates=True, is_scalable=False)

    @cached_property
    def labeller(self) -> Labeller:
        for plugin in self.settings.model.plugins:
            self.allow(plugin)
        return Labeller(self.settings.model, self.training_corpus.info.lengths, self.seed)

    def sees(self, axis: str) -> bool:
        return self.settings.model.sees(axis)

    def top_frequency(self, axis: str) -> float:
        return self.settings.model.axes[axis].top if self.sees(axis) else 1.0

    # The held-out text

    def use_corpus(self, store: Store, cache_dir: str | None = None) -> None:
        """Take the held-out windows from a store, less the documents that repeat this model's training text.

        Random labels keep the density that they were trained at.
        """
        if file_digest(store.folder / TOKENIZER_FILE) != file_digest(self.training_corpus.folder / TOKENIZER_FILE):
            raise HropeError(f"{store.folder} has another tokenizer than {self.name}. Give corpus.path= instead.")
        Labeller(self.settings.model, store.info.lengths, self.seed)  # raises if an axis has no labels there
        overlaps = _overlaps(store, self.manifest, self.training_corpus, cache_dir)
        self.corpus = store.without(name for overlap in overlaps for name in overlap.repeats)
        self._unchecked = max(overlap.unchecked for overlap in overlaps)
        vars(self).pop("fingerprint", None)

    def windows(self, split: str = "test") -> Iterator[Window]:
        """Yield the held-out windows that the analyses see by default."""
        if self._unchecked is None:
            self.use_corpus(self.corpus)
        return super().windows(split)

    def window(
        self, document: TokenStream, name: str, start: int, stop: int, rule: tuple[str, str] | None = None
    ) -> Window:
        labeller = self.labeller.with_rule(*rule) if rule else self.labeller
        return cut_window(document, name, start, stop, labeller, self.settings.model.indexing, self.axes)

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
            trained = getattr(self.training_corpus.info.settings, key)
            evaluated = getattr(self.corpus.info.settings, key)
            if trained != evaluated:
                yield f"{model} was trained with corpus.{key}={trained} but is evaluated with {evaluated}"
        if self.manifest.repeated_share > MOST_REPEATS:
            yield f"over {MOST_REPEATS:.0%} of the test examples of size 1 also occur in training, as the task has few"

    # A user's own text

    @property
    def tokenizer(self) -> Tokenizer:
        return self.training_corpus.encoder.tokenizer

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        """Return the text that each token adds."""
        return token_texts(self.tokenizer, tokens)

    def read(self, text: str, layout: Layout | None = None) -> TokenStream:
        """Cut a text into tokens, sentences and paragraphs, as the training corpus was cut."""
        store = self.training_corpus
        return self._with_every_axis(store.encoder.encode_text(text, layout or store.info.layout))

    def structure_of(self, tokens: Tensor, layout: Layout | None = None) -> TokenStream:
        text = self.decode(tokens)
        store = self.training_corpus
        return self._with_every_axis(store.encoder.structure_of(tokens.tolist(), text, layout or store.info.layout))

    def _with_every_axis(self, stream: TokenStream) -> TokenStream:
        """Give the label 0 on each further axis of the corpus that the text does not show."""
        for axis in self.training_corpus.info.axes:
            stream.labels.setdefault(axis, 0 * stream.sentence_starts)
        return stream

    def encode(self, text: str, layout: Layout | None = None) -> tuple[Tensor, Tensor]:
        """Return the tokens [time] and coordinates [time, axes] of a text. `layout` replaces the corpus's."""
        return self._inputs(self.read(text, layout), 0)

    def _inputs(self, stream: TokenStream, start: int) -> tuple[Tensor, Tensor]:
        """Return the tokens and coordinates of a text from `start` on, on the model's device."""
        window = self.window(stream, "text", start, len(stream))
        return window.tokens.to(self.device), window.coords.to(self.device)

    def generate(
        self, prompt: str, max_tokens: int = 50, temperature: float = 0.8, seed: int = 0, layout: Layout | None = None
    ) -> str:
        """Return the prompt and its continuation, up to a document's end. `temperature=0` takes the likeliest tokens.

        An empty prompt starts a new document. New sentences and paragraphs get their coordinates as they are written.
        The model sees the last `context` tokens.
        """
        if max_tokens < 0 or not 0 <= temperature < math.inf:
            raise HropeError(f"max_tokens and temperature cannot be negative, but are {max_tokens} and {temperature}.")
        corpus = self.training_corpus
        end_of_text = int(corpus.split("validation").stream.tokens[-1])
        text = GrowingText(corpus.encoder, layout or corpus.info.layout, corpus.info.axes, end_of_text)
        if prompt.strip():
            text.begin_with(self.read(prompt, layout))
        else:
            text.append(end_of_text)  # in training, a document follows the end of the document before
        given = len(text.tokens)

        rng = derive_rng(seed, "generate")
        next_token = NextToken(self.model)
        for length in range(given, given + max_tokens):
            start = max(0, length - self.context)
            # Once the window slides, every token has lost some of its context, so its cached key and value are wrong.
            logits = next_token.logits(*self._inputs(text.stream, start), use_cache=not start).cpu().numpy()
            token = int((logits + temperature * rng.gumbel(size=len(logits))).argmax())  # a draw from the softmax
            if token == end_of_text:
                break
            text.append(token)
        hidden = 0 if prompt.strip() else 1  # the end-of-text token in front is not decoded
        return prompt + "".join(self.token_texts(text.tokens[hidden:])[given - hidden :])


class TaskRun(Run):
    """A run that was trained on a task. It has examples where other runs have text, and no tokenizer.

    `encode` reads an example with a paragraph on each line, and `windows` gives the examples of size 1.
    """

    task: str
    corpus: TaskExamples

    def _refuse_text(self, *_: Any, **__: Any) -> NoReturn:
        raise HropeError(f"{self.name} was trained on task={self.task}, so it has no tokenizer and reads no text.")

    structure_of = generate = _refuse_text
    tokenizer = property(_refuse_text)

    def use_corpus(self, store: Store, cache_dir: str | None = None) -> None:
        if store is not self.corpus:
            self._refuse_text()

    def windows_of(self, document: TokenStream, name: str, rule: tuple[str, str] | None = None) -> Iterator[Window]:
        yield self.window(document, name, 0, len(document), rule)

    def read(self, text: str, layout: Layout | None = None) -> TokenStream:
        return self.corpus.read(text).stream

    def token_texts(self, tokens: Sequence[int]) -> list[str]:
        return self.corpus.token_texts(tokens)

    def decode(self, tokens: Tensor | Sequence[int] | int) -> str:
        return "".join(self.token_texts(torch.as_tensor(tokens).reshape(-1).tolist())).strip()


def _overlaps(store: Store, manifest: Manifest, own: Store, cache_dir: str | None) -> list[Overlap]:
    """Compare a store with a run's training text, and with the text of each run whose weights the run began from.

    `own` is the run's copy of its corpus. That copy lacks the training text, which is looked for in `places`.
    """
    config = manifest.config
    places = [store.folder]
    if config.corpus.store:
        places.append(Path(config.corpus.store).expanduser())
    for cache in dict.fromkeys((cache_dir, config.cache_dir)):
        places += cached_stores(own.info.fingerprint, cache)
    own.check_against(places)
    overlaps = [find_overlap(store, own, places, cache_dir)]

    if config.init_from is None:
        return overlaps
    try:
        weights = initial_weights_file(config.init_from)
        files = RunFolder.holding(weights)
        parent = files.read_manifest()
        if parent.identity == manifest.identity or file_digest(weights)[:16] != manifest.initial_weights:
            return overlaps
        parents_corpus = Store(files.corpus_folder)
    except (HropeError, OSError):  # the earlier run is gone
        return overlaps
    return overlaps + _overlaps(store, parent, parents_corpus, cache_dir)


def load_run(path: str | Path, checkpoint: str | int = "last", device: str = "cpu", allow_code: bool = False) -> Run:
    """Open a run folder, in eval mode. `checkpoint` is "last", "best" or a step.

    A run that was trained with an encoding or a label rule from outside hrope imports it only with `allow_code`.

    >>> hrope.load_run(folder, checkpoint="best").settings.model.name
    'hierarchical'
    """
    if re.fullmatch(r"[\w.-]+/[\w.-]+", str(path)) and not Path(path).parent.exists():
        raise HropeError(f"There is no folder {path}. For a model of the Hub, use hrope.load_pretrained.")
    folder = Path(path).expanduser()
    kind = TaskRun if read_manifest(folder).config.task else Run
    run = kind(folder, checkpoint, device, allow_code)
    run.corpus.checked(SPLITS[1:])
    run.model  # noqa: B018 (a damaged run, or one whose outputs have changed, should fail here)
    return run


def find_runs(places: Sequence[str], checkpoint: str | int, allow_code: bool) -> tuple[list[Run], dict[str, str]]:
    """Return the usable runs at or below these places, and for each other run folder the reason to leave it out."""
    runs = []
    seen: dict[str, Path] = {}
    left_out = {}
    for folder in run_folders(places):
        try:
            manifest = read_manifest(folder)
            if manifest.status != "finished":
                raise HropeError(
                    f"Unfinished: {manifest.status} at step {manifest.step} of {manifest.config.steps}. "
                    + (manifest.error or "Its training command continues it.")
                )
            run = load_run(folder, checkpoint, "cpu", allow_code)
            run.release()  # the weights have been checked, and those of many runs would not fit into memory
            run.labeller  # noqa: B018 (raises if a label rule is not allowed)
            # Equal settings can have two identities: one run may name the precision that the other got by default.
            own = run.description
            keys = manifest.identity, digest([own.role, own.settings, own.training_fingerprint, run.seed])
            for key in keys:
                if key in seen:
                    raise HropeError(f"It has the same settings and seed as {seen[key]}, and would count twice.")
            seen |= dict.fromkeys(keys, folder)
            runs.append(run)
        except NotAllowed:  # a report without these runs would answer another question
            raise
        except HropeError as error:
            left_out[str(folder)] = str(error)
    if not runs:
        reasons = "".join(f"\n  {folder}: {reason}" for folder, reason in left_out.items())
        raise HropeError(
            f"No finished run under {', '.join(places)}. Train one first, or name its folder with runs=<folder>."
            + reasons
        )
    return runs, left_out
