"""The LightningDataModules of a corpus and of a task.

A batch is a function of the seed and its index, and not of any loader's state. So a resumed run gets the batches that
it would have got, and the windows of a step are the same for any number of devices and any micro-batch size.
"""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from data_modules.store import Store
from data_modules.tasks.examples import COUNT, Example, TaskExamples, as_arrays, step_examples
from data_modules.windows import IGNORED, Feed, LabelKey, training_start, validation_starts
from hrope.core.errors import HropeError
from hrope.core.processes import STOP_SIGNALS

_CHECKED_EXAMPLES = 100_000  # of a task, before training; any later ones are checked when they are drawn
_KEPT_TOKENS = 2_000_000  # of the checked examples, so that a short run need not draw them twice


class Batch(NamedTuple):
    tokens: Tensor  # [batch, time]
    coords: Tensor  # [batch, time, axes]
    targets: Tensor  # [batch, time]


class TaskBatch(NamedTuple):
    """A `Batch` whose only targets are the answer tokens."""

    tokens: Tensor
    coords: Tensor
    targets: Tensor
    # The mean number of answers in the step's micro-batches on all devices. Dividing by it weighs all answers alike.
    mean_answers: Tensor


@dataclass(frozen=True)
class BatchPlan:
    """How the batch of each step is shared out over ranks and micro-batches."""

    seed: int
    context: int
    batch_size: int
    micro_batch_size: int
    steps: int
    rank: int = 0
    world_size: int = 1

    @property
    def accumulation(self) -> int:
        """The number of micro-batches that each rank takes in a step."""
        return self.batch_size // (self.micro_batch_size * self.world_size)

    def rows(self, index: int) -> range:
        """The rows of this rank's `index`-th micro-batch, counted through the batches of all steps."""
        first = (index * self.world_size + self.rank) * self.micro_batch_size
        return range(first, first + self.micro_batch_size)


