"""Which weights a run folder has, by step."""

from functools import cached_property
from pathlib import Path

from hrope.core.errors import HropeError
from hrope.runs.identity import weights_file
from hrope.runs.weights import weights_step


class Checkpoints:
    """The weights files of a run. Unless it began from other weights, those of step 0 follow from its seed."""

    def __init__(self, folder: Path, starts_from_seed: bool) -> None:
        self.folder, self.starts_from_seed = folder, starts_from_seed

    @cached_property
    def _files(self) -> dict[int, Path | None]:
        files = [*sorted(self.folder.glob("*.safetensors")), *self.folder.glob("snapshots/*.safetensors")]
        untrained: dict[int, Path | None] = {0: None} if self.starts_from_seed else {}
        return untrained | {weights_step(file): file for file in files}

    def __contains__(self, step: int) -> bool:
        return step in self._files

    @property
    def steps(self) -> list[int]:
        """The first step, those of the snapshots and the last. The best is left out, since each seed has its own."""
        return [step for step, file in self._files.items() if file is None or file.stem != "best"]

    def file(self, checkpoint: str | int) -> Path | None:
        """The file of "last", "best" or a step, which may be that of either. It is None for untrained weights."""
        path = weights_file(self.folder, checkpoint)
        if checkpoint in ("last", "best") or path.is_file():
            return path
        steps = {str(step): file for step, file in sorted(self._files.items())}
        if str(checkpoint) not in steps:
            raise HropeError(
                f"{self.folder.resolve().name} has no checkpoint '{checkpoint}'. Choices: last, best, "
                f"{', '.join(steps)}. Train with snapshots=[...] to keep other steps."
            )
        return steps[str(checkpoint)]
