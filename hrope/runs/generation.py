"""Sample text from a run, token by token."""

import math
from typing import Protocol

import numpy as np

from data_modules.heldout import Window
from data_modules.settings import Layout
from data_modules.store import Store
from data_modules.store.decoding import token_texts
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng
from hrope.model.decoder import Decoder
from hrope.model.decoding import NextToken
from hrope.runs.structure import GrowingText


class TrainedModel(Protocol):
    """What generation needs of a run."""

    training_corpus: Store
    context: int
    device: str

    @property
    def model(self) -> Decoder: ...

    def window(self, document: TokenStream, name: str, start: int, stop: int) -> Window: ...

    def read(self, text: str, layout: Layout | None = None) -> TokenStream: ...


def generate(
    run: TrainedModel, prompt: str, max_tokens: int, temperature: float, seed: int, layout: Layout | None
) -> str:
    """The body of `Run.generate`."""
    if max_tokens < 0 or not 0 <= temperature < math.inf:
        raise HropeError(f"max_tokens and temperature cannot be negative, but are {max_tokens} and {temperature}.")
    corpus, rng, next_token = run.training_corpus, derive_rng(seed, "generate"), NextToken(run.model)
    end_of_text = int(corpus.split("validation").stream.tokens[-1])
    text = GrowingText(corpus.encoder, layout or corpus.info.layout, corpus.info.axes, end_of_text)
    if prompt.strip():
        text.begin_with(run.read(prompt, layout))
    else:
        text.append(end_of_text)  # training shows a document after the end of the one before
    given, unshown = len(text.tokens), int(not prompt.strip())
    for length in range(given, given + max_tokens):
        window = run.window(text.stream, "text", max(0, length - run.context), length)
        # Once the window slides, every token in it has lost some of its context, and so its keys and values.
        inputs = window.tokens.to(run.device), window.coords.to(run.device)
        logits = next_token.logits(*inputs, use_cache=not window.start).cpu().numpy()
        token = int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))  # a draw from the softmax
        if token == end_of_text:
            break
        text.append(token)
    return prompt + "".join(token_texts(corpus.encoder.tokenizer, text.tokens[unshown:])[given - unshown :])
