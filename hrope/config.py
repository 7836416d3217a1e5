"""Typed settings of a model and of its training.

A run's identity leaves out every setting that has the default given here. That lets a later
release add settings, and it means that these defaults never change: change `conf/` instead.
"""

from dataclasses import dataclass, field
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

from data_modules.settings import BUILT_IN_AXES, CorpusSettings, Indexing, Workers
from hrope.core.plugins import Plugin, plugins_in
from hrope.core.settings import Fraction, Settings

BelowOne = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=2, le=2**20)]  # of a window, in tokens
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Checkpoint = Literal["last", "best"] | NonNegativeInt
RuleName = Literal["auto", "real", "random", "resampled", "periodic", "constant", "reading_order", "none"]

_SHORT_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
# Lightning's callbacks that only watch. Any other may change a run's result, so it is part of its identity.
_WATCHING_CALLBACKS = {
    *("DeviceStatsMonitor", "LearningRateMonitor", "ModelCheckpoint", "Timer"),
    *("ModelSummary", "RichModelSummary", "RichProgressBar", "TQDMProgressBar"),
}


class AxisSettings(Settings):
    share: Fraction  # of a head's rotary planes, which this axis turns
    # Plane k of n has the frequency top * base ** (-k / n).
    base: Annotated[float, Field(ge=1)] | Literal["auto"] = 100.0
    top: PositiveFloat = 1.0  # the fastest frequency, in radians per unit of the coordinate
    # How its labels are made from the true ones; see positions/labels.py. "auto" is for the sentence axis: it is
    # "real", but "none" in a corpus whose sentences are its paragraphs, where it would show a control those.
    rule: RuleName | Plugin = "real"
    learnable: bool = False  # whether its frequencies are trained


