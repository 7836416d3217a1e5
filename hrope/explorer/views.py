"""The page's requests and their answers. A request names all that it depends on, so the server keeps no state."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, get_args

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from data_modules.heldout import Window
from data_modules.segment.document import Notes
from data_modules.segment.layout import detect_layout
from data_modules.segment.prose import is_finished
from data_modules.settings import Layout
from data_modules.sources.code import is_code
from data_modules.store.stream import TokenStream
from data_modules.tasks.examples import SIZES
from hrope.core.errors import HropeError
from hrope.core.settings import Settings
from hrope.evaluation.attention import visible_change
from hrope.evaluation.groups import form_groups, form_pairs
from hrope.evaluation.plots import Palette
from hrope.evaluation.reach import FAULTS, long_losses
from hrope.explorer.reading import Head, PassResults, of_head, read
from hrope.positions.edits import Site, edit_boundary
from hrope.report.attention import check_head
from hrope.runs.run import Run
from hrope.runs.task_run import TaskRun

_AXIS = "paragraph"
_EXAMPLES = [(size, index) for size in SIZES for index in range(30)]  # those of a task that are offered
_OPENING_TOKENS, _OPENING_CHARACTERS = 40, 60  # of a document, in the list of them


class Source(Settings):
    """A held-out document or a pasted text, and the run whose tokenizer reads it."""

    run: NonNegativeInt  # runs go by their place in the list, so no request can name a file
    document: NonNegativeInt = 0  # its index among the held-out documents
    text: str | None = None  # if given, it replaces the document
    layout: Layout | None = None  # None: as the text itself shows


class Query(Settings):
    source: Source
    control: NonNegativeInt | None = None
    edits: Annotated[tuple[int, ...], Field(max_length=1000)] = ()  # in turn, each merges or splits before that token
    head: Head = None
    token: NonNegativeInt = 0  # the token that the user points at


@dataclass(frozen=True)
class Text:
    stream: TokenStream
    is_cut: bool = False
    answers: tuple[int, ...] = ()  # in a task's example, the positions of the scored tokens
    layout: Layout | None = None  # that in which a pasted text was read

    def paragraphs(self, edits: tuple[int, ...] = ()) -> Tensor:
        labels = torch.from_numpy(self.stream.coordinates(0, len(self.stream), "global")[_AXIS])[:, None]
        for at in edits:
            is_boundary = 0 < at < len(labels) and labels[at] != labels[at - 1]
            labels = edit_boundary("merge" if is_boundary else "split", labels, 0, at)
        return labels[:, 0]


def _numbers(values: Tensor | np.ndarray | None) -> Any:
    """Convert to nested lists, or to None if any value is not finite, since JSON has no NaN."""
    array = values.cpu().numpy() if isinstance(values, Tensor) else values
    return None if array is None or not np.isfinite(array).all() else array.tolist()


def _layout_of(text: str, trained: Layout) -> Layout:
    """Detect a pasted text's layout. That of the training corpus is used where it is a finer one of the same kind."""
    if trained in ("chat", "sentence_lines"):  # no text shows these by itself
        return trained
    if is_code(text):
        return trained if trained == "python" else "code"
    layout, lines = detect_layout([text], "", Notes()), text.strip().splitlines()[:-1]
    if layout == "lines" and sum(map(is_finished, lines)) < len(lines) / 2:
        layout = "blank_lines"  # unlike a corpus, it may well be a single paragraph of wrapped lines
    return trained if (layout, trained) == ("blank_lines", "markdown") else layout


def _details(run: Run) -> str:
    graft = run.settings.model.graft
    return (f"grafted onto {graft.name}, " if graft else "") + f"step {run.step:,}"


