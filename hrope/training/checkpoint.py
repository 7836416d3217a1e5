"""The resume checkpoint: tensors and primitives only, written atomically and verified on reading."""

import zipfile
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from data_modules.base import HropeError
from data_modules.disk import atomic_write

Row = dict[str, float]


class Checkpoint(TypedDict):
    identity: str
    step: int
    model: dict[str, Tensor]
    optimizer: dict[str, Any]
    totals: Tensor
    rows: list[Row]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch's writer hides the OSError of a full disk behind its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error))) from None


def read_checkpoint(path: Path, identity: str) -> Checkpoint | None:
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not compare the checksums
            if member := archive.testzip():
                raise ValueError(f"wrong checksum in {member}")
        checkpoint: Checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if checkpoint["identity"] != identity:
            raise ValueError("it belongs to another run")
    except Exception as error:  # a damaged file can fail anywhere in the unpickler
        raise HropeError(
            f"The checkpoint {path} is damaged ({str(error).splitlines()[0][:200]}). Nothing was changed. Restore "
            "it from a copy, delete it to train this run from the start, or start a separate run with tag=<name>."
        ) from error
    return checkpoint
