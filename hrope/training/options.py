"""The `trainer.*` settings, checked before any long work."""

import inspect
import os
from typing import Any, Literal

from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from hrope.config import TrainSettings
from hrope.core.errors import HropeError, unknown_choice
from hrope.core.settings import Settings, parse_settings

# Lightning options that would change a result behind the back of the run's identity.
_OURS = {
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
_WITHOUT_EFFECT = {
    *("enable_autolog_hparams", "inference_mode", "limit_predict_batches", "limit_test_batches", "model_registry"),
    *("reload_dataloaders_every_n_epochs", "sync_batchnorm"),
}


class TrainerOptions(Settings):
    model_config = ConfigDict(extra="allow")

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

    @property
    def extra(self) -> dict[str, Any]:
        """The keys that go to Lightning as they are."""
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

    @property
    def processes(self) -> int:
        return self.device_count * self.num_nodes

    def started_by(self) -> Literal["torchrun", "srun"] | None:
        """What has already started one process for each device, if anything. hrope's launcher acts as torchrun."""
        if "LOCAL_RANK" in os.environ:
            starter: Literal["torchrun", "srun"] = "torchrun"
            started = int(os.environ.get("WORLD_SIZE", self.processes))
        elif _is_one_of_several_slurm_tasks():
            starter, started = "srun", int(os.environ["SLURM_NTASKS"])
        else:
            return None
        if started != self.processes:
            raise HropeError(
                f"{starter} has started {started} processes, but trainer.devices={self.device_count} on "
                f"trainer.num_nodes={self.num_nodes} needs {self.processes}. Start one for each device, or set "
                "those two keys to match."
            )
        return starter

    def check_names(self) -> None:
        """Refuse a key that Lightning's Trainer does not have. Lightning is slow to import, so only if there is any."""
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
        for key in options.extra.keys() & _WITHOUT_EFFECT:
            raise HropeError(f"trainer.{key} would have no effect on an hrope run. Leave it out.")
        parts = options.processes * (options.accumulate_grad_batches or 1) * (settings.micro_batch_size or 1)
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


def _is_one_of_several_slurm_tasks() -> bool:
    if int(os.environ.get("SLURM_NTASKS", 1)) == 1:
        return False
    from pytorch_lightning.plugins.environments import SLURMEnvironment

    # Lightning's test also holds for the shell of salloc and the script of sbatch, where no task is running yet.
    in_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return SLURMEnvironment.detect() and "SLURM_PROCID" in os.environ and not in_batch_script
