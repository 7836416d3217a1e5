"""The `trainer.*` settings, which are checked before any long work."""

import os
from typing import Any, Literal

from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from hrope.config import TrainSettings
from hrope.core.errors import HropeError, unknown_choice
from hrope.core.settings import Settings, parse_settings

# The keys that go to Lightning's Trainer as they are.
_PASSED_ON = (
    "benchmark",
    "detect_anomaly",
    "deterministic",
    "enable_model_summary",
    "max_time",
    "num_sanity_val_steps",
    "profiler",
)
# Our settings, each with the keys of Lightning's that a user may try in its place.
_REPLACED = {
    "steps": ("max_steps", "min_steps", "max_epochs", "min_epochs", "limit_train_batches", "overfit_batches"),
    "optim.clip": ("gradient_clip_val", "gradient_clip_algorithm"),
    "validate_every": ("val_check_interval", "check_val_every_n_epoch"),
    "validation_windows": ("limit_val_batches",),
    "log_every": ("log_every_n_steps",),
    "logger": ("logger", "barebones"),
    "checkpoint_every": ("enable_checkpointing",),
    "run_root": ("default_root_dir",),
    "trainer.devices": ("use_distributed_sampler", "plugins"),
}


class TrainerOptions(Settings):
    model_config = ConfigDict(extra="allow")  # for the keys in `_PASSED_ON`

    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"  # auto: CUDA, else MPS, else the CPU
    devices: PositiveInt | list[NonNegativeInt] | Literal["auto", -1] = 1  # on each node; auto and -1: all
    num_nodes: PositiveInt = 1  # machines
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"  # auto: the fastest that is safe
    cpu_bf16: bool = False  # whether auto takes bf16 on a CPU that has it natively; the larger scales do
    strategy: Literal["auto", "ddp"] = "auto"  # either is DDP on several devices
    accumulate_grad_batches: PositiveInt | None = None  # another way to give micro_batch_size
    enable_progress_bar: bool = True  # on a terminal; a log file gets a line now and then
    fast_dev_run: bool | NonNegativeInt = False  # try that many micro-batches, and keep nothing
    callbacks: list[dict[str, Any]] = []  # each a _target_ with its arguments

    @classmethod
    def of(cls, settings: TrainSettings) -> "TrainerOptions":
        """Parse `settings.trainer`. Refuse a key that would not act, and a batch that cannot be shared out."""
        options = parse_settings(cls, settings.trainer, "trainer")
        known = [*cls.model_fields, *_PASSED_ON]
        for key in settings.trainer.keys() - known:
            for ours, theirs in _REPLACED.items():
                if key in theirs:
                    raise HropeError(f"hrope sets trainer.{key} itself. Use {ours} instead.")
            unknown = unknown_choice("key", f"trainer.{key}", (f"trainer.{name}" for name in known))
            raise HropeError(f"{unknown} Any other key of Lightning's would have no effect on an hrope run.")

        if settings.micro_batch_size and options.accumulate_grad_batches:
            raise HropeError("Give micro_batch_size or trainer.accumulate_grad_batches; each decides the other.")
        parts = options.processes * (options.accumulate_grad_batches or settings.micro_batch_size or 1)
        if settings.batch_size % parts:
            raise HropeError(
                f"batch_size={settings.batch_size} cannot be shared out evenly. The number of devices times "
                f"micro_batch_size (or trainer.accumulate_grad_batches) is {parts}, and must be one of: "
                f"{', '.join(map(str, divisors(settings.batch_size)))}."
            )
        return options

    @property
    def device_count(self) -> int:
        """The number of processes on each node."""
        if isinstance(self.devices, list):
            return len(self.devices)
        if self.devices not in ("auto", -1):
            return int(self.devices)
        import torch

        return 1 if self.accelerator == "cpu" else max(1, torch.cuda.device_count())

    @property
    def processes(self) -> int:
        return self.device_count * self.num_nodes

    def started_by(self) -> str | None:
        """Return "torchrun" or "srun" if that has started a process for each device. Our launcher acts as torchrun."""
        if "LOCAL_RANK" in os.environ:
            starter = "torchrun"
            started = int(os.getenv("WORLD_SIZE", self.processes))
        else:
            starter = "srun"
            started = int(os.getenv("SLURM_NTASKS", "1"))
            if started == 1 or not _is_slurm_task():
                return None
        if started != self.processes:
            raise HropeError(
                f"{starter} has started {started} processes, but trainer.devices={self.device_count} on "
                f"trainer.num_nodes={self.num_nodes} needs {self.processes}. Start one for each device, or set "
                "those two keys to match."
            )
        return starter


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _is_slurm_task() -> bool:
    """Lightning's test alone also holds in the shell of salloc and the script of sbatch, where no task runs yet."""
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    in_batch_script = os.getenv("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return SLURMEnvironment.detect() and "SLURM_PROCID" in os.environ and not in_batch_script
