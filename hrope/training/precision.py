"""What `trainer.precision=auto` means: the precision of the study that a run joins, or else the device's fastest."""

from contextlib import suppress
from pathlib import Path

import torch

from hrope.config import TrainSettings
from hrope.core.errors import HropeError
from hrope.runs.manifest import MANIFEST_FILE, read_manifest
from hrope.training.options import TrainerOptions


def choose_precision(settings: TrainSettings, device: torch.device) -> str:
    if settings.precision != "auto":
        return settings.precision
    return _precision_of_study(settings) or fastest_precision(settings, device)


def fastest_precision(settings: TrainSettings, device: torch.device) -> str:
    if device.type == "cpu" and TrainerOptions.of(settings).cpu_bf16 and has_native_bf16():
        return "bf16-mixed"
    if device.type != "cuda":
        return "32-true"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16-mixed"
    return "16-mixed" if torch.cuda.get_device_capability(device)[0] >= 7 else "32-true"  # the V100 has tensor cores


def has_native_bf16() -> bool:
    """Whether this CPU multiplies in bfloat16, as Zen 4 and a Xeon with AMX do, and torch makes use of it."""
    is_used = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return is_used and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _precision_of_study(settings: TrainSettings) -> str | None:
    """That of the runs in `run_root` with the same scale and steps which left it to `auto`, if there are any.

    Should they disagree, those of the same corpus count first, and then those of the same model.
    """
    found = []
    for file in Path(settings.run_root).expanduser().glob(f"*/{MANIFEST_FILE}"):
        with suppress(HropeError):  # a damaged run belongs to no study
            manifest = read_manifest(file.parent)
            other = manifest.config
            is_alike = (other.scale_name, other.steps, other.precision) == (settings.scale_name, settings.steps, "auto")
            if is_alike and manifest.step:
                likeness = other.corpus.name == settings.corpus.name, other.model.name == settings.model.name
                found.append((*likeness, manifest.precision))
    return max(found)[-1] if found else None