class CorpusDataModule(pl.LightningDataModule):
    """The training and validation batches of a corpus store.

    One epoch holds all the steps of the plan, and a further epoch brings further batches. A step always has
    `plan.batch_size` windows, which are shared out over the Trainer's devices and accumulated batches.

    >>> _, data = hrope.build("corpus=text", f"corpus.path={texts}", "scale=tiny")
    >>> next(iter(data.train_dataloader())).coords.shape  # windows, tokens, axes
    torch.Size([4, 256, 3])
    """

    repeated_share = 0.0  # the share of test examples that are also trained on. A store leaves such documents out

    def __init__(self, store: Store, feed: Feed, plan: BatchPlan, validation_windows: int | None = None) -> None:
        super().__init__()
        self.store = store  # and not its arrays, so that another process maps the files instead of getting a copy
        self.feed = feed
        self.plan = self._given_plan = plan
        self._prepare(validation_windows)

    def _prepare(self, validation_windows: int | None) -> None:
        """Choose what to validate on. For a corpus, the items are the starts of windows."""
        tokens = len(self.store.split("validation").stream)
        self._validation_items = validation_starts(tokens, self.plan.context, validation_windows)

    def _training_batch(self, index: int) -> Any:
        plan = self.plan
        tokens = self.store.info.splits["train"].tokens
        starts = {row: training_start(tokens, plan.context, plan.seed, row) for row in plan.rows(index)}
        return self._cut("train", starts)

    def _validation_batch(self, items: list[int]) -> Any:
        return self._cut("validation", {start: start for start in items})

    def _cut(self, split: str, starts: dict[int, int]) -> Batch:
        """Cut a window at each start. `starts` is keyed by the number that the window's random labels derive from."""
        stream = self.store.split(split).stream
        context = self.plan.context
        tokens = np.zeros((len(starts), context), np.int64)
        targets = np.full_like(tokens, IGNORED)
        coords = []
        for row, (number, start) in enumerate(starts.items()):
            stop = min(start + context, len(stream) - 1)  # a window that meets the stream's end is padded
            length = stop - start
            tokens[row, :length] = stream.tokens[start:stop]
            targets[row, :length] = stream.tokens[start + 1 : stop + 1]
            fed = self.feed(stream, start, stop, (split, number))
            coords.append(fed.take(np.arange(context), axis=0, mode="clip"))  # padding repeats the last coordinates
        return Batch(torch.from_numpy(tokens), torch.from_numpy(np.stack(coords)).long(), torch.from_numpy(targets))

    def _validation_share(self, index: int) -> Batch:
        """This rank's `index`-th validation batch. No window is repeated to even out the ranks' shares.

        Every rank must take the same number of batches, so a short share ends in a batch without targets.
        """
        plan = self.plan
        share = self._validation_items[plan.rank :: plan.world_size]
        items = share[index * plan.micro_batch_size : (index + 1) * plan.micro_batch_size]
        batch = self._validation_batch(items or [0])
        if not items:
            batch.targets.fill_(IGNORED)
        return batch

    def setup(self, stage: str) -> None:
        """Fit the plan to the Trainer. A Trainer that does not accumulate gets the plan's accumulation."""
        trainer = self.trainer
        if trainer is None:
            return
        plan = self._given_plan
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
        self.plan = replace(plan, micro_batch_size=plan.batch_size // parts)

    @property
    def training(self) -> "_Batches":
        """This rank's micro-batches, in the order of training."""
        return _Batches(self._training_batch, self.plan.steps * self.plan.accumulation)

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer = self.trainer
        sampler = _InOrder(len(self.training), lambda: trainer.global_step * self.plan.accumulation if trainer else 0)
        # On a GPU a worker prepares pinned batches ahead; on a CPU it would only compete for the cores.
        cuda = trainer is not None and trainer.strategy.root_device.type == "cuda"
        return _ResumingLoader(
            self.training,
            batch_size=None,
            sampler=sampler,
            num_workers=int(cuda),
            pin_memory=cuda,
            multiprocessing_context="fork" if cuda else None,  # so that the worker has this job's version of user code
            worker_init_fn=_obey_only_the_parent,
        )

    def val_dataloader(self) -> DataLoader[Batch]:
        count = math.ceil(len(self._validation_items) / (self.plan.world_size * self.plan.micro_batch_size))
        return DataLoader(_Batches(self._validation_share, count), batch_size=None, sampler=_InOrder(count))

    def bytes_of_validation(self, targets: int) -> int | None:
        """The bytes of text in the validation's targets, over all ranks. None if `targets` are not all of them."""
        sizes = self.store.split("validation").stream.sizes
        windows = [sizes[start + 1 : start + 1 + self.plan.context] for start in self._validation_items]
        return sum(int(window.sum()) for window in windows) if targets == sum(map(len, windows)) else None


class TaskDataModule(CorpusDataModule):
    """The training and validation batches of a task. Each row is one example."""

    store: TaskExamples

    def _prepare(self, validation_windows: int | None) -> None:
        """Draw the training examples once, so that a malformed one raises now and not in the middle of the run."""
        self._kept: dict[int, list[Example]] = {}  # by step
        steps = range(min(self.plan.steps, _CHECKED_EXAMPLES // self.plan.batch_size))
        seen = {hash(example.as_bytes()) for step in steps for example in self._examples(step)}
        tested = self.store.examples["test"][1]
        self.repeated_share = sum(hash(example.as_bytes()) in seen for example in tested) / COUNT
        self._validation_items = list(range(COUNT))[:validation_windows]

    def _examples(self, step: int) -> list[Example]:
        plan = self.plan
        examples = self._kept.get(step) or step_examples(
            self.store.task, plan.seed, step, plan.batch_size, plan.context
        )
        if (step + 1) * plan.batch_size * plan.context <= _KEPT_TOKENS:
            self._kept[step] = examples
        return examples

    def _training_batch(self, index: int) -> TaskBatch:
        plan = self.plan
        step, part = divmod(index, plan.accumulation)
        examples = self._examples(step)
        mean_answers = sum(len(example.answers) for example in examples) / (plan.accumulation * plan.world_size)
        return self._stack([(examples[row], ("train", step, row)) for row in plan.rows(part)], mean_answers)

    def _validation_batch(self, items: list[int]) -> TaskBatch:
        examples = self.store.examples["validation"][1]
        return self._stack([(examples[index], (f"validation/{index}", 1)) for index in items], 1)

    def _stack(self, examples: Sequence[tuple[Example, LabelKey]], mean_answers: float) -> TaskBatch:
        tokens, coords, targets = map(torch.from_numpy, as_arrays(examples, self.feed, self.plan.context))
        return TaskBatch(tokens, coords.long(), targets, torch.tensor(mean_answers))

    def bytes_of_validation(self, targets: int) -> None:
        """A task's tokens stand for no text."""


@dataclass
class _Batches(Dataset[Batch]):
    """`count` batches, each of which `make` gives from its index."""

    make: Callable[[int], Batch]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        return self.make(index)


@dataclass
class _InOrder(DistributedSampler[int]):
    """`count` indices from `first()` on. Under any other type of sampler, Lightning shares them out again."""

    count: int
    first: Callable[[], int] = lambda: 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        first = self.first()
        return iter(range(first, first + self.count))


class _ResumingLoader(DataLoader[Batch]):
    """A loader that tells Lightning that it can resume. It needs no state for that: it starts at the Trainer's step."""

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
