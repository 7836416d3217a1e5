"""Sample text from a run, token by token."""

import math
from typing import Any

import numpy as np
import torch

from data_modules.settings import Layout
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng


@torch.no_grad()
def generate(run: Any, prompt: str, max_tokens: int, temperature: float, seed: int, layout: Layout | None) -> str:
    """The body of `Run.generate`. The text is segmented again after each token."""
    if max_tokens < 0 or not 0 <= temperature < math.inf:
        raise HropeError(f"max_tokens and temperature cannot be negative, but are {max_tokens} and {temperature}.")
    stream, text, rng = run.read(prompt, layout), prompt, derive_rng(seed, "generate")
    tokens, end_of_text = stream.tokens.tolist(), run.training_corpus.split("validation").stream.tokens[-1]
    read = len(run.decode(tokens))
    for _ in range(max_tokens):
        window = run.window(stream, "text", max(0, len(stream) - run.context), len(stream))
        hidden = run.model.hidden(window.tokens[None].to(run.device), window.coords[None].to(run.device))
        logits = (run.model.head[: run.model.vocab_size] @ hidden[0, -1]).cpu().numpy()
        tokens.append(int(np.argmax(logits + temperature * rng.gumbel(size=len(logits)))))  # a softmax's draw
        if tokens[-1] == end_of_text:
            break
        text = prompt + run.decode(tokens)[read:]
        stream = run.structure_of(torch.tensor(tokens), text, layout)
    return text
