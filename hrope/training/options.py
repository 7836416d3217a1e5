"""The `trainer.*` settings, checked before any long work."""

import inspect
from typing import Any, Literal

from pydantic import ConfigDict, NonNegativeInt, PositiveInt, field_validator

from data_modules.base import HropeError, Settings, unknown_choice
from hrope.config import TrainSettings
from hrope.validation import parse_settings

# Lightning options that would change a result behind the back of the run's identity, or do nothing here.
_OURS = {
    "steps": ("max_steps", "min_steps", "max_epochs", "min_epochs", "limit_train_batches", "overfit_batches"),
    "scale=tiny": ("fast_dev_run",),
    "optim.clip": ("gradient_clip_val", "gradient_clip_algorithm"),
    "validate_every": ("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps"),
    "validation_windows": ("limit_val_batches",),
    "log_every": ("log_every_n_steps",),
    "logger": ("logger", "callbacks", "barebones"),
    "checkpoint_every": ("enable_checkpointing",),
    "run_root": ("default_root_dir",),
    "trainer.devices": ("use_distributed_sampler", "plugins"),
}


class TrainerOptions(Settings):
    model_config = ConfigDict(extra="allow")

    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"
    devices: PositiveInt | list[NonNegativeInt] | Literal["auto", -1] = 1
    num_nodes: PositiveInt = 1
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    strategy: Literal["auto", "ddp"] = "auto"
    accumulate_grad_batches: PositiveInt | None = None
    enable_progress_bar: bool = True

    @field_validator("precision", mode="before")
    @classmethod
    def _short_form(cls, value: object) -> object:
        return "32-true" if str(value) == "32" else value

    @property
    def extra(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def device_count(self) -> int:
        """Processes on each node."""
        if isinstance(self.devices, list):
            return len(self.devices)
        if self.devices not in ("auto", -1):
            return int(self.devices)
        import torch

        return 1 if self.accelerator == "cpu" else max(1, torch.cuda.device_count())

    def check_names(self) -> None:
        """Only an unusual key is worth the seconds that Lightning takes to import."""
        if self.extra:
            from pytorch_lightning import Trainer

            known = inspect.signature(Trainer).parameters.keys()
            for key in self.extra.keys() - known:
                raise unknown_choice("key", f"trainer.{key}", (f"trainer.{name}" for name in known))

    @classmethod
    def of(cls, settings: TrainSettings) -> "TrainerOptions":
        options = parse_settings(cls, settings.trainer, "trainer")
        for ours, theirs in _OURS.items():
            for key in options.extra.keys() & set(theirs):
                raise HropeError(f"hrope sets trainer.{key} itself. Use {ours} instead.")
        processes = options.device_count * options.num_nodes
        parts = processes * (options.accumulate_grad_batches or 1) * (settings.micro_batch_size or 1)
        if settings.micro_batch_size and options.accumulate_grad_batches:
            raise HropeError("Give micro_batch_size or trainer.accumulate_grad_batches; each decides the other.")
        if settings.batch_size % parts:
            divisors = [n for n in range(1, settings.batch_size + 1) if settings.batch_size % n == 0]
            raise HropeError(
                f"batch_size={settings.batch_size} cannot be shared out evenly. The number of devices times "
                f"micro_batch_size (or trainer.accumulate_grad_batches) is {parts}, and must be one of: "
                f"{', '.join(map(str, divisors))}."
            )
        return options
