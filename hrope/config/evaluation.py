"""The settings of an evaluation, and the description by which it pools and pairs models."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from data_modules.settings import CorpusSettings, Workers
from hrope.config.model import Length
from hrope.config.training import LoggerSettings, Seed
from hrope.core.settings import Fraction, Settings

Checkpoint = Literal["last", "best"] | NonNegativeInt


class Margins(Settings):
    """A difference that lies within its margin gets the verdict "equivalent". With a margin of 0, none does."""

    loss: NonNegativeFloat = 0.02  # nats a token
    accuracy: Fraction = 0.05

    def in_words(self) -> str:
        return f"Equivalent means within {self.loss:g} nats or {self.accuracy:g} of accuracy, by a test of its own."


class EvaluateSettings(Settings):
    """The settings of evaluate.py."""

    runs: str | tuple[str, ...] | None = None  # folders or globs; None: runs/, unless `pretrained` is given
    pretrained: str | None = None  # the Hub id or folder of a transformers model
    pretrained_context: Length = 512  # the length of that model's windows
    corpus: CorpusSettings | None = None  # in place of each run's own
    analysis: dict[str, dict[str, Any]] = {}  # by name, each with its own settings
    split: Literal["test", "validation", "both"] = "test"  # the held-out text that is measured
    # Which weights; a number is a step. auto: the last, or every run's best if any run has overfitted.
    checkpoint: Checkpoint | Literal["auto", "all"] | tuple[Checkpoint, ...] = "auto"
    compare: str | tuple[str, ...] | None = None  # a setting, or several that vary together, whose effect is tested
    trend: str | tuple[str, ...] | None = None  # steps, scale or a size, along which each gap's slope is tested
    # The value that the others are set against; None: the default, or else the lowest. Among models, that is rope.
    baseline: str | None = None
    tune: str | tuple[str, ...] | None = None  # a setting, or several: each model is taken at its own best value
    margin: Margins = Margins()
    labels: dict[str, str] | None = None  # short names for models, corpora and the compared values
    max_windows: PositiveInt | Literal["all"] | None = None  # of a document; None: as the runs' scale says
    max_documents: PositiveInt | Literal["all"] | None = None  # None: as the runs' scale says
    bootstrap_draws: Annotated[int, Field(ge=0, le=100_000)] = 2000  # for boot_low and boot_high
    seed: Seed = 0  # of the bootstrap and of geometry's random choices
    out: str = "reports/latest"  # the report's folder
    device: str = "auto"  # or cpu, mps, cuda, cuda:<index>
    workers: Workers | None = None  # processes; None: one for each GPU, or for every four cores
    allow_code: bool = False  # whether a run may import the outside encoding or label rule that it names
    cache_dir: str | None = None  # as in training
    logger: LoggerSettings = LoggerSettings()

    @model_validator(mode="after")
    def _settings_agree(self) -> "EvaluateSettings":
        if self.logger.name == "tensorboard":
            raise ValueError("logger=tensorboard is for training. An evaluation takes logger=wandb or logger=none")
        if self.baseline is not None and not (self.compared or self.trend):
            raise ValueError("baseline= belongs to a comparison or a trend. Add compare=<setting> or trend=<setting>")
        if self.checkpoint == ():
            raise ValueError("checkpoint=[] names no weights. List some steps, or give checkpoint=all")
        for name in self.tuned:
            if re.fullmatch(r"corpus(\..*)?|task|graft|model\.context|validation_windows", name):
                raise ValueError(
                    f"tune={name} cannot choose a best value. Each value is validated on other text, tokens or "
                    "windows, so their losses per token do not compare. To see what a setting changes, use compare="
                )
            if name in ("seed", "encoding", "model.name", "model.scheme"):
                raise ValueError(f"tune={name} names no setting of a model. Seeds are pooled, and models compared")
            if any(f"{other}.".startswith(f"{name}.") for other in self.compared + self.trended):
                raise ValueError(f"tune={name} keeps one value of what compare= or trend= varies. Give one of the two")
        return self

    @property
    def tuned(self) -> tuple[str, ...]:
        return _as_tuple(self.tune)

    @property
    def trended(self) -> tuple[str, ...]:
        return _as_tuple(self.trend)

    @property
    def compared(self) -> tuple[str, ...]:
        return tuple("model.block" if name == "block" else name for name in _as_tuple(self.compare))

    @property
    def main_checkpoint(self) -> Checkpoint:
        """The checkpoint that the verdicts are about. Of several, that is the latest."""
        asked = self.checkpoint
        if asked == "all" or asked == "auto":
            return "last"
        if not isinstance(asked, tuple):
            return asked
        if "last" in asked:
            return "last"
        return "best" if "best" in asked else max(asked)

    @property
    def run_folders(self) -> tuple[str, ...]:
        if self.runs is None and not self.pretrained:
            return ("runs",)
        return _as_tuple(self.runs)


def _as_tuple(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    return names or ()


@dataclass(frozen=True)
class Description:
    """What decides whether two models may be pooled or paired, and how they are labelled."""

    model: str  # the name in folders and reports
    scale: str
    controls: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key: all that matters but the seed
    trained_on: str | None = None  # the name of the corpus
    training_fingerprint: str | None = None
    recipe: str = "standard"
    role: str = ""  # the `model.name`, which `controls` refer to. With a user's encoding, it only picks the labels
    tuned: tuple[str, ...] = ()  # the keys whose best value `tune=` has chosen; they set no two models apart

    @property
    def untuned(self) -> dict[str, Any]:
        """The settings, without the tuned ones."""
        return {key: value for key, value in self.settings.items() if key not in self.tuned}

    @property
    def presets(self) -> dict[str, str]:
        """The names of the scale and the recipe, unless they are tuned."""
        return {key: getattr(self, key) for key in ("scale", "recipe") if key not in self.tuned}