class BaseShape(Settings):
    """What a graft takes from its base model's config.json, under the names that it has there."""

    model_type: str  # its family
    num_hidden_layers: PositiveInt  # blocks
    num_attention_heads: PositiveInt  # in each block
    num_key_value_heads: PositiveInt | None = None  # None: one for each head
    hidden_size: PositiveInt  # the width of the residual stream
    head_dim: PositiveInt | None = None  # None: the width over the heads
    intermediate_size: PositiveInt  # the width inside an MLP
    vocab_size: PositiveInt  # its embeddings, which may outnumber its tokens
    max_position_embeddings: PositiveInt  # its longest context
    tie_word_embeddings: bool = False  # whether the head shares the embeddings

    @property
    def channels(self) -> int:
        """Of a head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads


class GraftSettings(Settings):
    """New planes on each head of a pretrained model."""

    source: str  # its Hub id or folder
    revision: str | None = None  # a branch or commit. A run pins the commit, or the hash of a folder's files
    planes: dict[str, Annotated[int, Field(ge=0, le=256)]] = {"paragraph": 8, "sentence": 0}  # by axis
    train_base: bool = False  # whether the pretrained weights are trained too
    # The id of a token that is read before each window. auto: the one that the model's tokenizer adds, if any.
    start_token: NonNegativeInt | Literal["auto"] | None = None
    shape: BaseShape | None = None  # filled in from the model's config.json

    @property
    def name(self) -> str:
        return self.source.rstrip("/").rpartition("/")[2]


class ModelSettings(Settings):
    name: str = "hierarchical"  # what folders and reports call this model
    controls: tuple[str, ...] = ()  # the names of the models that an evaluation compares it with
    scheme: Literal["rotary", "learned", "sinusoidal", "alibi", "none"] = "rotary"  # how position enters
    indexing: Indexing = "nested"  # nested: sentences count from their paragraph, and tokens from their sentence
    axes: dict[str, AxisSettings] = {  # the coordinates that the model is fed, by name
        "paragraph": AxisSettings(share=0.25),
        "sentence": AxisSettings(share=0.25),
        "token": AxisSettings(share=0.5, base=10_000),
    }
    layers: Annotated[PositiveInt, Field(le=1024)] = 8  # transformer blocks
    heads: PositiveInt = 8  # attention heads in each block
    width: Annotated[PositiveInt, Field(le=2**15)] = 512  # of the residual stream
    context: Length = 1024  # the tokens in a training window
    dropout: BelowOne = 0.1  # on the embeddings and on what each block adds, not on attention
    activation: Literal["gelu", "relu2"] = "gelu"  # in each block's MLP; relu2 is the square of ReLU
    zero_init: bool = False  # whether the projections into the residual stream start at zero
    graft: GraftSettings | None = None  # a pretrained model, in place of the shape above and of the axes' shares

    @field_validator("axes")
    @classmethod
    def _fixed_order(cls, axes: dict[str, AxisSettings]) -> dict[str, AxisSettings]:
        """Put the axes in the order of the coordinates' columns: the built-in ones, then any others by name."""
        if others := [name for name, axis in axes.items() if axis.rule == "auto" and name != "sentence"]:
            raise ValueError(f"rule=auto is for the sentence axis. Give model.axes.{others[0]}.rule=real")
        absent = AxisSettings(share=0, rule="none")
        return {name: axes.get(name, absent) for name in (*BUILT_IN_AXES, *sorted(axes))}

    @model_validator(mode="after")
    def _graft_fits(self) -> "ModelSettings":
        if self.graft is None:
            return self
        if self.activation != "gelu" or self.zero_init:
            raise ValueError("a graft keeps the blocks of its base model. Use recipe=standard")
        axes = [name for name, axis in self.axes.items() if axis.share and name != "token"]
        if self.scheme != "rotary" or not axes:
            choices = "hierarchical, random_axial, periodic_axial or sentence_axial"
            raise ValueError(f"model={self.name} has no axis to graft. Use model={choices}")
        wanted = {name for name, planes in self.graft.planes.items() if planes}
        if not wanted or not wanted <= set(axes):
            raise ValueError(f"model.graft.planes must give planes to some of {', '.join(axes)}, and to nothing else")
        return self

    @model_validator(mode="after")
    def _planes_fit(self) -> "ModelSettings":
        if self.graft:
            return self
        if self.width % (2 * self.heads):
            choices = [n for n in range(1, self.width) if self.width % (2 * n) == 0][:12]
            raise ValueError(
                f"model.width={self.width} does not divide into {self.heads} heads of even size. "
                f"For this width, model.heads can be: {', '.join(map(str, choices)) or 'nothing (it is odd)'}"
            )
        if self.scheme != "rotary":
            if self.axes["token"].rule != "reading_order":
                raise ValueError(f"model.scheme={self.scheme} needs model.axes.token.rule=reading_order")
            return self
        available = self.head_dim // 2
        for name, axis in self.axes.items():
            planes = axis.share * available
            if abs(planes - round(planes)) > 0.05 or (axis.share and not round(planes)):
                raise ValueError(
                    f"model.axes.{name}.share={axis.share:g} is {planes:g} of a head's {available} planes. "
                    f"Use a multiple of {1 / available:g}"
                )
        if sum(self.planes) > available:
            shares = ", ".join(f"{name} {axis.share:g}" for name, axis in self.axes.items())
            raise ValueError(f"the axes' shares ({shares}) add up to more than 1. Lower a model.axes.<axis>.share")
        if self.indexing == "global" and self.axes["token"].rule in ("random", "resampled", "periodic"):
            raise ValueError("a global token index has no boundaries to replace. Use model.indexing=nested")
        return self

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def rotary_dim(self) -> int:
        """The channels of a head that the axes share out: all of them, or those that a graft adds."""
        return 2 * sum(self.planes) if self.graft else self.head_dim

    @property
    def planes(self) -> list[int]:
        if self.graft:
            return [self.graft.planes.get(name, 0) for name in self.axes]
        return [round(axis.share * self.head_dim / 2) for axis in self.axes.values()]

    def sees(self, axis: str) -> bool:
        """Whether that coordinate can change the model's output."""
        if self.scheme != "rotary":
            return axis == "token" and self.scheme != "none"
        if self.graft and not self.graft.planes.get(axis):
            return axis == "token"
        return axis in self.axes and self.axes[axis].share > 0 and self.axes[axis].rule != "none"

    @property
    def plugins(self) -> list[Plugin]:
        return [axis.rule for axis in self.axes.values() if isinstance(axis.rule, Plugin)]


class MuonSettings(Settings):
    """Muon on the blocks' matrices. Its rates are multiples of `optim.lr`, so that they follow the scale."""

    rate: PositiveFloat = 1.0  # of those matrices, whose updates are scaled to the size of AdamW's
    adamw_rate: PositiveFloat = 1.0  # of the embeddings and all else, which stay with AdamW
    momentum: BelowOne = 0.95
    iterations: Annotated[PositiveInt, Field(le=20)] = 5  # of Newton-Schulz, which makes an update orthogonal


class OptimSettings(Settings):
    """The optimiser and its schedule. With `_target_`, any further keys become that optimiser's arguments."""

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str | None = Field(default=None, alias="_target_")  # such as torch.optim.SGD; None is fused AdamW
    lr: PositiveFloat = 6e-4  # the peak rate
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
    name: Literal["wandb", "tensorboard", "none"] = "none"  # metrics.csv is written with each
    project: str | None = None  # None: wandb's own setting, or else "hrope"
    entity: str | None = None  # a wandb user or team; None: wandb's own setting
    mode: Literal["auto", "online", "offline"] = "auto"  # auto: wandb's own setting, and offline without a login
    tags: tuple[str, ...] = ()  # for wandb, besides the model, corpus and scale


