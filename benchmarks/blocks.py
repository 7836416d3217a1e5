"""A training step with the Llama block against transformers' Llama, and what the mask of documents costs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Contender, Finding, in_turns, settings_for
from benchmarks.step import steps

_MASK = "model.mask_documents=true"


def run(scratch: Path) -> Iterator[Finding]:
    def step(*overrides: str, ours: bool = True) -> Contender:
        settings = settings_for(scratch, "scale=laptop", *overrides)
        return partial(steps, ours, settings, settings.corpus.vocab_size, settings.batch_size, 3, "cpu")

    llama = "model=rope", "block=llama"
    timings = in_turns({"ours": step(*llama), "theirs": step(*llama, ours=False)}, rounds=21)
    what = "Training with `block=llama`, `laptop` shape: speed over transformers' Llama"
    yield Finding(what, timings["ours"].speed_over(timings["theirs"]), low=1.3)

    for choices in ((), llama, ("model.context=1024",), ("model=cope",), ("model=auto_2d",)):
        timings = in_turns({"plain": step(*choices), "masked": step(*choices, _MASK)}, rounds=21)
        what = f"`{' '.join((*choices, _MASK))}`, `laptop` shape: time over that without the mask"
        yield Finding(what, timings["plain"].speed_over(timings["masked"]), high=1.15)