class Explorer:
    def __init__(self, runs: list[Run], left_out: dict[str, str]) -> None:
        self.runs, self.left_out = runs, left_out
        self._text = lru_cache(maxsize=4)(self._load_text)
        self._pass = lru_cache(maxsize=8)(self._read)
        self._rounding = lru_cache(maxsize=8)(self._measure_rounding)
        groups = form_groups(list(runs))
        palette = Palette({group.label: group.first.description.model for group in groups})
        self._entries: dict[Any, dict[str, Any]] = {
            run: {
                "id": f"{run.manifest.identity}-{run.step}",  # in a URL, which outlives this list
                "label": f"{group.label} on {group.corpus}, seed {run.seed}, {_details(run)}",
                "shape": run.attention_shape,
                "colour": palette[group.label]["color"],
                "controls": [],
            }
            for group in groups
            for run in runs
            if run in group.subjects
        }
        for pair in form_pairs(groups)[0]:
            note = f" (not matched: {', '.join(pair.mismatches)})" * bool(pair.mismatches)
            for run, control in zip(pair.model.subjects, pair.control.subjects, strict=True):
                entry = {"run": runs.index(control), "label": pair.control.label + note}  # type: ignore[arg-type]
                self._entries[run]["controls"].append(entry)

    def listing(self) -> dict[str, Any]:
        notices = [f"Left out {folder}: {why}" for folder, why in self.left_out.items()]
        return {"runs": [self._entries[run] for run in self.runs], "notices": notices, "layouts": get_args(Layout)}

    def documents(self, query: Query) -> dict[str, Any]:
        run = self._run(query.source.run)
        if run.task:
            return {"documents": [f"size {size}, example {index}" for size, index in _EXAMPLES]}
        if not run.corpus.has("test"):
            return {"documents": []}
        split = run.corpus.split("test")
        openings = (run.decode(split.document(n, _OPENING_TOKENS).tokens.tolist()) for n in range(len(split)))
        return {"documents": [" ".join(text.split()).rstrip("\ufffd")[:_OPENING_CHARACTERS] + "…" for text in openings]}

    def view(self, query: Query) -> dict[str, Any]:
        """Return the text with its boundaries, and each model's numbers that do not depend on the pointer."""
        text, models = self._text(query.source), []
        labels = text.paragraphs(query.edits)
        for number, before, now in self._passes(query):
            shown, edited = of_head(now.maps, query.head), now is not before
            models.append(
                {
                    "run": number,
                    "losses": _numbers(now.losses),
                    "isRight": [] if now.is_right is None else [bool(now.is_right[at - 1]) for at in text.answers],
                    "map": _numbers(shown),
                    "grid": None if before.curves is None else _numbers(before.curves.mean(axis=-1)),
                    "gridReach": 0 if before.curves is None else before.curves.shape[-1],
                    "lossChange": _numbers(now.losses - before.losses) if edited else None,
                    "rounding": self._rounding(number, query.source) if edited else None,
                    "mapChange": _numbers(shown - of_head(before.maps, query.head)) if edited else None,
                    "effect": _effect(before, now, labels, query.edits[-1], query.head) if edited else None,
                }
            )
        return {
            "tokens": self._run(query.source.run).token_texts(text.stream.tokens.tolist()),
            "answers": text.answers,
            "sentences": text.stream.sentence_starts.tolist(),
            "paragraphs": text.stream.paragraph_starts.tolist(),
            "labels": labels.tolist(),
            "isCut": text.is_cut,
            "layout": text.layout,
            "models": models,
        }

    def point(self, query: Query) -> dict[str, Any]:
        """Return, for each model, one token's attention, its change by the edits, and the parts of its logits."""
        if query.token >= len(self._text(query.source).stream):
            raise HropeError(f"The text has no token {query.token}.")
        models, pointed = [], range(query.token, query.token + 1)
        for _, before, now in self._passes(query):
            row, change = now.log_rows(pointed, query.head)[0], None
            if now is not before:
                change = visible_change(row, before.log_rows(pointed, query.head)[0])[0]
            parts = {  # a masked key has no logit
                name: [value if math.isfinite(value) else None for value in part.tolist()]
                for name, part in now.logit_parts(query.token, query.head).items()
            }
            models.append({"attention": _numbers(row.exp()), "change": _numbers(change), "parts": parts})
        return {"models": models}

    def _run(self, number: int) -> Run:
        if number >= len(self.runs):
            raise HropeError("There is no such run. Load the page again.")
        return self.runs[number]

    def _passes(self, query: Query) -> list[tuple[int, PassResults, PassResults]]:
        """Return, for the model and any control, its number and its passes before and after the edits."""
        source, run = query.source, self._run(query.source.run)
        if query.control not in (None, *(entry["run"] for entry in self._entries[run]["controls"])):
            raise HropeError("That run is no control of this one. Load the page again.")
        numbers = [number for number in (source.run, query.control) if number is not None]
        for number, other in enumerate(self.runs):
            if number in numbers:
                check_head(other.attention_shape, *query.head or (None, None))
            else:
                other.release()
        return [
            (n, self._pass(n, source, ()), self._pass(n, source, query.edits if self.runs[n].sees(_AXIS) else ()))
            for n in numbers
        ]

    def _load_text(self, source: Source) -> Text:
        run = self._run(source.run)
        longest = run.corpus.longest(SIZES[-1]) if isinstance(run, TaskRun) else run.context
        if source.text is None and isinstance(run, TaskRun):
            if source.document >= len(_EXAMPLES):
                raise HropeError("This task has no such example. Choose one from the list.")
            size, index = _EXAMPLES[source.document]
            example = run.corpus.example(f"test/{index}", size)
            text = Text(example.stream, answers=tuple(example.answers.tolist()))
        elif source.text is None:
            if not run.corpus.has("test") or source.document >= len(run.corpus.split("test")):
                raise HropeError("This run has no such held-out document. Paste a text instead.")
            split = run.corpus.split("test")
            start, stop = split.extent(source.document)
            text = Text(split.document(source.document, run.context), stop - start > run.context)
        elif not source.text.strip():
            raise HropeError("The text is empty. Paste a few paragraphs, with a blank line between them.")
        else:
            layout = None if run.task else source.layout or _layout_of(source.text, run.corpus.info.layout)
            text = Text(run.read(source.text, layout), layout=layout)
        if not 2 <= (length := len(text.stream)) <= longest:
            advice = "Add some words." if length < 2 else f"Keep about {longest / length:.0%} of it."
            raise HropeError(f"This model reads 2 to {longest:,} tokens, and the text has {length:,}. {advice}")
        if length > run.context:
            window = run.window(text.stream, "text", 0, length)
            if fault := long_losses(run, window.tokens, window.coords)[1]:
                raise HropeError(f"This model cannot read {length:,} tokens: {FAULTS[fault]}. Choose a shorter text.")
        return text

    def _window(self, run: Run, source: Source, edits: tuple[int, ...]) -> Window:
        """Return the edited text as a model is fed it. A control gets the true paragraphs too, so edits reach it."""
        text, name = self._text(source), "text" if source.text is not None else f"test/{source.document}"
        window = run.window(text.stream, name, 0, len(text.stream))
        if run.sees(_AXIS):
            window.coords[:, run.axes.index(_AXIS)] = text.paragraphs(edits)
        return window

    def _read(self, number: int, source: Source, edits: tuple[int, ...]) -> PassResults:
        window = self._window(run := self.runs[number], source, edits)
        return read(run, window.tokens, window.coords, self._text(source).paragraphs(), with_curves=not edits)

    def _measure_rounding(self, number: int, source: Source) -> float:
        """Return the rounding error in a token's change of loss, as a root mean square.

        It is the change in a pass whose embeddings differ only in their last bit, so that most steps round anew.
        Some round as before: against float64, the error of a graft onto pythia-70m is about 1.5 times that change.
        """
        window = self._window(run := self.runs[number], source, ())
        with run.model.get_submodule("embedding").register_forward_hook(lambda _, __, x: x.nextafter(x.roll(1))):
            difference = run.token_losses(window.tokens, window.coords) - self._pass(number, source, ()).losses
        return 1.5 * difference.square().mean().sqrt().item()


def _effect(before: PassResults, now: PassResults, labels: Tensor, at: int, head: Head) -> float | None:
    """Return the mean change of log attention across the place of the last edit, as `interventions` measures it."""
    start, stop = int((labels < labels[at - 1]).sum()), int((labels <= labels[at]).sum())
    after, original = (each.log_rows(range(at, stop), head) for each in (now, before))
    change, visible = Site(start, at, stop).across(visible_change(after, original))
    return _numbers(change / visible)
