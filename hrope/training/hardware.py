"""Choose the device and precision, check the `trainer.*` settings, and build the Trainer."""

import os
import time
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment

from data_modules.base import HropeError
from hrope.config import TrainSettings
from hrope.model.kernels import product
from hrope.training.options import TrainerOptions

_CPU_TOKENS, _GPU_TOKENS = 4096, 16_384  # in a micro-batch at width 512


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    precision: str
    rank: int
    world_size: int
    environment: Any
    options: TrainerOptions

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name() if self.accelerator == "cuda" else self.accelerator


def choose_hardware(settings: TrainSettings) -> Hardware:
    options = TrainerOptions.of(settings)
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    present = [name for name, here in available.items() if here]
    accelerator = present[0] if options.accelerator == "auto" else options.accelerator
    if accelerator == "gpu" and len(present) > 1:
        accelerator = present[0]
    if accelerator not in present:
        raise HropeError(
            f"trainer.accelerator={accelerator} is not available here. Choices: auto, {', '.join(present)}."
        )
    precision = options.precision
    if precision == "auto":
        bf16 = accelerator == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16-mixed" if bf16 else "32-true"

    if int(os.environ.get("SLURM_NTASKS", 1)) > 1 and "LOCAL_RANK" not in os.environ:
        environment: Any = SLURMEnvironment(auto_requeue=False)
        rank = environment.global_rank()
    else:
        environment = LightningEnvironment()
        rank = environment.node_rank() * options.device_count + environment.local_rank()
    return Hardware(accelerator, precision, rank, options.device_count * options.num_nodes, environment, options)


def micro_batch_size(settings: TrainSettings, hardware: Hardware) -> int:
    """The size that is asked for, or the largest that divides this process's share and suits its memory."""
    share = settings.batch_size // hardware.world_size
    if settings.micro_batch_size or hardware.options.accumulate_grad_batches:
        return settings.micro_batch_size or share // (hardware.options.accumulate_grad_batches or 1)
    tokens = (_GPU_TOKENS if hardware.accelerator == "cuda" else _CPU_TOKENS) * 512 // max(512, settings.model.width)
    return max(n for n in range(1, share + 1) if share % n == 0 and (n == 1 or n * settings.model.context <= tokens))


def build_trainer(hardware: Hardware, accumulation: int, callbacks: list[pl.Callback]) -> pl.Trainer:
    options = hardware.options
    several = hardware.world_size > 1
    extra: dict[str, Any] = {"enable_model_summary": False, **options.extra}
    try:
        return pl.Trainer(
            accelerator=hardware.accelerator,
            devices=options.devices if isinstance(options.devices, list) else options.device_count,
            num_nodes=options.num_nodes,
            precision=hardware.precision,  # type: ignore[arg-type]
            strategy="ddp" if several else "auto",
            plugins=[hardware.environment],
            accumulate_grad_batches=accumulation,
            callbacks=callbacks,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
            **extra,
        )
    except Exception as error:  # Lightning rejects its arguments with several types
        raise HropeError(f"Lightning rejects the trainer.* settings: {error}") from error


def matmul_flops(accelerator: str, precision: str) -> float:
    """The FLOP/s of a large matrix product on one device: the practical peak, measured now."""
    size = 1024 if accelerator == "cpu" else 8192
    dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32
    matrix = torch.ones(size, size, device=accelerator, dtype=dtype)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def peak_flops(hardware: Hardware) -> float:
    """What MFU is a share of: the maker's figure for a GPU that Lightning knows, else the measured peak."""
    rated = None
    if hardware.accelerator == "cuda":
        from lightning_fabric.utilities.throughput import get_available_flops

        dtype = torch.bfloat16 if hardware.precision == "bf16-mixed" else torch.float32
        rated = get_available_flops(torch.device("cuda"), dtype)
    return (rated or matmul_flops(hardware.accelerator, hardware.precision)) * hardware.world_size
