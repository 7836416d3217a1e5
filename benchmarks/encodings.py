"""The time and peak memory of a training step under each baseline encoding, over RoPE's."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Finding, in_turns, settings_for
from benchmarks.step import steps

BASELINES: tuple[str, ...] = ("t5", "fire", "p_rope", "pope", "fox", "cope", "path", "bipe", "rope_2d")
BASELINES += ("hope", "rnope", "stick_breaking", "auto_2d")
_STEPS = 3  # in a round


def run(scratch: Path, scale: str = "laptop", rounds: int = 7) -> Iterator[Finding]:
    models = {name: settings_for(scratch, f"scale={scale}", f"model={name}") for name in ("rope", *BASELINES)}
    contenders = {
        name: partial(steps, True, settings, settings.corpus.vocab_size, settings.batch_size, _STEPS, "cpu")
        for name, settings in models.items()
    }
    timings = in_turns(contenders, rounds)
    rope = timings.pop("rope")
    for name, timing in timings.items():
        detail = f"{timing.median / _STEPS:.2f} against {rope.median / _STEPS:.2f} s"
        yield Finding(f"`{name}`, `{scale}` step: time over `rope`'s", rope.speed_over(timing), detail=detail)
        detail = f"{timing.peak_bytes / 1e9:.2f} against {rope.peak_bytes / 1e9:.2f} GB"
        yield Finding("The same: peak memory over `rope`'s", [timing.peak_bytes / rope.peak_bytes], detail=detail)
