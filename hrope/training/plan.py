"""What a training job is, where its folder lies and how it can end. A built-in scheme needs no torch for this."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from data_modules.build.cache import open_store
from data_modules.build.tokenizer import load_named
from data_modules.store import Store
from data_modules.tasks.examples import TaskExamples, draw_examples
from data_modules.windows import check_trainable
from hrope.config import TrainSettings
from hrope.core.errors import HropeError
from hrope.core.files import atomic_write
from hrope.core.user_code import relative_path
from hrope.model.base_models import with_base
from hrope.positions.labels import with_sentence_rule
from hrope.runs.identity import identity, inputs_of, run_folder, weights_file
from hrope.runs.integrity import check_weights, weights_metadata
from hrope.runs.manifest import CODE_FOLDER, CORPUS_FOLDER, MANIFEST_FILE, Inputs, Manifest, read_manifest

log = logging.getLogger("hrope")


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "skipped", "interrupted", "failed", "not started"]
    detail: str = ""
    exit_code: int = 0
    has_diverged: bool = False


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    store: Store
    inputs: Inputs
    identity: str
    folder: Path

    def earlier_manifest(self) -> Manifest | None:
        """That of an earlier start of this job, if there was one."""
        if not (self.folder / MANIFEST_FILE).exists():
            return None
        manifest = read_manifest(self.folder)
        if manifest.identity != self.identity:
            raise HropeError(f"{self.folder} holds a run with other settings. Move it away, or use tag=<name>.")
        return manifest

    def copy_inputs(self) -> None:
        """Give the run's folder the user's code, and all that an evaluation needs of the corpus or the task."""
        for plugin in self.settings.outside_code:
            for name, source in plugin.sources().items():
                path = self.folder / CODE_FOLDER / relative_path(name, source)
                if not path.is_file() or path.read_bytes() != source.text:
                    with atomic_write(path) as file:
                        file.write(source.text)
        self.store.copy_held_out(self.folder if self.settings.task else self.folder / CORPUS_FOLDER)

    def is_finished(self) -> bool:
        manifest = self.earlier_manifest()
        if manifest is None or manifest.status != "finished":
            return False
        try:
            check_weights(weights_file(self.folder, "last"))
        except HropeError:  # the job restores them from its checkpoint, or trains them again
            return False
        return True

    def reuse(self) -> None:
        """Restore a finished run's inputs, and raise a HropeError if today's code gives its weights other outputs."""
        self.copy_inputs()
        if "sample" in weights_metadata(weights_file(self.folder, "last")):
            from hrope.runs.discovery import load_run  # here, since it needs torch

            load_run(self.folder, allow_code=True)


def plan_job(settings: TrainSettings) -> Job:
    """Prepares the corpus, since its content is part of the run's identity."""
    settings = with_base(settings)
    for plugin in settings.outside_code:
        plugin.sources()  # first, since it drops any version from before an edit
    if settings.model.encoding:
        from hrope.encodings.build import with_declared_axes  # here, since it needs torch

        settings = settings.model_copy(update={"model": with_declared_axes(settings.model)})
    settings, store = with_task(settings) if settings.task else _with_corpus(settings)
    settings = settings.model_copy(update={"model": with_sentence_rule(settings.model, store.info.lengths)})
    inputs = inputs_of(settings, store.info.fingerprint)
    key = _identity_by_precision(settings, inputs)
    return Job(settings, store, inputs, key, run_folder(settings, key))


def _with_corpus(settings: TrainSettings) -> tuple[TrainSettings, Store]:
    store = open_store(settings.corpus, settings.cache_dir)
    if settings.model.graft:
        _check_tokens_fit(store, settings)
    if settings.corpus.store is not None:
        corpus = store.info.settings.model_copy(update={"store": settings.corpus.store})
        settings = settings.model_copy(update={"corpus": corpus})
    for warning in store.info.warnings:
        log.warning("%s", warning)
    check_trainable(len(store.split("train").stream), settings.model.context)
    store.split("validation")
    return settings, store


def with_task(settings: TrainSettings) -> tuple[TrainSettings, TaskExamples]:
    """Draw the task's fixed examples. The longest of size 1 gives the context."""
    assert settings.task
    examples = draw_examples(settings.task)
    model = settings.model.model_copy(update={"context": examples.longest(1)})
    return settings.model_copy(update={"model": model, "corpus": examples.info.settings}), examples


def _identity_by_precision(settings: TrainSettings, inputs: Inputs) -> str:
    """A run under `precision=auto` is the same run as one that names the precision it got, and no other."""
    own, as_auto, as_named = (
        identity(each, inputs)
        for each in (settings, settings.with_precision("auto"), settings.with_precision(settings.precision))
    )
    folder = run_folder(settings, as_auto)
    if settings.precision == "auto" or run_folder(settings, as_named).exists():
        return as_named
    if not (folder / MANIFEST_FILE).exists():
        return own
    return as_auto if read_manifest(folder).precision == settings.precision else as_named


def _check_tokens_fit(store: Store, settings: TrainSettings) -> None:
    graft = settings.model.graft
    assert graft and graft.shape
    if store.encoder.tokenizer.get_vocab() != load_named(settings.corpus.tokenizer).get_vocab():
        raise HropeError(f"{store.folder} has another tokenizer. Prepare it with corpus.tokenizer={graft.source}")
    if store.info.vocab_size > graft.shape.vocab_size:
        raise HropeError(
            f"graft={graft.source} has {graft.shape.vocab_size} embeddings, but its tokenizer.json, with an "
            f"end-of-text token, has {store.info.vocab_size} tokens. Give the model its own tokenizer."
        )
