"""The device and micro-batch of a job, and the peak speed that its MFU is a share of."""

import os
import re
import time
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment

from hrope.config import TrainSettings
from hrope.core.devices import choose_device, cuda_devices
from hrope.core.errors import HropeError
from hrope.model.cost import training_bytes
from hrope.model.kernels import product
from hrope.training.options import TrainerOptions
from hrope.training.precision import choose_precision

_CPU_TOKENS, _GPU_TOKENS = 4096, 16_384  # in a micro-batch at width 512
USABLE_MEMORY = 0.7  # the rest is for the allocator, the driver and, if it suffices, the loss's chunks
LOSS_BYTES = 100_000  # of an uncompiled chunk on a GPU, for each token of the vocabulary
DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
H100_FLOPS, H100_FLOAT32_FLOPS, H100_MEMORY = 989.4e12, 67e12, 85e9
# The maker's dense FLOP/s in half precision, by the GPU's whole name. Lightning's table matches parts of names,
# and so takes an L40S for an L4, and an RTX A4000 for an A40.
_RATED_FLOPS = {
    r"NVIDIA H100 80GB HBM3|NVIDIA H200": H100_FLOPS,
    r"NVIDIA H100 PCIe": 756e12,
    r"NVIDIA A100[- ](SXM4-\d+GB|PCIE-\d+GB|80GB PCIe)": 312e12,
    r"NVIDIA L40S": 362e12,
    r"NVIDIA L4": 121e12,
    r"Tesla V100-SXM2-\d+GB": 125e12,
    r"Tesla T4": 65e12,
}
# The share of the peak that training reaches. It is measured, on CUDA at scale=paper; for MPS it is a guess.
_EFFICIENCY = {"cpu": 0.6, "cuda": 0.18, "mps": 0.35}


@dataclass(frozen=True)
class Hardware:
    device: torch.device  # this rank's own
    precision: str
    rank: int
    world_size: int
    environment: Any
    options: TrainerOptions

    def __post_init__(self) -> None:
        if self.accelerator == "mps" and self.precision != "32-true" and torch.__version__ < "2.13":
            raise HropeError(
                f"On Apple's GPU, the causal attention of torch {torch.__version__} sees later tokens in "
                f"{self.precision}. Use trainer.precision=32-true, or upgrade to torch 2.13."
            )

    @property
    def accelerator(self) -> str:
        return self.device.type

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.accelerator == "cuda" else self.accelerator


def choose_hardware(settings: TrainSettings) -> Hardware:
    options = TrainerOptions.of(settings)
    if options.started_by() == "srun":
        try:
            environment: Any = SLURMEnvironment(auto_requeue=False)
            environment.validate_settings(options.device_count, options.num_nodes)
        except (RuntimeError, ValueError) as error:
            raise HropeError(f"Lightning rejects this SLURM job: {error}") from error
        rank = environment.global_rank()
    else:
        environment = LightningEnvironment()
        rank = environment.node_rank() * options.device_count + environment.local_rank() if options.processes > 1 else 0
    device = _own_device(options, rank % options.device_count)
    return Hardware(device, choose_precision(settings, device), rank, options.processes, environment, options)


def _own_device(options: TrainerOptions, local_rank: int) -> torch.device:
    """The device of this rank. A GPU becomes the current one, so that torch answers for it and not for GPU 0."""
    accelerator = choose_device(options.accelerator, "trainer.accelerator")
    if accelerator != "cuda":
        return torch.device(accelerator)
    index = options.devices[local_rank] if isinstance(options.devices, list) else local_rank
    if index >= torch.cuda.device_count():
        raise HropeError(f"trainer.devices={options.devices} needs more GPUs. There are: {', '.join(cuda_devices())}.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def micro_batch_size(settings: TrainSettings, hardware: Hardware, vocab_size: int, memory: float | None = None) -> int:
    """The size that is asked for, or the largest that divides this rank's share and suits the device's `memory`."""
    share, model = settings.batch_size // hardware.world_size, settings.model
    if settings.micro_batch_size or hardware.options.accumulate_grad_batches:
        return settings.micro_batch_size or share // (hardware.options.accumulate_grad_batches or 1)
    most = (
        (_GPU_TOKENS if hardware.accelerator == "cuda" else _CPU_TOKENS) * 512 / max(512, model.width) / model.context
    )
    if not settings.activation_checkpointing:
        weights, with_one = (training_bytes(model, vocab_size, windows, hardware.precision) for windows in (0, 1))
        memory = memory or _least_memory(hardware)
        room = min(USABLE_MEMORY * memory, memory - LOSS_BYTES * vocab_size * (hardware.accelerator != "cpu"))
        most = min(most, (room - weights) / (with_one - weights))
    return max(size for size in range(1, share + 1) if share % size == 0 and size <= max(1, most))


def _least_memory(hardware: Hardware) -> int:
    """That of the job's smallest device, since all ranks must take the same micro-batch."""
    devices = hardware.options.devices
    indices = devices if isinstance(devices, list) else range(hardware.options.device_count)
    return min(_memory(torch.device(hardware.accelerator, index)) for index in indices)


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def fits_in_memory(size: int, device: torch.device) -> bool:
    """Whether a device has room to train with that many bytes."""
    return size < USABLE_MEMORY * _memory(device)


def matmul_flops(device: torch.device, precision: str) -> float:
    """The FLOP/s of a large matrix product on one device: the practical peak, measured now."""
    size = 8192 if device.type != "cpu" else 1024 if torch.get_num_threads() > 1 else 512
    matrix = torch.ones(size, size, device=device, dtype=DTYPES[precision])
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
        if len(seconds) > 1 and sum(seconds) > 2:  # a device without that precision is very slow at it
            break
    return 2 * size**3 / min(seconds)


def peak_flops(hardware: Hardware) -> float:
    """What MFU is a share of: the maker's figure for a GPU in `_RATED_FLOPS`, else the measured peak."""
    rated = next((flops for name, flops in _RATED_FLOPS.items() if re.fullmatch(name, hardware.name)), None)
    if rated is None or hardware.precision == "32-true":
        rated = matmul_flops(hardware.device, hardware.precision)
    return rated * hardware.world_size


def estimated_hours(flops: float, peak_flops: float, accelerator: str) -> float:
    return flops / (peak_flops * _EFFICIENCY[accelerator]) / 3600
