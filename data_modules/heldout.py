"""The held-out documents and windows that the analyses see."""

from dataclasses import dataclass

import torch

from data_modules.settings import Indexing
from data_modules.store import Split, Store, nothing_held_out
from data_modules.store.stream import TokenStream
from data_modules.windows import Feed, evenly_spread
from hrope.core.errors import unknown_choice

SPLIT_CHOICES = {"test": ["test"], "validation": ["validation"], "both": ["validation", "test"]}


@dataclass(frozen=True)
class Window:
    """A stretch of one held-out document, as the analyses see it.

    >>> window = next(hrope.load_run(folder).windows("test"))
    >>> window.document, window.start, window.true["paragraph"][0]
    ('test/0', 0, tensor(0))
    """

    document: str  # such as "test/17"
    start: int  # the offset of the first token in that document
    tokens: torch.Tensor  # [time]
    coords: torch.Tensor  # [time, axes], as fed to the model
    true: dict[str, torch.Tensor]  # every true coordinate that the corpus has, by its axis
    true_coords: torch.Tensor  # [time, axes], the true coordinates in the order of the model's axes


@dataclass(frozen=True)
class HeldOutDocument:
    """A document that is read from its split on demand. Windows cover only its first `max_tokens` tokens."""

    name: str  # such as "test/17"
    source: str
    split: Split
    index: int
    max_tokens: int | None

    def load(self) -> TokenStream:
        """As much of the document as the windows may cover."""
        return self.split.document(self.index, self.max_tokens)

    def load_whole(self) -> TokenStream:
        return self.split.document(self.index)

    @property
    def is_cut(self) -> bool:
        start, stop = self.split.extent(self.index)
        return self.max_tokens is not None and stop - start > self.max_tokens


def held_out_documents(
    store: Store, split: str, context: int, max_windows: int | None, max_documents: int | None
) -> list[HeldOutDocument]:
    """Up to `max_documents` documents, evenly spread, each cut to its first `max_windows` windows.

    Documents that repeat training text are left out.
    """
    if split not in SPLIT_CHOICES:
        raise unknown_choice("split", split, SPLIT_CHOICES)
    max_tokens = max_windows and max_windows * context
    documents = []
    for name in SPLIT_CHOICES[split]:
        part = store.split(name)
        for index, origin in enumerate(part.origins):
            document = HeldOutDocument(f"{name}/{index}", origin["source"], part, index, max_tokens)
            if document.name not in store.left_out:
                documents.append(document)
    if not documents:
        raise nothing_held_out(store, " and ".join(SPLIT_CHOICES[split]))
    return evenly_spread(documents, max_documents)


def cut_window(
    document: TokenStream, name: str, start: int, stop: int, feed: Feed, indexing: Indexing, axes: list[str]
) -> Window:
    """The tokens from `start` to `stop` of a document. An axis that the corpus lacks has the true coordinate 0."""
    true = {axis: torch.from_numpy(values) for axis, values in document.coordinates(start, stop, indexing).items()}
    return Window(
        document=name,
        start=start,
        tokens=torch.tensor(document.tokens[start:stop]).long(),
        coords=torch.from_numpy(feed(document, start, stop, (name, start))),
        true=true,
        true_coords=torch.stack([true.get(axis, torch.zeros_like(true["token"])) for axis in axes], dim=-1),
    )
