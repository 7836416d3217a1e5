"""A task's batches. The examples of a step are a function of the seed and that step."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.utils.data import Dataset

from data_modules.datamodule import BatchPlan, CorpusDataModule
from data_modules.tasks import load_task
from data_modules.tasks.example import Example, Keyed, as_arrays, draw
from data_modules.tasks.examples import COUNT, TaskExamples
from data_modules.windows import Feed
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng

_CHECKED_FIRST = 100_000  # training examples; any later ones are checked when they are drawn
_KEPT_TOKENS = 2_000_000  # of those examples, so that a short run need not draw them twice
_MOST_DRAWS = 1000  # for one example that fits the context


class TaskBatch(NamedTuple):
    """A `Batch` whose targets are the answer tokens alone."""

    tokens: torch.Tensor
    coords: torch.Tensor
    targets: torch.Tensor
    # The step's answers over its micro-batches on all devices. Dividing by it weighs every answer of the step alike.
    mean_answers: torch.Tensor


def _batch(examples: Sequence[Keyed], feed: Feed, length: int, answers: float) -> TaskBatch:
    tokens, coords, targets = (torch.from_numpy(array).long() for array in as_arrays(examples, feed, length))
    return TaskBatch(tokens, coords, targets, torch.tensor(answers))


@lru_cache(maxsize=1)
def step_examples(task: str, seed: int, step: int, count: int, context: int) -> list[Example]:
    """An example that is longer than every fixed one, about one in 1,500 at most, is drawn again."""
    function, rng = load_task(task), derive_rng(seed, "task", step)
    examples = []
    for _ in range(count * _MOST_DRAWS):
        if len(example := draw(task, function, rng, 1)) <= context:
            examples.append(example)
        if len(examples) == count:
            return examples
    raise HropeError(f"The examples of task={task} keep growing. Its function must keep no state between calls.")


class TaskMicroBatches(Dataset[TaskBatch]):
    """One rank's micro-batches, in the order of training."""

    def __init__(self, task: str, feed: Feed, plan: BatchPlan) -> None:
        self.task, self.feed, self.plan = task, feed, plan
        self._kept: dict[int, list[Example]] = {}  # by step

    def __len__(self) -> int:
        return self.plan.steps * self.plan.accumulation

    def examples(self, step: int) -> list[Example]:
        plan = self.plan
        examples = self._kept.get(step) or step_examples(self.task, plan.seed, step, plan.batch_size, plan.context)
        if (step + 1) * plan.batch_size * plan.context <= _KEPT_TOKENS:
            self._kept[step] = examples
        return examples

    def __getitem__(self, index: int) -> TaskBatch:
        plan, (step, part) = self.plan, divmod(index, self.plan.accumulation)
        examples, first = self.examples(step), (part * plan.world_size + plan.rank) * plan.micro_batch_size
        mine = [(examples[row], ("train", step, row)) for row in range(first, first + plan.micro_batch_size)]
        answers = sum(len(example.answers) for example in examples)
        return _batch(mine, self.feed, plan.context, answers / (plan.accumulation * plan.world_size))


class TaskDataModule(CorpusDataModule):
    """The training and validation batches of a task."""

    store: TaskExamples

    def _training_batches(self) -> TaskMicroBatches:
        """Draws the training examples once, so that a malformed one raises now and not in the middle of the run."""
        batches = TaskMicroBatches(self.store.task, self.feed, self.plan)
        steps = range(min(self.plan.steps, _CHECKED_FIRST // self.plan.batch_size))
        seen = {hash(example.as_bytes()) for step in steps for example in batches.examples(step)}
        self.repeated_share = sum(hash(each.as_bytes()) in seen for each in self.store.examples["test"][1]) / COUNT
        return batches

    def _validation_items(self, most: int | None) -> list[int]:
        return list(range(COUNT))[:most]

    def _validation_batch(self, items: list[int]) -> TaskBatch:
        names = [f"validation/{index}" for index in items]
        return _batch([(self.store.example(name, 1), (name, 1)) for name in names], self.feed, self.plan.context, 1)

    def bytes_of_validation(self, targets: int) -> None:
        """A task's tokens stand for no text."""
