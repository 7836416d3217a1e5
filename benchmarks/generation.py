"""Generation at the `paper` shape: `run.generate` against whole passes, and an export against GPT-NeoX."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoXConfig

from benchmarks.harness import Finding, in_turns, settings_for
from hrope.export.folder import export
from hrope.model.transformer import Transformer
from hrope.runs import structure
from hrope.runs.run import load_run
from hrope.training.job import train

_FEW, _MANY = 100, 800
_PROMPT = "def main():"


def _writing(folder: str, tokens: int, cached: bool) -> Callable[[], None]:
    run = load_run(folder)

    def work() -> None:
        with patch.object(Transformer, "allows_cache", cached):
            text = run.generate(_PROMPT, tokens)
        if len(run.tokenise(text)) < 0.8 * tokens:
            raise RuntimeError("The model ended its document early, so the times do not compare.")

    return work


def _sampling(folder: Path, tokens: int, is_ours: bool) -> Callable[[], None]:
    """transformers' `generate` with an export, or with a GPT-NeoX of the export's shape."""
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    if not is_ours:
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "pad_token_id")
        shape = {name: getattr(model.config, name) for name in sizes}
        config = GPTNeoXConfig(**shape, intermediate_size=model.settings.mlp_width)
        model = AutoModelForCausalLM.from_config(config).eval()
    prompt = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)(_PROMPT, return_tensors="pt")
    torch.manual_seed(0)

    def work() -> None:
        structure._segment.cache_clear()  # no round may reuse the boundaries of an earlier one
        model.generate(**prompt, do_sample=True, min_new_tokens=tokens, max_new_tokens=tokens)

    return work


def against_neox(folder: Path, rounds: int) -> Iterator[Finding]:
    for tokens in (_FEW, _MANY):
        contenders = {
            "ours": partial(_sampling, folder, tokens, True),
            "neox": partial(_sampling, folder, tokens, False),
        }
        ours, neox = in_turns(contenders, rounds).values()
        detail = f"{1000 * ours.median / tokens:.0f} against {1000 * neox.median / tokens:.0f} ms a token"
        yield Finding(f"An export, {tokens} tokens: speed over GPT-NeoX", ours.speed_over(neox), low=0.5, detail=detail)


def brief_run(scratch: Path) -> str:
    brief = "corpus.tokenizer=bpe", "corpus.max_tokens=10000000", "steps=1", "batch_size=1", "logger=none"
    return train(settings_for(scratch, "scale=paper", *brief)).detail


def run(scratch: Path) -> Iterator[Finding]:
    folder = brief_run(scratch)
    cases = {"few": (_FEW, True), "whole": (_FEW, False), "many": (_MANY, True)}
    few, whole, many = in_turns({name: partial(_writing, folder, *case) for name, case in cases.items()}, 2).values()
    yield Finding(f"`generate`, {_FEW} tokens: speed over a whole pass for each", few.speed_over(whole))
    growth = [ratio * _FEW / _MANY for ratio in few.speed_over(many)]
    detail = f"{1000 * many.median / _MANY:.0f} against {1000 * few.median / _FEW:.0f} ms"
    yield Finding(f"The time for each of {_MANY} tokens, over that for each of {_FEW}", growth, detail=detail)
    export(load_run(folder), scratch / "exported")
    yield from against_neox(scratch / "exported", 2)
