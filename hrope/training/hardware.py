"""The device, precision and micro-batch of a job, and the peak speed that its MFU is a share of."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment

from hrope.config import TrainSettings
from hrope.core.devices import choose_device, cuda_devices
from hrope.core.errors import HropeError
from hrope.evaluation.cost import training_bytes
from hrope.model.kernels import product
from hrope.runs.folder import read_manifest
from hrope.training.options import TrainerOptions, divisors

_CPU_TOKENS = 4096  # in a micro-batch at width 512
_GPU_TOKENS = 16_384
USABLE_MEMORY = 0.7  # the rest is for the allocator, the driver and, if it suffices, the loss's chunks
LOSS_BYTES = 100_000  # of an uncompiled chunk of the loss on a GPU, for each token of the vocabulary
DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
H100_FLOPS = 989.4e12
H100_FLOAT32_FLOPS = 67e12
H100_MEMORY = 85e9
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
# The share of the peak that training reaches. It was measured, on CUDA at scale=paper; for MPS it is a guess.
_EFFICIENCY = {"cpu": 0.6, "cuda": 0.18, "mps": 0.35}


@dataclass(frozen=True)
class Hardware:
    """Where one rank of a job computes, and in which precision."""

    device: torch.device  # this rank's own
    precision: str
    rank: int
    world_size: int
    environment: Any  # Lightning's description of the cluster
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
    """Find this process's rank, device and precision. A GPU becomes torch's current device."""
    options = TrainerOptions.of(settings)
    rank = 0
    environment: Any = LightningEnvironment()
    if options.started_by() == "srun":
        try:
            environment = SLURMEnvironment(auto_requeue=False)
            environment.validate_settings(options.device_count, options.num_nodes)
        except (RuntimeError, ValueError) as error:
            raise HropeError(f"Lightning rejects this SLURM job: {error}") from error
        rank = environment.global_rank()
    elif options.processes > 1:
        rank = environment.node_rank() * options.device_count + environment.local_rank()

    device = torch.device(choose_device(options.accelerator, "trainer.accelerator"))
    if device.type == "cuda":
        index = _device_indices(options)[rank % options.device_count]
        if index >= torch.cuda.device_count():
            raise HropeError(
                f"trainer.devices={options.devices} needs more GPUs. There are: {', '.join(cuda_devices())}."
            )
        torch.cuda.set_device(index)
        device = torch.device("cuda", index)

    precision = settings.precision
    if precision == "auto":
        precision = _precision_of_study(settings) or fastest_precision(device, options.cpu_bf16)
    return Hardware(device, precision, rank, options.processes, environment, options)


def _device_indices(options: TrainerOptions) -> list[int]:
    return options.devices if isinstance(options.devices, list) else list(range(options.device_count))


# The precision


def _precision_of_study(settings: TrainSettings) -> str | None:
    """Return the precision of the runs in `run_root` that have the same scale and steps and also left it to `auto`.

    Should those runs disagree, the runs on the same corpus count first, and then the runs of the same model.
    """
    found = []
    for folder in Path(settings.run_root).expanduser().glob("*"):
        with suppress(HropeError):  # a damaged run belongs to no study
            manifest = read_manifest(folder)
            other = manifest.config
            is_alike = other.scale_name == settings.scale_name and other.steps == settings.steps
            if is_alike and other.precision == "auto" and manifest.step:
                has_same_corpus = other.corpus.name == settings.corpus.name
                found.append((has_same_corpus, other.model.name == settings.model.name, manifest.precision))
    return max(found)[-1] if found else None


def fastest_precision(device: torch.device, cpu_bf16: bool) -> str:
    """`cpu_bf16` is whether a CPU may use bfloat16."""
    if device.type == "cpu" and cpu_bf16 and has_native_bf16():
        return "bf16-mixed"
    if device.type != "cuda":
        return "32-true"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16-mixed"
    return "16-mixed" if torch.cuda.get_device_capability(device)[0] >= 7 else "32-true"  # the V100 has tensor cores


def has_native_bf16() -> bool:
    """Whether this CPU multiplies in bfloat16, as Zen 4 and a Xeon with AMX do, and torch makes use of that."""
    is_used = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return is_used and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


# The memory


def micro_batch_size(settings: TrainSettings, hardware: Hardware, vocab_size: int, memory: float | None = None) -> int:
    """Return the size that is asked for, or the largest that divides this rank's windows and suits the `memory`."""
    model = settings.model
    options = hardware.options
    windows = settings.batch_size // hardware.world_size
    if settings.micro_batch_size:
        return settings.micro_batch_size
    if options.accumulate_grad_batches:
        return windows // options.accumulate_grad_batches
    tokens = _GPU_TOKENS if hardware.accelerator == "cuda" else _CPU_TOKENS
    sizes = [size for size in divisors(windows) if size * model.context * max(512, model.width) <= tokens * 512]
    if not settings.activation_checkpointing:
        # All ranks must take the same micro-batch, so the smallest device decides.
        memory = memory or min(_memory(torch.device(hardware.accelerator, i)) for i in _device_indices(options))
        weights = training_bytes(model, vocab_size, 0, hardware.precision)
        per_window = training_bytes(model, vocab_size, 1, hardware.precision) - weights
        chunk_vocab = 0 if hardware.accelerator == "cpu" else vocab_size  # a CPU's chunks of the loss are small
        sizes = [size for size in sizes if memory_needed(weights + size * per_window, chunk_vocab) <= memory]
    return max(sizes, default=1)


def memory_needed(kept_bytes: float, vocab_size: int = 0) -> float:
    """Return the memory of a device that can train with `kept_bytes` of weights, optimiser state and activations."""
    return max(kept_bytes / USABLE_MEMORY, kept_bytes + LOSS_BYTES * vocab_size)


def fits_in_memory(kept_bytes: int, device: torch.device) -> bool:
    return memory_needed(kept_bytes) < _memory(device)


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


# The speed


def matmul_flops(device: torch.device, precision: str) -> float:
    """Measure the FLOP/s of a large matrix product on one device, which is the device's practical peak."""
    size = 8192
    if device.type == "cpu":
        size = 1024 if torch.get_num_threads() > 1 else 512
    matrix = torch.ones(size, size, device=device, dtype=DTYPES[precision])
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
        if len(seconds) > 1 and sum(seconds) > 2:  # a device that lacks this precision is very slow at it
            break
    return 2 * size**3 / min(seconds)


def peak_flops(hardware: Hardware) -> float:
    """Return what MFU is a share of: the maker's figure for a GPU in `_RATED_FLOPS`, or else the measured peak."""
    for name, flops in _RATED_FLOPS.items():
        if hardware.precision != "32-true" and re.fullmatch(name, hardware.name):
            return flops * hardware.world_size
    return matmul_flops(hardware.device, hardware.precision) * hardware.world_size


def estimated_hours(flops: float, peak_flops: float, accelerator: str) -> float:
    return flops / (peak_flops * _EFFICIENCY[accelerator]) / 3600
