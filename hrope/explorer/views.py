"""The page's requests and their answers. A request names all that it depends on, so the server keeps no state."""

import math
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import permutations
from typing import Annotated, Any, NamedTuple, get_args

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from data_modules.segment.document import Notes
from data_modules.settings import Layout
from data_modules.sources.detect import detect_layout, is_code, is_prose
from data_modules.store.stream import TokenStream
from data_modules.tasks.examples import SIZES
from hrope.analyses.heads import head_curves, head_products
from hrope.analyses.length import FAULTS, long_losses
from hrope.core.errors import HropeError
from hrope.core.settings import Settings
from hrope.evaluation.attention import log_mean_attention, visible_change
from hrope.evaluation.groups import form_groups, form_pairs
from hrope.evaluation.plots import Palette
from hrope.model.capture import KVCache, ScoreFactors
from hrope.model.edits import Site, edit_boundary
from hrope.report.attention import check_head, paragraph_map
from hrope.runs.run import Run, TaskRun
from hrope.stats.within import DEPTH_RANGE

Head = tuple[int, int] | None  # a layer and one of its heads; None stands for the mean of all heads
Edits = tuple[int, ...]  # in turn, each merges or splits the paragraphs before that token

_EXAMPLES = [(size, index) for size in SIZES for index in range(30)]  # the examples of a task that are offered
_OPENING_TOKENS = 40  # the list of documents shows this much of each
_OPENING_CHARACTERS = 60
_PYTHON = re.compile(  # a line that only Python has
    r"^\s*((async )?def \w+\((.*:|[^)]*)|class \w+(\(.*\))?:"
    r"|import [\w.]+( as \w+)?|from [\w.]+ import [\w(*].*)\s*(#.*)?$",
    re.M,
)
_FEWEST_PAIRS = 50  # the head grid uses a displacement only if this many pairs of tokens have it


class Source(Settings):
    """A held-out document or a pasted text, and the run whose tokenizer reads it."""

    run: NonNegativeInt  # runs go by their place in the list, so no request can name a file
    document: NonNegativeInt = 0  # the index among the held-out documents
    text: str | None = None  # if given, it replaces the document
    layout: Layout | None = None  # None: the layout that the text itself shows


class Query(Settings):
    """What the page asks about."""

    source: Source
    control: NonNegativeInt | None = None
    edits: Annotated[Edits, Field(max_length=1000)] = ()
    head: Head = None
    token: NonNegativeInt = 0  # the token that the user points at


class Text(NamedTuple):
    """The text that a `Source` names."""

    stream: TokenStream
    is_cut: bool = False
    answers: tuple[int, ...] = ()  # in a task's example, the positions of the scored tokens
    layout: Layout | None = None  # the layout in which a pasted text was read

    def paragraphs(self, edits: Edits = ()) -> Tensor:
        """Return each token's paragraph after the edits."""
        labels = torch.from_numpy(self.stream.coordinates(0, len(self.stream), "global")["paragraph"])[:, None]
        for at in edits:
            is_boundary = 0 < at < len(labels) and labels[at] != labels[at - 1]
            labels = edit_boundary("merge" if is_boundary else "split", labels, 0, at)
        return labels[:, 0]


