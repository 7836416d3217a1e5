"""The LightningModule and the LightningDataModule of a job, before any training."""

import numpy as np
from torch import Tensor

from data_modules.datamodule import BatchPlan, CorpusDataModule
from data_modules.store.encoder import TOKENIZER_FILE
from data_modules.tasks.batches import TaskDataModule
from data_modules.tasks.examples import TaskExamples
from data_modules.windows import validation_starts
from hrope.core.errors import HropeError
from hrope.core.files import file_digest
from hrope.encodings.audit import require_sound
from hrope.encodings.axial import unwrapped_base
from hrope.encodings.build import encoding_maker, shape_of
from hrope.model.build import build_model
from hrope.model.decoder import Decoder
from hrope.positions.labels import Labeller
from hrope.runs.identity import initial_weights_file
from hrope.runs.manifest import CORPUS_FOLDER
from hrope.runs.weights import load_weights, read_weights
from hrope.training.module import LanguageModel
from hrope.training.plan import Job

_WINDOWS_FOR_SPAN = 1000


def build_parts(
    job: Job, micro_batch_size: int, world_size: int, totals: Tensor | None = None
) -> tuple[LanguageModel, CorpusDataModule]:
    """`totals` are those of the checkpoint that the job resumes from."""
    settings = job.settings
    if encoding := settings.model.outside_encoding:
        require_sound(encoding_maker(settings.model), shape_of(settings.model), encoding.name)
    labeller = Labeller(settings.model, job.store.info.lengths, settings.seed)
    bases = {
        name: unwrapped_base(planes, axis.top, _widest_span(job, name))
        for (name, axis), planes in zip(settings.model.axes.items(), settings.model.planes, strict=True)
        if axis.base == "auto"
    }
    model = build_model(settings.model, job.store.info.vocab_size, bases, settings.seed)
    if settings.init_from is not None:
        _start_from(settings.init_from, model, job)
    plan = BatchPlan(
        settings.seed,
        settings.model.context,
        settings.batch_size,
        micro_batch_size,
        settings.steps,
        world_size=world_size,
    )
    # A trial of a few steps should not spend longer on validation than on training.
    windows = settings.validation_windows and min(settings.validation_windows, settings.steps * settings.batch_size)
    module = LanguageModel(
        model,
        settings.optim,
        plan,
        compiled=settings.compile,
        recompute=settings.activation_checkpointing,
        totals=totals,
    )
    return module, (TaskDataModule if settings.task else CorpusDataModule)(job.store, labeller, plan, windows)


def _widest_span(job: Job, axis: str) -> int:
    """Of the true coordinate in a training window, whatever the rule, so that controls get the same base."""
    model = job.settings.model
    if model.axes[axis].rule == "reading_order" or axis not in (*job.store.info.lengths, "token"):
        return model.context
    if isinstance(job.store, TaskExamples):
        streams = (example.stream for example in job.store.examples["train"][1])
        return int(max(np.ptp(each.coordinates(0, len(each), model.indexing)[axis]) for each in streams))
    stream = job.store.split("train").stream
    starts = validation_starts(len(stream), model.context, _WINDOWS_FOR_SPAN)
    spans = (stream.coordinates(s, min(s + model.context, len(stream)), model.indexing)[axis] for s in starts)
    return int(max(map(np.ptp, spans)))


def _start_from(init_from: str, model: Decoder, job: Job) -> None:
    path = initial_weights_file(init_from)
    for folder in () if job.settings.task else path.parents[:2]:
        theirs = folder / CORPUS_FOLDER / TOKENIZER_FILE
        if theirs.is_file() and file_digest(theirs) != file_digest(job.store.folder / TOKENIZER_FILE):
            raise HropeError(
                f"init_from={init_from} was trained with another tokenizer, so its embeddings would mean "
                f"other tokens here. Add corpus.tokenizer={theirs}"
            )
    # Frequencies that only now become learnable start at their fixed values.
    fresh = {name: value for name, value in model.state_dict().items() if ".log_scales." in name}
    load_weights(model, fresh | read_weights(path), path)
