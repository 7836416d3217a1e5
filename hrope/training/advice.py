"""What a user should hear before a run."""

import logging

from hrope.config import TrainSettings

log = logging.getLogger("hrope")

_MANY_PASSES = 4
# The share of the peak that training reaches. For the CPU it is measured; for a GPU it is the aim.
_EFFICIENCY = {"cpu": 0.6, "cuda": 0.35, "mps": 0.35}


def estimated_hours(flops: float, peak_flops: float, accelerator: str) -> float:
    return flops / (peak_flops * _EFFICIENCY[accelerator]) / 3600


def warn_of_budget(settings: TrainSettings, training_tokens: int, hours: float, accelerator: str) -> None:
    if accelerator == "cpu" and hours >= 1:
        log.warning(
            "This run will take about %s hours on this CPU. scale=laptop takes minutes; this scale is "
            "meant for a GPU. Ctrl-C stops it, and the same command continues it.",
            f"{hours:,.0f}",
        )
    if (passes := settings.tokens / training_tokens) > _MANY_PASSES:
        log.warning(
            "The budget is %s passes over the %s training tokens, so the model may memorise them. "
            "Watch val_loss, or lower steps.",
            f"{passes:,.0f}",
            f"{training_tokens:,}",
        )
