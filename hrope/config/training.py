"""The settings of one training job."""

from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from data_modules.settings import CorpusSettings
from hrope.config.model import BelowOne, ModelSettings
from hrope.core.plugins import Plugin, plugins_in
from hrope.core.settings import Fraction, Settings

Seed = Annotated[int, Field(ge=0, lt=2**63)]

_SHORT_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
# Lightning's callbacks that only watch. Any other may change a run's result, so it is part of its identity.
_WATCHING_CALLBACKS = {
    "DeviceStatsMonitor",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
    "Timer",
}


class MuonSettings(Settings):
    """Muon on the blocks' matrices. Its learning rates are multiples of `optim.lr`, and so follow the scale."""

    rate: PositiveFloat = 1.0  # of those matrices, whose updates are scaled to the size of AdamW's
    adamw_rate: PositiveFloat = 1.0  # of the embeddings and all else, which stay with AdamW
    momentum: BelowOne = 0.95
    iterations: Annotated[PositiveInt, Field(le=20)] = 5  # of Newton-Schulz, which makes an update orthogonal


class OptimSettings(Settings):
    """The optimiser and its schedule. With `_target_`, any further keys become that optimiser's arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str | None = Field(default=None, alias="_target_")  # such as torch.optim.SGD; None is fused AdamW
    lr: PositiveFloat = 6e-4  # the peak learning rate
    warmup_steps: NonNegativeInt = 200  # of a linear rise to the peak, under every schedule
    schedule: Literal["cosine", "linear", "constant"] = "cosine"  # what follows the warm-up
    stable_fraction: BelowOne = 0.0  # of the steps after the warm-up, that stay at the peak before the decay
    final_lr_fraction: Fraction = 0.1  # of the peak, where a cosine or linear decay ends
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.95)  # for any optimiser that has them
    weight_decay: NonNegativeFloat = 0.1  # on the matrices alone
    clip: PositiveFloat | None = 1.0  # the largest norm of the whole gradient
    muon: MuonSettings | None = None

    def is_default(self, key: str) -> bool:
        return getattr(self, key) == OptimSettings.model_fields[key].default

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> "OptimSettings":
        if self.target is None and self.model_extra:
            key, value = next(iter(self.model_extra.items()))
            raise ValidationError.from_exception_data(
                "optim", [{"type": "extra_forbidden", "loc": (key,), "input": value}]
            )
        if self.schedule == "constant" and self.final_lr_fraction != 1 and not self.is_default("final_lr_fraction"):
            raise ValueError("optim.schedule=constant has no decay, so optim.final_lr_fraction would do nothing")
        if self.schedule == "constant" and self.stable_fraction:
            raise ValueError("optim.schedule=constant has no decay to put off. Set optim.stable_fraction=0")
        if self.muon and self.target:
            raise ValueError(
                f"optim._target_={self.target} would replace Muon. Use recipe=standard, or optim.muon=null"
            )
        return self


class EvaluationDefaults(Settings):
    """What suits a run's scale. `evaluate.py` uses these where it is told nothing else."""

    min_pairs: PositiveInt = 2000  # of tokens, that a cell of the well needs
    max_windows: PositiveInt | None = 16  # measured in each document; None: all
    max_documents: PositiveInt | None = 500  # held-out documents that are measured; None: all


class LoggerSettings(Settings):
    """Where metrics and reports go, besides their own folders."""

    name: Literal["wandb", "tensorboard", "none"] = "none"  # metrics.csv is written with each
    project: str | None = None  # None: wandb's own setting, or else "hrope"
    entity: str | None = None  # a wandb user or team; None: wandb's own setting
    mode: Literal["auto", "online", "offline"] = "auto"  # auto: wandb's own setting, and offline without a login
    tags: tuple[str, ...] = ()  # for wandb, besides the model, corpus and scale