class ForwardPass:
    """One model's pass over one text. Any row of any head's attention follows from it without running the model."""

    def __init__(self, run: Run, tokens: Tensor, coords: Tensor, paragraphs: Tensor, with_curves: bool) -> None:
        """The maps and curves go by `paragraphs`, the labels of the unedited text, so that edits can be compared."""
        self.run = run
        self.tokens = tokens
        self.coords = coords
        cache = KVCache(keeps_losses=True, keeps_logits=True)
        maps = []
        sums = []

        def layers() -> Iterator[Tensor]:
            for layer in run.log_attention_by_layer(tokens, coords[None], 0, cache):
                maps.append(paragraph_map(layer[0].exp(), paragraphs))
                if with_curves:
                    sums.append(head_products(layer[0], paragraphs, run.device))
                yield layer

        self.log_attention = log_mean_attention(layers())[0]  # [queries, keys], for the mean of all heads
        assert cache.losses is not None
        self.losses = cache.losses[0]  # of each token but the first
        self.factors = ScoreFactors(cache.logits, run.model)
        self.maps = torch.stack(maps)  # [layers, heads, paragraphs, paragraphs]

        # Each head's within-query curve [layers, heads, displacements], as far as the text decides it for all heads.
        self.curves = None
        if with_curves:
            products, pairs = zip(*sums, strict=True)
            curves = head_curves(np.stack(products), pairs[0])
            is_decided = np.isfinite(curves).all(axis=(0, 1)) & (pairs[0] >= _FEWEST_PAIRS)
            if reach := is_decided[:DEPTH_RANGE].cumprod().sum():
                self.curves = curves[..., :reach]

    def log_rows(self, queries: range, head: Head) -> Tensor:
        """Return the log attention [queries, keys] of some queries, to the tokens up to the first of these queries."""
        if head is None:
            return self.log_attention[queries.start : queries.stop, : queries.start + 1]
        return self.factors.log_attention(head[0], queries)[head[1], :, : queries.start + 1]

    @cached_property
    @torch.no_grad()
    def likeliest(self) -> Tensor:
        """The token that the model expects after each token."""
        run = self.run
        return run.model(self.tokens[None].to(run.device), self.coords[None].to(run.device))[0].argmax(dim=-1).cpu()

    @cached_property
    def rounding(self) -> float:
        """The rounding error in a token's change of loss, as a root mean square.

        We measure the change in a pass whose embeddings differ only in their last bit, so that most steps round anew.
        Some round as before: against float64, the error of a graft onto pythia-70m is about 1.5 times that change.
        """
        with self.run.model.embedding.register_forward_hook(lambda _, __, x: x.nextafter(x.roll(1))):
            difference = self.run.token_losses(self.tokens, self.coords) - self.losses
        return 1.5 * difference.square().mean().sqrt().item()


