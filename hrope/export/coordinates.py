"""Derive the coordinates that an exported model is fed from its token ids."""

import json
import tempfile
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from data_modules.settings import Layout
from data_modules.store import Store
from data_modules.store.encoder import PUNKT_FILE, TOKENIZER_FILE, Encoder
from data_modules.store.stream import TokenStream
from hrope.config import ModelSettings
from hrope.core.errors import HropeError
from hrope.core.plugins import Plugin
from hrope.positions.labels import BOUNDARY_RULES, Labeller
from hrope.runs.structure import GrowingText

SEGMENTER_FILE = "segmenter.json"
_GIVE_COORDS = "Pass coords=, such as those of hrope's run.encode(text)."


class Segmenter(BaseModel):
    """All that an export keeps of its corpus. It has its own tokenizer, so that a model saved alone is whole."""

    layout: Layout
    headings: str
    separators: str
    axes: list[str]
    lengths: dict[str, dict[int, int]]  # how often each length of a segment occurs; a control draws from these
    punkt: str  # the content of these two files of a store
    tokenizer: str

    @classmethod
    def of(cls, store: Store) -> "Segmenter":
        punkt, info = json.loads((store.folder / PUNKT_FILE).read_bytes()), store.info
        if (rules := punkt.get("rules", 1)) < 3:  # these stores list the corpus's words, even those that occur once
            short = [word for word in punkt["abbreviations"] if len(word.replace(".", "")) <= 4]
            punkt = {"abbreviations": short, "rules": rules}
        return cls(
            **info.model_dump(include={"layout", "axes", "lengths"}),
            **info.settings.model_dump(include={"headings", "separators"}),
            punkt=json.dumps(punkt),
            tokenizer=store.encoder.tokenizer.to_str(),
        )

    def encoder(self) -> Encoder:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, PUNKT_FILE).write_text(self.punkt, "utf-8")
            Path(folder, TOKENIZER_FILE).write_text(self.tokenizer, "utf-8")
            encoder = Encoder(Path(folder), self.headings, self.separators)
            _ = encoder.tokenizer, encoder.looks_ahead  # each reads its file
        return encoder


def reads_structure(settings: ModelSettings) -> bool:
    """Whether some coordinate that the model reads may follow the true sentences or paragraphs."""
    blind = ["none", "constant", "reading_order", *(BOUNDARY_RULES if settings.indexing == "global" else ())]
    return any(axis.rule not in blind for name, axis in settings.axes.items() if settings.sees(name))


class Coordinates:
    """Gives token ids the coordinates that `Run.encode` gives their text, a control's random labels included."""

    def __init__(self, segmenter: Segmenter, settings: ModelSettings, seed: int, end_of_text: int) -> None:
        self.segmenter, self.encoder, self.end_of_text = segmenter, segmenter.encoder(), end_of_text
        self.settings, self.labeller = settings, Labeller(settings, segmenter.lengths, seed)

    def of_window(self, tokens: np.ndarray, start: int) -> np.ndarray:
        """Return [time, axes] for the tokens from `start` on, for a prediction of the token after them."""
        return self.labeller(self._structure(tokens), start, len(tokens), ("text", start))

    def of_each_token(self, tokens: np.ndarray) -> np.ndarray:
        """Return [time, axes], in which no row depends on a later token."""
        stream = self._structure(tokens)
        coords = self.labeller(stream, 0, len(tokens), ("text", 0))
        if any(isinstance(axis.rule, Plugin) for axis in self.settings.axes.values()):  # it sees the whole window
            for stop in range(1, len(tokens)):
                if not np.array_equal(self.labeller(stream, 0, stop, ("text", 0))[-1], coords[stop - 1]):
                    raise HropeError(
                        f"This model's label rule looks ahead: the label of token {stop - 1} changes with the tokens "
                        f"after it, so its logits would give those away. {_GIVE_COORDS}"
                    )
        return coords

    def _structure(self, tokens: np.ndarray) -> TokenStream:
        segmenter, first = self.segmenter, np.zeros(1, np.int64)
        if not reads_structure(self.settings):
            return TokenStream(tokens, first, first, first, dict.fromkeys(segmenter.axes, first), 0 * tokens)
        if segmenter.separators == "drop":
            raise HropeError(
                "This model was trained with corpus.separators=drop, so its token ids do not show where a paragraph "
                f"ends. {_GIVE_COORDS}"
            )
        text = GrowingText(self.encoder, segmenter.layout, segmenter.axes, self.end_of_text)
        for token in tokens.tolist():
            text.append(token)
        return text.stream
