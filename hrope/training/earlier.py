"""Name an earlier run that the same command no longer finds, and say how to continue it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from data_modules.build.cache import cached_store
from hrope.config import TrainSettings
from hrope.core.errors import HropeError
from hrope.runs.identity import flatten, identity, in_short, readable_name
from hrope.runs.manifest import Inputs, Manifest, read_manifest

log = logging.getLogger("hrope")

# What the commands and sweeps of formats 1 and 2 gave a model, where today's give something else.
_OLD_DEFAULTS = {
    "indexing": "nested",
    "axes.sentence.rule": "real",
    "axes.token.rule": "reading_order",
    "graft.start_token": None,
}


def mention_earlier_runs(settings: TrainSettings, inputs: Inputs, root: Path) -> None:
    """A command starts a new run once a default, its base model, its corpus's files or their reading have changed."""
    for folder in sorted(root.glob(f"{readable_name(settings, f'seed{settings.seed}')}-*")):
        with suppress(HropeError):
            earlier = read_manifest(folder)
            then = inputs.model_copy(update={"corpus_fingerprint": earlier.corpus_fingerprint})
            if identity(settings.model_copy(update={"model": earlier.config.model}), then) != earlier.identity:
                continue
            is_other_text = earlier.corpus_fingerprint != inputs.corpus_fingerprint
            changes = list(_of_the_model(settings, earlier, is_other_text))
            changes += [_of_the_corpus(settings, earlier)] if is_other_text else []
            if changes and None not in changes:
                causes, remedies = zip(*filter(None, changes), strict=True)
                log.warning(
                    "This is a new run. An earlier run of this command, %s, %s. To %s, give %s",
                    folder,
                    ", and ".join(dict.fromkeys(causes)),
                    "skip that one or add seeds to it" if earlier.status == "finished" else "finish that one",
                    " ".join(remedies),
                )


# Why an earlier run differs, and the override that finds it again; None if it was simply another command's.
Change = tuple[str, str] | None


def _of_the_model(settings: TrainSettings, earlier: Manifest, is_other_text: bool) -> Iterator[Change]:
    ignored = {"controls": True, "graft": {"shape"}}
    now, then = (flatten(each.model.model_dump(mode="json", exclude=ignored)) for each in (settings, earlier.config))  # type: ignore[arg-type]
    for key in sorted(key for key in now.keys() | then.keys() if now.get(key) != then.get(key)):
        override = f"model.{key}={in_short(then.get(key))}"
        if key == "graft.revision":
            yield "used a base model that has changed since (if it is a folder, restore its files)", override
        elif earlier.format_version < 3 and key in _OLD_DEFAULTS and then.get(key) == _OLD_DEFAULTS[key]:
            yield "used the defaults of an older hrope", override
        elif key == "axes.sentence.rule" and is_other_text:  # rule=auto follows the corpus
            continue
        else:
            yield None
    if settings.precision not in ("auto", earlier.precision):
        yield f"trained in {earlier.precision}, which can ruin a graft", f"trainer.precision={earlier.precision}"


def _of_the_corpus(settings: TrainSettings, earlier: Manifest) -> Change:
    store = cached_store(earlier.corpus_fingerprint, settings.cache_dir) or "<the store that it used>"
    cause = "used the old segments of this corpus (its files have changed, or hrope now reads them differently)"
    remedy = f"corpus.store={store} in place of the corpus's other settings"
    return (cause, remedy) if earlier.config.corpus.is_read_like(settings.corpus) else None
