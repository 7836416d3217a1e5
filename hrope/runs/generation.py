"""Sample text from a run, token by token."""

import math
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from data_modules.heldout import Window
from data_modules.settings import Layout
from data_modules.store import Store
from data_modules.store.decoding import token_texts
from data_modules.store.stream import TokenStream
from hrope.core.errors import HropeError
from hrope.core.seeds import derive_rng
from hrope.model.decoder import Decoder


class TrainedModel(Protocol):
    """What generation needs of a run."""

    training_corpus: Store
    context: int
    device: str

    @property
    def model(self) -> Decoder: ...

    def window(self, document: TokenStream, name: str, start: int, stop: int) -> Window: ...

    def read(self, text: str, layout: Layout | None = None) -> TokenStream: ...

    def structure_of(
        self, tokens: torch.Tensor, text: str | None = None, layout: Layout | None = None
    ) -> TokenStream: ...


@torch.no_grad()
def generate(
    run: TrainedModel, prompt: str, max_tokens: int, temperature: float, seed: int, layout: Layout | None
) -> str:
    """The body of `Run.generate`. The text is segmented again after each token."""
    if max_tokens < 0 or not 0 <= temperature < math.inf:
        raise HropeError(f"max_tokens and temperature cannot be negative, but are {max_tokens} and {temperature}.")
    corpus, rng, is_new = run.training_corpus, derive_rng(seed, "generate"), not prompt.strip()
    end_of_text = int(corpus.split("validation").stream.tokens[-1])
    stream = _empty(corpus.info.axes) if is_new else run.read(prompt, layout)
    tokens, prompt_length, written = stream.tokens.tolist(), len(stream), ""
    for _ in range(max_tokens):
        fed = _after_end_of_text(stream, end_of_text) if is_new else stream
        window = run.window(fed, "text", max(0, len(fed) - run.context), len(fed))
        hidden = run.model.hidden(window.tokens[None].to(run.device), window.coords[None].to(run.device))
        logits = (run.model.head[: run.model.vocab_size] @ hidden[0, -1]).cpu().numpy()
        tokens.append(int(np.argmax(logits + temperature * rng.gumbel(size=len(logits)))))  # a draw from the softmax
        if tokens[-1] == end_of_text:
            break
        written = "".join(token_texts(corpus.encoder.tokenizer, tokens)[prompt_length:])
        found = run.structure_of(torch.tensor(tokens), written if is_new else prompt + written, layout)
        stream = found if corpus.encoder.looks_ahead or not len(stream) else _extend(stream, found)
    return prompt + written


def _empty(axes: list[str]) -> TokenStream:
    none = np.zeros(0, np.int64)
    return TokenStream(none, none, none, none, dict.fromkeys(axes, none), none)


def _after_end_of_text(document: TokenStream, end_of_text: int) -> TokenStream:
    """A document as training shows it: after the end-of-text token of the one before."""
    return TokenStream(
        np.append(end_of_text, document.tokens),
        np.append(0, document.document_starts + 1),
        np.append(0, document.paragraph_starts + 1),
        np.append(0, document.sentence_starts + 1),
        {axis: np.append(0, values) for axis, values in document.labels.items()},
        np.append(0, document.sizes),
    )


def _extend(stream: TokenStream, found: TokenStream) -> TokenStream:
    """Add the last token of `found` to `stream`. The earlier tokens keep the coordinates that the model was fed.

    The two differ only if a model writes what no corpus holds, such as a code fence without a blank line before
    it. A boundary that shows too late then begins at this token.
    """
    new_paragraph = int(found.paragraph_starts[-1] > stream.paragraph_starts[-1])
    new_sentence = int(new_paragraph or found.sentence_starts[-1] > stream.sentence_starts[-1])
    here = np.array([len(stream)])
    return replace(
        found,
        paragraph_starts=np.append(stream.paragraph_starts, here[:new_paragraph]),
        sentence_starts=np.append(stream.sentence_starts, here[:new_sentence]),
        labels={axis: np.append(old, found.labels[axis][-1:][:new_sentence]) for axis, old in stream.labels.items()},
    )