class TrainSettings(Settings):
    model: ModelSettings = ModelSettings()
    corpus: CorpusSettings = CorpusSettings()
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
    activation_checkpointing: bool | Literal["auto"] = False  # saves memory; auto: if they would not fit
    compile: bool | Literal["auto"] = "auto"  # whether to use torch.compile; auto: on CUDA, if it works
    checkpoint_every: PositiveInt | None = 250  # steps between saves of resume.pt; None: five minutes
    snapshots: tuple[NonNegativeInt, ...] = ()  # steps whose weights are kept
    log_every: PositiveInt = 10  # steps between rows of metrics
    probe_documents: NonNegativeInt = 16  # on which each validation looks at the well; 0: it does not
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
        """The label rules, optimiser and callbacks whose source is part of the identity.

        That leaves out torch's and Lightning's own, so that a run is still found after an upgrade.
        """
        named = plugins_in([self.optim.model_dump(), self.active_callbacks])
        return [*self.model.plugins, *(p for p in named if not p.target.startswith(("torch.", "pytorch_lightning.")))]

    @field_validator("trainer")
    @classmethod
    def _one_spelling(cls, trainer: dict[str, Any]) -> dict[str, Any]:
        """Equal settings must give one identity: precisions get their long names, and callbacks become a list."""
        trainer = dict(trainer)
        if str(trainer.get("precision")) in _SHORT_PRECISIONS:
            trainer["precision"] = _SHORT_PRECISIONS[str(trainer["precision"])]
        callbacks = trainer.pop("callbacks", None) or []
        if isinstance(callbacks, dict):  # a single one, or several by name
            callbacks = [callbacks] if "_target_" in callbacks else list(filter(None, callbacks.values()))
        if not all(isinstance(entry, dict) and isinstance(entry.get("_target_"), str) for entry in callbacks):
            raise ValueError(
                "each of trainer.callbacks needs a _target_, as in "
                "'+trainer.callbacks=[{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_loss}]'"
            )
        return trainer | ({"callbacks": callbacks} if callbacks else {})

    @model_validator(mode="after")
    def _snapshots_are_reached(self) -> "TrainSettings":
        if late := [step for step in self.snapshots if step > self.steps]:
            raise ValueError(f"the snapshots {late} lie beyond steps={self.steps}. Remove them or train longer")
        return self


class EvaluateSettings(Settings):
    runs: str | tuple[str, ...] | None = None  # folders or globs; None: runs/, unless `pretrained` is given
    pretrained: str | None = None  # the Hub id or folder of a transformers model
    pretrained_context: Length = 512  # the length of that model's windows
    corpus: CorpusSettings | None = None  # in place of each run's own
    analysis: dict[str, dict[str, Any]] = {}  # by name, each with its own settings
    split: Literal["test", "validation", "both"] = "test"  # the held-out text that is measured
    checkpoint: Checkpoint | Literal["all"] | tuple[Checkpoint, ...] = "last"  # which weights; a number is a step
    compare: str | tuple[str, ...] | None = None  # a setting, or several that vary together, whose effect is tested
    baseline: str | None = None  # the value that the others are set against; None: the default, or else the lowest
    labels: dict[str, str] | None = None  # short names for models, corpora and the compared values
    max_windows: PositiveInt | Literal["all"] | None = None  # of a document; None: as the runs' scale says
    max_documents: PositiveInt | Literal["all"] | None = None  # None: as the runs' scale says
    bootstrap_draws: Annotated[int, Field(ge=0, le=100_000)] = 2000  # for boot_low and boot_high
    seed: Seed = 0  # of the bootstrap and of geometry's random choices
    out: str = "reports/latest"  # the report's folder
    device: str = "auto"  # or cpu, mps, cuda, cuda:<index>
    workers: Workers | None = None  # processes; None: one for each GPU, or for every four cores
    allow_code: bool = False  # whether a run may import the outside label rule that it names
    cache_dir: str | None = None  # as in training
    logger: LoggerSettings = LoggerSettings()

    @model_validator(mode="after")
    def _logger_takes_tables(self) -> "EvaluateSettings":
        if self.logger.name == "tensorboard":
            raise ValueError("logger=tensorboard is for training. An evaluation takes logger=wandb or logger=none")
        return self

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> "EvaluateSettings":
        if not self.compared and self.baseline is not None:
            raise ValueError("baseline= belongs to a comparison. Add compare=<setting>")
        if self.checkpoint == ():
            raise ValueError("checkpoint=[] names no weights. List some steps, or give checkpoint=all")
        return self

    @property
    def compared(self) -> tuple[str, ...]:
        return (self.compare,) if isinstance(self.compare, str) else self.compare or ()

    @property
    def main_checkpoint(self) -> Checkpoint:
        """The one that the verdicts are about: of several, the latest."""
        asked = self.checkpoint
        if not isinstance(asked, tuple):
            return "last" if asked == "all" else asked
        return "last" if "last" in asked else "best" if "best" in asked else max(asked)

    @property
    def run_folders(self) -> tuple[str, ...]:
        if self.runs is None:
            return () if self.pretrained else ("runs",)
        return (self.runs,) if isinstance(self.runs, str) else self.runs


@dataclass(frozen=True)
class Description:
    """What decides whether two models may be pooled or paired, and how they are labelled."""

    model: str
    scale: str
    controls: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key: all that matters but the seed
    trained_on: str | None = None  # the name of the corpus
    training_fingerprint: str | None = None
    recipe: str = "standard"
