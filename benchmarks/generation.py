"""`run.generate` at the `paper` shape: against a whole pass for each token, and against the number of tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import Finding, in_turns, settings_for
from hrope.model.transformer import Transformer
from hrope.runs.run import load_run
from hrope.training.job import train

_FEW, _MANY = 100, 800


def _writing(folder: str, tokens: int, cached: bool) -> Callable[[], None]:
    run = load_run(folder)

    def work() -> None:
        with patch.object(Transformer, "allows_cache", cached):
            text = run.generate("def main():", tokens)
        if len(run.tokenise(text)) < 0.8 * tokens:
            raise RuntimeError("The model ended its document early, so the times do not compare.")

    return work


def run(scratch: Path) -> Iterator[Finding]:
    brief = "corpus.tokenizer=bpe", "corpus.max_tokens=10000000", "steps=1", "batch_size=1", "logger=none"
    folder = train(settings_for(scratch, "scale=paper", *brief)).detail
    cases = {"few": (_FEW, True), "whole": (_FEW, False), "many": (_MANY, True)}
    few, whole, many = in_turns({name: partial(_writing, folder, *case) for name, case in cases.items()}, 2).values()
    yield Finding(f"`generate`, {_FEW} tokens: speed over a whole pass for each", few.speed_over(whole))
    growth = [ratio * _FEW / _MANY for ratio in few.speed_over(many)]
    detail = f"{1000 * many.median / _MANY:.0f} against {1000 * few.median / _FEW:.0f} ms"
    yield Finding(f"The time for each of {_MANY} tokens, over that for each of {_FEW}", growth, detail=detail)
