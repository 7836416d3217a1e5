"""Position jumps after one cached prefix, against running masked filler. Downloads pythia-70m."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import Finding, in_turns
from hrope.analyses.geometry import Displacements, Geometry
from hrope.model.pretrained import Pretrained

_MODEL = "EleutherAI/pythia-70m"
_SAMPLE = (100, 350, 600)


def _states(filler: bool) -> Callable[[], None]:
    subject = Pretrained(_MODEL)
    prefix, phrases = Geometry().texts(subject)
    measurement = Displacements(axis="token", prefix=prefix, phrases=phrases, pooling="last", grid=_SAMPLE)

    def jump() -> None:
        measurement.states(subject)(torch.tensor(_SAMPLE, dtype=torch.float32))

    @torch.no_grad()
    def run_filler() -> None:
        for displacement in _SAMPLE:
            for batch in torch.tensor([(*prefix, *[0] * displacement, *phrase) for phrase in phrases]).split(4):
                mask = torch.ones_like(batch)
                mask[:, len(prefix) : len(prefix) + displacement] = 0
                subject.model.base_model(batch, attention_mask=mask, output_hidden_states=True, use_cache=False)

    if filler:
        subject.model.set_attn_implementation("sdpa")  # the baseline needs no weights, so it gets the fused kernel
    return run_filler if filler else jump


def run(scratch: Path) -> Iterator[Finding]:
    ours, theirs = in_turns({"jump": partial(_states, False), "filler": partial(_states, True)}, rounds=3).values()
    what = f"`geometry`, pythia-70m, 20 phrases of 8 tokens, D in {_SAMPLE}: speed over masked filler"
    yield Finding(what, ours.speed_over(theirs), low=25)