class Explorer:
    """Answers the page. `listing`, `documents`, `view` and `point` each return the JSON of one route."""

    def __init__(self, runs: list[Run], left_out: dict[str, str]) -> None:
        self.runs = runs
        self.notices = [f"Left out {folder}: {why}" for folder, why in left_out.items()]
        self._text = lru_cache(maxsize=4)(self._load_text)
        self._pass = lru_cache(maxsize=8)(self._run_model)
        groups = form_groups(list(runs))
        palette = Palette({group.label: group.first.description.model for group in groups})
        self._entries: dict[Any, dict[str, Any]] = {}
        for run in runs:
            group = next(group for group in groups if run in group.subjects)
            graft = run.settings.model.graft
            base = f"grafted onto {graft.name}, " if graft else ""
            self._entries[run] = {
                "id": f"{run.manifest.identity}-{run.step}",  # for a URL, which outlives this list
                "label": f"{group.label} on {group.corpus}, seed {run.seed}, {base}step {run.step:,}",
                "shape": run.attention_shape,
                "colour": palette[group.label]["color"],
                "controls": [],
            }
        for pair in form_pairs(groups)[0]:
            flaw = f" (not matched: {', '.join(pair.mismatches)})" if pair.mismatches else ""
            for ours, theirs in permutations((pair.model, pair.control)):
                for own, other in zip(ours.subjects, theirs.subjects, strict=True):
                    entry = {
                        "run": list(self._entries).index(other),
                        "label": theirs.label + flaw,
                        "isControl": theirs is pair.control,
                    }
                    self._entries[own]["controls"].append(entry)

    def listing(self) -> dict[str, Any]:
        return {"runs": list(self._entries.values()), "notices": self.notices, "layouts": get_args(Layout)}

    def documents(self, query: Query) -> dict[str, Any]:
        """Return a title for each text that can be chosen."""
        run = self._run(query.source)
        titles = []
        if run.task:
            titles = [f"size {size}, example {index}" for size, index in _EXAMPLES]
        elif run.corpus.has("test"):
            split = run.corpus.split("test")
            for number in range(len(split)):
                opening = run.decode(split.document(number, _OPENING_TOKENS).tokens.tolist())
                titles.append(" ".join(opening.split()).rstrip("\ufffd")[:_OPENING_CHARACTERS] + "…")
        return {"documents": titles}

    def view(self, query: Query) -> dict[str, Any]:
        """Return the text with its boundaries, and each model's numbers that do not depend on the pointer."""
        text = self._text(query.source)
        labels = text.paragraphs(query.edits)
        models = []
        for number, before, after in self._passes(query):
            shown = _of_head(after.maps, query.head)
            is_edited = after is not before
            models.append(
                {
                    "run": number,
                    "losses": _numbers(after.losses),
                    "isRight": [bool(after.likeliest[at - 1] == after.tokens[at]) for at in text.answers],
                    "likeliest": after.run.task and after.run.token_texts(after.likeliest.tolist()),
                    "map": _numbers(shown),
                    "grid": None if before.curves is None else _numbers(before.curves.mean(axis=-1)),
                    "gridReach": 0 if before.curves is None else before.curves.shape[-1],
                    "lossChange": _numbers(after.losses - before.losses) if is_edited else None,
                    "rounding": before.rounding if is_edited else None,
                    "mapChange": _numbers(shown - _of_head(before.maps, query.head)) if is_edited else None,
                    "effect": _effect(before, after, labels, query) if is_edited else None,
                }
            )
        return {
            "tokens": self._run(query.source).token_texts(text.stream.tokens.tolist()),
            "answers": text.answers,
            "sentences": text.stream.sentence_starts.tolist(),
            "paragraphs": text.stream.paragraph_starts.tolist(),
            "labels": labels.tolist(),
            "isCut": text.is_cut,
            "layout": text.layout,
            "models": models,
        }

    def point(self, query: Query) -> dict[str, Any]:
        """Return, for each model, one token's attention, its change by the edits, and the parts of its logits.

        For a task's answer, the attention is that of the token before, at which the model gives that answer.
        """
        text = self._text(query.source)
        if query.token >= len(text.stream):
            raise HropeError(f"The text has no token {query.token}.")
        token = query.token - 1 if query.token in text.answers else query.token
        pointed = range(token, token + 1)
        models = []
        for _, before, after in self._passes(query):
            row = after.log_rows(pointed, query.head)[0]
            change = None
            if after is not before:
                change = _numbers(visible_change(row, before.log_rows(pointed, query.head)[0])[0])
            parts = {}
            for name, part in after.factors.parts(token).items():
                logits = _of_head(part[:, :, 0, : pointed.stop], query.head).tolist()
                parts[name] = [logit if math.isfinite(logit) else None for logit in logits]  # a masked key has none
            models.append({"attention": _numbers(row.exp()), "change": change, "parts": parts})
        return {"models": models}

    def _run(self, source: Source) -> Run:
        if source.run >= len(self.runs):
            raise HropeError("There is no such run. Load the page again.")
        return self.runs[source.run]

    def _passes(self, query: Query) -> Iterator[tuple[int, ForwardPass, ForwardPass]]:
        """Yield, for the model and any control, its number and its passes before and after the edits."""
        source = query.source
        numbers = [source.run]
        if query.control is not None:
            if all(entry["run"] != query.control for entry in self._entries[self._run(source)]["controls"]):
                raise HropeError("That run is no control of this one. Load the page again.")
            numbers.append(query.control)
        for number, run in enumerate(self.runs):
            if number not in numbers:
                run.release()
            elif query.head:
                check_head(run.attention_shape, *query.head)
        for number in numbers:
            run = self.runs[number]
            edits = query.edits if run.sees("paragraph") else ()
            yield number, self._pass(run, source, ()), self._pass(run, source, edits)

    def _load_text(self, source: Source) -> Text:
        run = self._run(source)
        if source.text is not None:
            if not source.text.strip():
                raise HropeError("The text is empty. Paste a few paragraphs, with a blank line between them.")
            info = run.corpus.info
            layout = None if run.task else source.layout or _layout_of(source.text, info.layout)
            if run.task or info.settings.separators == "drop":  # the model has never read a paragraph's line ends
                stream = run.read(source.text, layout)
            else:  # the text stays as it was typed, and the layout decides only on its boundaries
                tokens = run.tokenizer.encode(source.text, add_special_tokens=False).ids
                stream = run.structure_of(torch.tensor(tokens), layout)
            text = Text(stream, layout=layout)
        elif isinstance(run, TaskRun):
            if source.document >= len(_EXAMPLES):
                raise HropeError("This task has no such example. Choose one from the list.")
            size, index = _EXAMPLES[source.document]
            example = run.corpus.example(f"test/{index}", size)
            text = Text(example.stream, answers=tuple(example.answers.tolist()))
        else:
            if not run.corpus.has("test") or source.document >= len(run.corpus.split("test")):
                raise HropeError("This run has no such held-out document. Paste a text instead.")
            split = run.corpus.split("test")
            start, stop = split.extent(source.document)
            text = Text(split.document(source.document, run.context), is_cut=stop - start > run.context)

        length = len(text.stream)
        longest = run.corpus.longest(SIZES[-1]) if isinstance(run, TaskRun) else run.context
        if not 2 <= length <= longest:
            advice = "Add some words." if length < 2 else f"Keep about {longest / length:.0%} of it."
            raise HropeError(f"This model reads 2 to {longest:,} tokens, and the text has {length:,}. {advice}")
        if length > run.context:
            window = run.window(text.stream, "text", 0, length)
            if fault := long_losses(run, window.tokens, window.coords)[1]:
                raise HropeError(f"This model cannot read {length:,} tokens: {FAULTS[fault]}. Choose a shorter text.")
        return text

    def _run_model(self, run: Run, source: Source, edits: Edits) -> ForwardPass:
        """Run a model on the edited text. A control gets the true paragraphs too, so that the edits reach it."""
        text = self._text(source)
        name = f"test/{source.document}" if source.text is None else "text"
        window = run.window(text.stream, name, 0, len(text.stream))
        if run.sees("paragraph"):
            window.coords[:, run.axes.index("paragraph")] = text.paragraphs(edits)
        return ForwardPass(run, window.tokens, window.coords, text.paragraphs(), with_curves=not edits)


