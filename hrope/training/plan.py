"""What a training job is, where its folder lies and how it can end. None of this needs torch."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from data_modules.build.cache import cached_store, open_store
from data_modules.build.tokenizer import load_named
from data_modules.store import Store
from data_modules.windows import check_trainable
from hrope.config import TrainSettings
from hrope.core.errors import HropeError
from hrope.model.base_models import with_base
from hrope.runs.identity import identity, inputs_of, readable_name, run_folder, weights_file
from hrope.runs.manifest import MANIFEST_FILE, Inputs, Manifest, read_manifest

log = logging.getLogger("hrope")


@dataclass(frozen=True)
class Outcome:
    status: Literal["finished", "skipped", "interrupted", "failed", "not started"]
    detail: str = ""
    exit_code: int = 0


@dataclass(frozen=True)
class Job:
    settings: TrainSettings
    store: Store
    inputs: Inputs
    folder: Path

    @property
    def identity(self) -> str:
        return identity(self.settings, self.inputs)

    def earlier_manifest(self) -> Manifest | None:
        """That of an earlier start of this job, if there was one."""
        if not (self.folder / MANIFEST_FILE).exists():
            return None
        manifest = read_manifest(self.folder)
        if manifest.identity != self.identity:
            raise HropeError(f"{self.folder} holds a run with other settings. Move it away, or use tag=<name>.")
        return manifest

    def is_finished(self) -> bool:
        manifest = self.earlier_manifest()
        return manifest is not None and manifest.status == "finished" and _is_whole(weights_file(self.folder, "last"))


def _is_whole(weights: Path) -> bool:
    try:
        with safe_open(weights, "np"):
            return True
    except (OSError, SafetensorError):
        return False


def plan_job(settings: TrainSettings) -> Job:
    """Prepares the corpus, since its content is part of the run's identity."""
    settings = with_base(settings)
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
    inputs = inputs_of(settings, store.info.fingerprint)
    job = Job(settings, store, inputs, run_folder(settings, inputs))
    if not job.folder.exists():
        _mention_earlier_runs(job)
    return job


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


def _mention_earlier_runs(job: Job) -> None:
    """The same command starts a new run once the base model, the corpus's files or their reading have changed."""
    settings = job.settings
    for folder in sorted(job.folder.parent.glob(f"{readable_name(settings, f'seed{settings.seed}')}-*")):
        with suppress(HropeError):
            earlier = read_manifest(folder)
            base, before = settings.model.graft, earlier.config.model.graft
            if base and before and base.source == before.source and base.revision != before.revision:
                log.warning(
                    "%s has changed since %s was trained on it. This is a new run. For the old model, give "
                    "model.graft.revision=%s, and restore its files if it is a folder.",
                    *(base.source, folder, before.revision),
                )
            then = job.inputs.model_copy(update={"corpus_fingerprint": earlier.corpus_fingerprint})
            if identity(settings, then) == earlier.identity and earlier.config.corpus.is_read_like(settings.corpus):
                store = cached_store(earlier.corpus_fingerprint, settings.cache_dir) or "<the store that it used>"
                log.warning(
                    "An earlier run with these settings, %s, used the old segments of this corpus: its files have "
                    "changed, or hrope now reads them differently. This is a new run. To %s, give corpus.store=%s "
                    "in place of the corpus's other settings.",
                    folder,
                    "add seeds to that one" if earlier.status == "finished" else "finish that one",
                    store,
                )
