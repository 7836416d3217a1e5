"""The LightningDataModule. A batch is a function of the seed and the step, not of any loader's state."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from data_modules.store import Store
from data_modules.stream import TokenStream
from data_modules.windows import Feed, check_trainable, training_start, validation_starts

IGNORED = -100


class Batch(NamedTuple):
    tokens: torch.Tensor  # [batch, time]
    coords: torch.Tensor  # [batch, time, axes]
    targets: torch.Tensor  # [batch, time]


@dataclass(frozen=True)
class BatchPlan:
    """How the global batches of steps `first_step` to `steps` are shared out."""

    seed: int
    context: int
    batch_size: int
    micro_batch_size: int
    steps: int
    first_step: int = 0
    rank: int = 0
    world_size: int = 1

    @property
    def accumulation(self) -> int:
        return self.batch_size // (self.micro_batch_size * self.world_size)


class MicroBatches(Dataset[Batch]):
    """One process's micro-batches, in the order of training."""

    def __init__(self, stream: TokenStream, feed: Feed, plan: BatchPlan) -> None:
        check_trainable(len(stream), plan.context)
        self.stream, self.feed, self.plan = stream, feed, plan

    def __len__(self) -> int:
        return (self.plan.steps - self.plan.first_step) * self.plan.accumulation

    def __getitem__(self, index: int) -> Batch:
        plan = self.plan
        first = plan.first_step * plan.batch_size + (index * plan.world_size + plan.rank) * plan.micro_batch_size
        windows = [
            (training_start(len(self.stream), plan.context, plan.seed, number), ("train", number))
            for number in range(first, first + plan.micro_batch_size)
        ]
        return _batch(self.stream, self.feed, plan.context, windows)


def _batch(stream: TokenStream, feed: Feed, context: int, windows: list[tuple[int, tuple[str, int]]]) -> Batch:
    """Windows at the given starts. One that meets the stream's end is padded with ignored targets."""
    rows = []
    for start, key in windows:
        stop = min(start + context, len(stream) - 1)
        padding = (0, context - (stop - start))
        tokens = np.pad(stream.tokens[start:stop], padding)
        coords = np.pad(feed(stream, start, stop, key), (padding, (0, 0)))
        rows.append((tokens, coords, np.pad(stream.tokens[start + 1 : stop + 1], padding, constant_values=IGNORED)))
    return Batch(*(torch.from_numpy(np.stack(column)).long() for column in zip(*rows, strict=True)))


class CorpusDataModule(pl.LightningDataModule):
    def __init__(self, store: Store, feed: Feed, plan: BatchPlan, validation_windows: int | None) -> None:
        super().__init__()
        self.feed, self.plan = feed, plan
        self.training = MicroBatches(store.split("train").stream, feed, plan)
        self._validation = store.split("validation").stream
        self._starts = validation_starts(len(self._validation), plan.context, validation_windows)

    def train_dataloader(self) -> DataLoader[Batch]:
        # On a GPU a worker prepares pinned batches ahead; on a CPU it would only compete for the cores.
        cuda = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(self.training, batch_size=None, num_workers=int(cuda), pin_memory=cuda)

    def validation_batches(self) -> Iterator[Batch]:
        """This process's share of the validation windows. No window is repeated to even out the shares."""
        mine = [(start, ("validation", start)) for start in self._starts[self.plan.rank :: self.plan.world_size]]
        size = self.plan.micro_batch_size
        for first in range(0, len(mine), size):
            yield _batch(self._validation, self.feed, self.plan.context, mine[first : first + size])

    @property
    def validation_bytes(self) -> int:
        sizes = self._validation.sizes
        return sum(int(sizes[start + 1 : start + 1 + self.plan.context].sum()) for start in self._starts)
