"""The LightningDataModule. A batch is a function of the seed and the step, not of any loader's state."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from data_modules.store import Store
from data_modules.store.stream import TokenStream
from data_modules.windows import IGNORED, Feed, check_trainable, training_start, validation_starts
from hrope.core.errors import HropeError
from hrope.core.processes import STOP_SIGNALS


class Batch(NamedTuple):
    tokens: torch.Tensor  # [batch, time]
    coords: torch.Tensor  # [batch, time, axes]
    targets: torch.Tensor  # [batch, time]


@dataclass(frozen=True)
class BatchPlan:
    """How the global batches of a run are shared out over ranks and micro-batches."""

    seed: int
    context: int
    batch_size: int
    micro_batch_size: int
    steps: int
    rank: int = 0
    world_size: int = 1

    @property
    def accumulation(self) -> int:
        return self.batch_size // (self.micro_batch_size * self.world_size)


class MicroBatches(Dataset[Batch]):
    """One rank's micro-batches, in the order of training.

    It holds the store and not its arrays, so that another process maps the files instead of getting a copy.
    """

    def __init__(self, store: Store, feed: Feed, plan: BatchPlan) -> None:
        check_trainable(len(store.split("train").stream), plan.context)
        self.store, self.feed, self.plan = store, feed, plan

    def __len__(self) -> int:
        return self.plan.steps * self.plan.accumulation

    def __getitem__(self, index: int) -> Batch:
        plan, stream = self.plan, self.store.split("train").stream
        first = (index * plan.world_size + plan.rank) * plan.micro_batch_size
        windows = [
            (training_start(len(stream), plan.context, plan.seed, number), ("train", number))
            for number in range(first, first + plan.micro_batch_size)
        ]
        return _batch(stream, self.feed, plan.context, windows)


def _batch(stream: TokenStream, feed: Feed, context: int, windows: list[tuple[int, tuple[str, int]]]) -> Batch:
    """Windows at the given starts. One that meets the stream's end is padded with ignored targets."""
    tokens, targets = np.zeros((len(windows), context), np.int64), np.full((len(windows), context), IGNORED)
    coords = []
    for row, (start, key) in enumerate(windows):
        stop = min(start + context, len(stream) - 1)
        tokens[row, : stop - start] = stream.tokens[start:stop]
        targets[row, : stop - start] = stream.tokens[start + 1 : stop + 1]
        own = feed(stream, start, stop, key)
        coords.append(own if len(own) == context else np.pad(own, ((0, context - len(own)), (0, 0)), "edge"))
    return Batch(*(torch.from_numpy(column).long() for column in (tokens, np.stack(coords), targets)))


class ValidationBatches(Dataset[Batch]):
    """One rank's share of the validation windows. No window is repeated to even out the shares.

    Every rank must take the same number of batches, so a short share ends in one without targets.
    """

    def __init__(self, make: Callable[[list[int]], Any], plan: BatchPlan, items: list[int]) -> None:
        self.make, self.plan, self.items = make, plan, items

    def __len__(self) -> int:
        return math.ceil(len(self.items) / (self.plan.world_size * self.plan.micro_batch_size))

    def __getitem__(self, index: int) -> Batch:
        plan, size = self.plan, self.plan.micro_batch_size
        mine = self.items[plan.rank :: plan.world_size][index * size : (index + 1) * size]
        batch = self.make(mine or [0])
        return batch if mine else batch._replace(targets=torch.full_like(batch.targets, IGNORED))


class _InOrder(DistributedSampler[int]):
    """`length` indices from `first()` on. Lightning would share out the batches again under any other type."""

    def __init__(self, length: int, first: Callable[[], int] = lambda: 0) -> None:
        self.length, self.first = length, first

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        first = self.first()
        return iter(range(first, first + self.length))


class _Loader(DataLoader[Batch]):
    """A loader that tells Lightning that it resumes. It needs no state for that: it starts at the Trainer's step."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _obey_only_the_parent(_worker: int) -> None:
    """SLURM and `timeout` signal every process of a job. The loader's worker must live until the job has saved."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


class CorpusDataModule(pl.LightningDataModule):
    """The training and validation batches of a corpus store.

    One epoch holds all the steps of the plan, and a further epoch brings further batches. A step always has
    `plan.batch_size` windows, which are shared out over the Trainer's devices and accumulated batches.

    >>> _, data = hrope.build("corpus=text", f"corpus.path={texts}", "scale=tiny")
    >>> next(iter(data.train_dataloader())).coords.shape  # windows, tokens, axes
    torch.Size([4, 256, 3])
    """

    repeated_share = 0.0  # of the test examples, those that are also trained on. A store leaves such documents out

    def __init__(self, store: Store, feed: Feed, plan: BatchPlan, validation_windows: int | None) -> None:
        super().__init__()
        self.store, self.feed, self.plan, self._given_plan = store, feed, plan, plan
        self.training, self._validated = self._training_batches(), self._validation_items(validation_windows)

    def _training_batches(self) -> Any:
        return MicroBatches(self.store, self.feed, self.plan)

    def _validation_items(self, most: int | None) -> list[int]:
        """The starts of the validation windows."""
        return validation_starts(len(self._validation), self.plan.context, most)

    def _validation_batch(self, items: list[int]) -> Any:
        windows = [(start, ("validation", start)) for start in items]
        return _batch(self._validation, self.feed, self.plan.context, windows)

    def setup(self, stage: str) -> None:
        """Fit the plan to the Trainer. One that does not accumulate gets the plan's accumulation."""
        trainer, plan = self.trainer, self._given_plan
        if trainer is None:
            return
        if trainer.world_size > 1:
            plan = replace(plan, rank=trainer.global_rank, world_size=trainer.world_size)
        if trainer.accumulate_grad_batches == 1:
            trainer.accumulate_grad_batches = max(1, plan.accumulation)
        parts = plan.world_size * trainer.accumulate_grad_batches
        if plan.batch_size % parts:
            raise HropeError(
                f"batch_size={plan.batch_size} cannot be shared out evenly over {plan.world_size} device(s) and "
                f"{trainer.accumulate_grad_batches} accumulated batch(es). Make it a multiple of {parts}."
            )
        self.plan = self.training.plan = replace(plan, micro_batch_size=plan.batch_size // parts)

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer = self.trainer
        sampler = _InOrder(len(self.training), lambda: trainer.global_step * self.plan.accumulation if trainer else 0)
        # On a GPU a worker prepares pinned batches ahead; on a CPU it would only compete for the cores.
        cuda = trainer is not None and trainer.strategy.root_device.type == "cuda"
        return _Loader(
            self.training,
            batch_size=None,
            sampler=sampler,
            num_workers=int(cuda),
            pin_memory=cuda,
            multiprocessing_context="fork" if cuda else None,  # so that the worker has this job's version of user code
            worker_init_fn=_obey_only_the_parent,
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        batches = ValidationBatches(self._validation_batch, self.plan, self._validated)
        return DataLoader(batches, batch_size=None, sampler=_InOrder(len(batches)))

    @property
    def _validation(self) -> TokenStream:
        return self.store.split("validation").stream

    def bytes_of_validation(self, targets: int) -> int | None:
        """The bytes of text in a validation's targets, over all ranks. None if it was cut short of the whole."""
        sizes = [self._validation.sizes[start + 1 : start + 1 + self.plan.context] for start in self._validated]
        return sum(int(own.sum()) for own in sizes) if targets == sum(map(len, sizes)) else None
