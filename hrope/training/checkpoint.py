"""How checkpoints reach the disk, and how a run's resume.pt is read back.

resume.pt is a Lightning checkpoint with the keys of `RunState` added.
In format 1 it was no Lightning checkpoint.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any, TypedDict

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from hrope.core.errors import HropeError
from hrope.core.files import atomic_write

MetricsRow = dict[str, float]  # one line of metrics.csv


class RunState(TypedDict):
    identity: str
    step: int
    finished: bool  # at the last step, or where a callback such as EarlyStopping ended the run
    totals: Tensor  # see LanguageModel.totals
    rows: list[MetricsRow]
    sample: tuple[float, ...]  # of the weights in `state_dict`; see `Weights`. Formats 1 and 2 lack it


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint whole or not at all, and flushes it to the disk, which Lightning's writer does not."""

    def __init__(self, resumed: dict[str, Any] | None, accumulation: int) -> None:
        """`resumed` is what `read_checkpoint` gave, which Lightning gets in place of reading the file again."""
        self.resumed, self.accumulation = resumed, accumulation

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):  # a user's ModelCheckpoint may write to a bucket
            return super().save_checkpoint(checkpoint, path, storage_options)
        with atomic_write(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch's writer hides the OSError of a full disk behind its own
                raise (error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error))) from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint, self.resumed = self.resumed, None  # it maps a file that will be replaced
        if checkpoint is None:
            raise HropeError(f"A callback wants to load {path}, but a run resumes only from its own resume.pt.")
        checkpoint["loops"] = {"fit_loop": _loop_after(checkpoint["step"], self.accumulation)}
        checkpoint["callbacks"].pop("Timer", None)  # trainer.max_time limits each start, not the whole run
        return checkpoint


def read_checkpoint(path: Path, identity: str) -> dict[str, Any] | None:
    """The contents of a resume.pt, once the file has proved whole and this run's own."""
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not compare the checksums
            if member := archive.testzip():
                raise ValueError(f"wrong checksum in {member}")
        state = _load(path)
        if state["identity"] != identity:
            raise ValueError("it belongs to another run")
    except pickle.UnpicklingError as error:
        raise HropeError(
            f"The checkpoint {path} holds objects other than tensors and plain values, which are not safe to load. "
            "Keep to those in the state_dict of your callbacks and optimiser, and start again with tag=<name>."
        ) from error
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise HropeError(
            f"The checkpoint {path} is damaged ({str(error).splitlines()[0][:200]}). Nothing was changed. Restore "
            "it from a copy, delete it to train this run from the start, or start a separate run with tag=<name>."
        ) from error
    return state


def _load(path: Path) -> dict[str, Any]:
    """The file is mapped, so the processes of one machine share one copy of it."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return checkpoint if "state_dict" in checkpoint else _from_format_1(checkpoint)


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    return (
        old
        | {
            "finished": False,  # format 1 finished at its last step alone, which the reader sees for itself
            "totals": torch.cat((old["totals"], old["totals"][2:])),
            "pytorch-lightning_version": pl.__version__,
            "state_dict": {f"model.{name}": weight for name, weight in old["model"].items()},
            "optimizer_states": [old["optimizer"]],
            "lr_schedulers": [{"last_epoch": old["step"]}],
            "callbacks": {},
        }
    )


def _loop_after(step: int, accumulation: int) -> dict[str, Any]:
    """The state of Lightning's loop at the end of `step`.

    Lightning counts micro-batches, and a run may resume with another number of those in a step. So the
    counts are made anew from the step, as Lightning would save them in `on_train_batch_end`.
    """

    def progress(**counts: int) -> dict[str, Any]:
        return {"total": counts, "current": counts}

    batches = step * accumulation
    return {
        "epoch_progress": progress(ready=1, started=1, processed=0, completed=0),
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
        "epoch_loop.batch_progress": progress(ready=batches, started=batches, processed=batches, completed=batches - 1)
        | {"is_last_batch": False},
        "epoch_loop.scheduler_progress": progress(ready=step, completed=step),
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {
                "step": progress(ready=step, completed=step),
                "zero_grad": progress(ready=step, started=step, completed=step),
            }
        },
    }