class TrainSettings(Settings):
    """The settings of train.py, for one job."""

    model: ModelSettings = ModelSettings()
    corpus: CorpusSettings = CorpusSettings()
    task: str | None = None  # a built-in task, or a function's dotted name, in place of the corpus
    optim: OptimSettings = OptimSettings()
    seed: Seed = 0  # of the initial weights, the batches, the dropout and any random labels
    steps: Annotated[PositiveInt, Field(le=10**9)] = 5000  # updates of the weights
    batch_size: Annotated[PositiveInt, Field(le=2**16)] = 16  # windows in a step, over all devices
    validate_every: PositiveInt = 250  # steps; the last step is validated too
    validation_windows: PositiveInt | None = 256  # evenly spread over the validation split; None: all of it
    init_from: str | None = None  # a run folder or weights file to start from
    tag: str | None = None  # starts a separate run with otherwise equal settings

    # The rest says where and how a run is computed, and is no part of its identity.
    scale_name: str = "custom"  # what folders and reports call this size
    recipe_name: str = "standard"  # and this way of training
    variant: str = ""  # the overrides that set this run apart, such as "optim.lr=0.001"; wandb's names show them
    run_root: str = "runs"  # the folder that holds the run folders
    cache_dir: str | None = None  # for corpus stores; None: $HROPE_CACHE, else ~/.cache/hrope
    micro_batch_size: PositiveInt | None = None  # windows on a device at once; None: what suits it
    activation_checkpointing: bool | Literal["auto"] = False  # saves memory; auto: if activations would not fit
    compile: bool | Literal["auto"] = "auto"  # whether to use torch.compile; auto: on CUDA, if it works
    checkpoint_every: PositiveInt | None = 250  # steps between saves of resume.pt; None: five minutes
    snapshots: tuple[NonNegativeInt, ...] = ()  # steps whose weights are kept
    log_every: PositiveInt = 10  # steps between rows of metrics
    probe_documents: NonNegativeInt = 16  # on which each validation looks at the well; 0: it does not
    # Runs to train again. In a job, it is the folder of the one run that the job repeats.
    repeat: str | None = Field(default=None, exclude=True)
    allow_code: bool = Field(default=False, exclude=True)  # whether those runs may import the code that they name
    dry_run: bool = False  # list the jobs and their cost instead of training
    evaluation: EvaluationDefaults = EvaluationDefaults()
    logger: LoggerSettings = LoggerSettings()
    trainer: dict[str, Any] = {}  # see TrainerOptions in training/options.py

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.model.context

    @property
    def precision(self) -> str:
        """The precision as far as the settings decide it. "auto" leaves it to the device.

        A graft trains in float32. A pretrained model's logits can be near 1,000, as pythia-70m's are, and half
        precision then rounds its gradient to noise.
        """
        asked = str(self.trainer.get("precision", "auto"))
        return "32-true" if asked == "auto" and self.model.graft else asked

    def with_precision(self, precision: str) -> "TrainSettings":
        return self.model_copy(update={"trainer": self.trainer | {"precision": precision}})

    @property
    def active_callbacks(self) -> list[dict[str, Any]]:
        """The configured callbacks that may change the result, as EarlyStopping does."""

        def only_watches(target: str) -> bool:
            return target.startswith("pytorch_lightning.") and target.rpartition(".")[2] in _WATCHING_CALLBACKS

        return [entry for entry in self.trainer.get("callbacks", ()) if not only_watches(entry["_target_"])]

    @property
    def outside_code(self) -> list[Plugin]:
        """The encoding, label rules, task, optimiser and callbacks whose source is part of the identity.

        That leaves out torch's and Lightning's own, so that a run is still found after an upgrade.
        """
        task = {"_target_": self.task} if self.task and "." in self.task else None
        named = plugins_in([task, self.optim.model_dump(), self.active_callbacks])
        outside = [plugin for plugin in named if not plugin.target.startswith(("torch.", "pytorch_lightning."))]
        return self.model.plugins + outside

    @property
    def copied_code(self) -> list[Plugin]:
        """The code that a run keeps a copy of: also the corpus's reader, which acts only through the text."""
        return [*self.outside_code, *plugins_in(self.corpus.model_dump())]

    @field_validator("trainer")
    @classmethod
    def _one_spelling(cls, trainer: dict[str, Any]) -> dict[str, Any]:
        """Equal settings must give one identity: precisions get their long names, and callbacks become a list."""
        trainer = dict(trainer)
        precision = str(trainer.get("precision"))
        if precision in _SHORT_PRECISIONS:
            trainer["precision"] = _SHORT_PRECISIONS[precision]
        callbacks = trainer.pop("callbacks", None) or []
        if isinstance(callbacks, dict):  # a single one, or several by name
            callbacks = [callbacks] if "_target_" in callbacks else list(filter(None, callbacks.values()))
        if not all(isinstance(entry, dict) and isinstance(entry.get("_target_"), str) for entry in callbacks):
            raise ValueError(
                "each of trainer.callbacks needs a _target_, as in "
                "'+trainer.callbacks=[{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_loss}]'"
            )
        if callbacks:
            trainer["callbacks"] = callbacks
        return trainer

    @model_validator(mode="after")
    def _snapshots_are_reached(self) -> "TrainSettings":
        late = [step for step in self.snapshots if step > self.steps]
        if late:
            raise ValueError(f"the snapshots {late} lie beyond steps={self.steps}. Remove them or train longer")
        return self
