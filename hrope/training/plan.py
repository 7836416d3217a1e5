"""Plan a training job: settle its settings, prepare its corpus, and find its identity and its folder.

With a built-in scheme, this imports no torch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from data_modules.build.cache import open_store
from data_modules.build.tokenizer import load_named
from data_modules.store import Store
from data_modules.tasks.examples import TaskExamples, draw_examples
from data_modules.windows import check_trainable
from hrope.config import ModelSettings, TrainSettings
from hrope.config.model import ExtendedFrom
from hrope.core.errors import HropeError, log
from hrope.core.files import atomic_write, file_digest
from hrope.core.plugins import relative_path
from hrope.model.base_models import with_base
from hrope.model.labels import Labeller, with_sentence_rule
from hrope.runs.folder import Inputs, Manifest, RunFolder, initial_weights_file, weights_metadata
from hrope.runs.identity import identity, run_folder


@dataclass(frozen=True)
class Outcome:
    """How a job ended. The `detail` of a finished or skipped job is its folder."""

    status: Literal["finished", "skipped", "interrupted", "failed", "not started"]
    detail: str = ""
    exit_code: int = 0


@dataclass(frozen=True)
class Job:
    """A planned job. Its settings are final."""

    settings: TrainSettings
    store: Store
    inputs: Inputs
    identity: str
    folder: Path

    @property
    def files(self) -> RunFolder:
        return RunFolder(self.folder)

    def earlier_manifest(self) -> Manifest | None:
        """Return the manifest of an earlier start of this job, if there was one."""
        if not self.files.manifest_file.exists():
            return None
        manifest = self.files.read_manifest()
        if manifest.identity != self.identity:
            raise HropeError(f"{self.folder} holds a run with other settings. Move it away, or use tag=<name>.")
        return manifest

    def is_finished(self) -> bool:
        manifest = self.earlier_manifest()
        if manifest is None or manifest.status != "finished":
            return False
        try:
            self.files.check_weights(self.files.weights_file())
        except HropeError:  # the job restores the weights from its checkpoint, or trains them again
            return False
        return True

    def copy_inputs(self) -> None:
        """Copy the user's code into the run's folder, and all that an evaluation needs of the corpus or the task."""
        for plugin in self.settings.copied_code:
            for name, source in plugin.sources().items():
                path = self.files.code_folder / relative_path(name, source)
                if not path.is_file() or path.read_bytes() != source.text:
                    with atomic_write(path) as file:
                        file.write(source.text)
        self.store.copy_held_out(self.folder if self.settings.task else self.files.corpus_folder)

    def reuse(self) -> None:
        """Restore a finished run's inputs, and raise a HropeError if today's code gives its weights other outputs."""
        self.copy_inputs()
        if "sample" in weights_metadata(self.files.weights_file()):
            from hrope.runs.run import load_run  # here, since it needs torch

            load_run(self.folder, allow_code=True)


def plan_job(settings: TrainSettings) -> Job:
    """This prepares the corpus, since the corpus's content is part of the run's identity."""
    settings = with_base(settings)
    if settings.repeat:
        for plugin in settings.copied_code:
            plugin.pin_copy(RunFolder(Path(settings.repeat)).code_folder)
    for plugin in settings.outside_code:
        plugin.sources()  # first, since this drops any version from before an edit
    if settings.model.encoding and not settings.repeat:  # a run's own settings have their axes declared already
        from hrope.encodings.build import with_declared_axes  # here, since it needs torch

        settings = settings.model_copy(update={"model": with_declared_axes(settings.model)})
    settings, store = with_task(settings) if settings.task else _with_corpus(settings)
    settings = settings.model_copy(update={"model": with_sentence_rule(settings.model, store.info.lengths)})
    if settings.model.extension:
        settings = settings.model_copy(update={"model": _extended(settings, store)})
    code = {plugin.target: plugin.source_digest() for plugin in settings.outside_code}
    initial_weights = settings.init_from and file_digest(initial_weights_file(settings.init_from))[:16]
    inputs = Inputs(corpus_fingerprint=store.info.fingerprint, code=code, initial_weights=initial_weights)
    key = _identity_by_precision(settings, inputs)
    return Job(settings, store, inputs, key, run_folder(settings, key))


def with_task(settings: TrainSettings) -> tuple[TrainSettings, TaskExamples]:
    """Draw the task's fixed examples. The longest example of size 1 gives the context."""
    assert settings.task
    examples = draw_examples(settings.task)
    model = settings.model.model_copy(update={"context": examples.longest(1)})
    return settings.model_copy(update={"model": model, "corpus": examples.info.settings}), examples


def _with_corpus(settings: TrainSettings) -> tuple[TrainSettings, Store]:
    """Open or build the corpus's store, and check that the model can be trained on it."""
    store = open_store(settings.corpus, settings.cache_dir)
    graft = settings.model.graft
    if graft and graft.shape:
        if store.encoder.tokenizer.get_vocab() != load_named(settings.corpus.tokenizer).get_vocab():
            raise HropeError(f"{store.folder} has another tokenizer. Prepare it with corpus.tokenizer={graft.source}")
        if store.info.vocab_size > graft.shape.vocab_size:
            raise HropeError(
                f"graft={graft.source} has {graft.shape.vocab_size} embeddings, but its tokenizer.json, with an "
                f"end-of-text token, has {store.info.vocab_size} tokens. Give the model its own tokenizer."
            )
    if settings.corpus.store is not None:  # a prepared store brings its own settings
        corpus = store.info.settings.model_copy(update={"store": settings.corpus.store})
        settings = settings.model_copy(update={"corpus": corpus})
    for warning in store.info.warnings:
        log.warning(warning)
    check_trainable(len(store.split("train").stream), settings.model.context)
    store.split("validation")  # raises if that split is empty
    return settings, store


def _extended(settings: TrainSettings, store: Store) -> ModelSettings:
    """Record the context of `init_from`, and the axes that `model.extension` scales. They are those of `length`."""
    from hrope.encodings.build import find_traits

    model = settings.model
    asked = f"model.extension={model.extension}"
    if settings.init_from is None:
        raise HropeError(f"{asked} scales the positions of a trained model. Name its run with init_from=<folder>.")
    earlier = RunFolder.holding(initial_weights_file(settings.init_from)).read_manifest().config.model
    context = (earlier.extended_from or earlier).context
    if model.context <= context:
        raise HropeError(f"{asked} needs a model.context above {context}, on which init_from was first trained.")
    spans = Labeller(model, store.info.lengths, settings.seed).spans(context)
    traits = find_traits(model, None)
    if model.extension == "interpolated":
        axes = traits.continuous_axes
    else:
        axes = traits.rotary_axes if traits.is_scalable else ()
    spans = {axis: span for axis, span in spans.items() if axis in axes}
    if not spans or traits.indexes_a_table:
        raise HropeError(f"The encoding of {model.title} has nothing that {asked} can scale. Leave that setting out.")
    return model.model_copy(update={"extended_from": ExtendedFrom(context=context, spans=spans)})


def _identity_by_precision(settings: TrainSettings, inputs: Inputs) -> str:
    """A run under `precision=auto` is the same run as one that names the precision which it got, and no other."""
    as_named = identity(settings.with_precision(settings.precision), inputs)
    if settings.precision == "auto" or run_folder(settings, as_named).exists():
        return as_named
    as_auto = identity(settings.with_precision("auto"), inputs)
    files = RunFolder(run_folder(settings, as_auto))
    if not files.manifest_file.exists():
        return identity(settings, inputs)
    return as_auto if files.read_manifest().precision == settings.precision else as_named