def _layout_of(text: str, trained: Layout) -> Layout:
    """Detect a pasted text's layout. The training corpus's layout wins where it is a finer one of the same kind."""
    if trained in ("chat", "sentence_lines"):  # no text shows these layouts by itself
        return trained
    if _PYTHON.search(text) and "```" not in text:
        return trained if trained == "python" else "code"
    has_lines = re.search(r"\S *\n *\S", text)  # within a paragraph
    if is_code(text) or (has_lines and trained != "markdown" and not is_prose(text)):  # such as HTML, YAML or a list
        return "code"
    # Unlike a corpus, a pasted text may be a single paragraph of wrapped lines, so a second paragraph is added.
    layout = detect_layout([f"{text}\n\nMore."], "", Notes())
    return trained if layout == "blank_lines" and trained == "markdown" else layout


def _effect(before: ForwardPass, after: ForwardPass, labels: Tensor, query: Query) -> float | None:
    """Return the mean change of log attention across the place of the last edit, as `interventions` measures it."""
    at = query.edits[-1]
    start = int((labels < labels[at - 1]).sum())
    stop = int((labels <= labels[at]).sum())
    rows = (each.log_rows(range(at, stop), query.head) for each in (after, before))
    change, visible = Site(start, at, stop).across(visible_change(*rows))
    return _numbers(change / visible)


def _of_head(values: Tensor, head: Head) -> Tensor:
    """Select one head of `values` [layers, heads, ...], or average over all heads."""
    return values.mean(dim=(0, 1)) if head is None else values[head]


def _numbers(values: Tensor | np.ndarray) -> Any:
    """Convert to nested lists, or to None if any value is not finite, since JSON has no NaN."""
    return values.tolist() if torch.as_tensor(values).isfinite().all() else None
