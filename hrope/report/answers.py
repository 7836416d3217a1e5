"""Each question, and its answer in plain words. Every word follows from an interval in the table."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import pandas as pd

from hrope.analyses.corpus_stats import DEEPER, SHALLOWER
from hrope.analyses.substitution import RULES
from hrope.report.select import Record, basis, by_subject, estimate, pooled, sign


@dataclass(frozen=True)
class Answer:
    about: str
    verdict: str
    evidence: str


@dataclass(frozen=True)
class Question:
    text: str
    answers: list[Answer]


def _answer(row: Record, verdict: str, evidence: str) -> Answer:
    about = " against ".join(filter(None, (row.model, row.control))) + f" on {row.corpus}"
    caveat = next((part for part in row.note.split("; ") if part.startswith("not matched")), "")
    details = [evidence + (f" ({basis(row)})" if basis(row) else ""), caveat and f"These two are {caveat}"]
    return Answer(about, verdict, ". ".join(filter(None, details)) + ".")


def _by_sign(row: Record, below: str, above: str) -> str:
    if row.status != "ok":
        return "Too little data to say."
    return {-1: below, 0: "Unresolved.", 1: above}[sign(row)]


def _best(found: dict[str, Record], by_depth: str, by_lowest: str) -> tuple[Record, str]:
    """The row for U* where there are wells to compare, else the one for the lowest measured U."""
    row = found.get(by_depth)
    return (row, "U*") if row is not None and row.status == "ok" else (found[by_lowest], "the lowest measured U")


def _wells(table: pd.DataFrame) -> Iterator[Answer]:
    for found in by_subject(pooled(table, "well", "u_star", "u_min", "location")):
        depth, lowest = found["u_star"], found["u_min"]
        if depth.status == "ok":
            verdict = f"Yes, {found['location'].value:.1f} {depth.axis}s out" + (
                f", but {depth.note}." if depth.note else "."
            )
            yield _answer(depth, verdict, f"U* is {estimate(depth)}")
        elif depth.status == "no_well":
            verdict = (
                "No well, though attention is lower across boundaries." if sign(lowest) < 0 else "No well was found."
            )
            yield _answer(depth, verdict, f"The lowest measured U is {estimate(lowest)}; {depth.note}")
        else:
            yield _answer(depth, "Too little data to say.", depth.note)


def _gaps(table: pd.DataFrame) -> Iterator[Answer]:
    for found in by_subject(pooled(table, "well", "gap", "gap_u_min", "more_documents", "more_seeds")):
        row, name = _best(found, "gap", "gap_u_min")
        verdicts = (
            ("Yes, deeper.", "No, shallower.")
            if name == "U*"
            else ("Its curve goes lower.", "No, the control's curve goes lower.")
        )
        evidence = f"The gap in {name} is {estimate(row)}" + ("" if name == "U*" else "; they do not both have a well")
        answer = _answer(row, _by_sign(row, *verdicts), evidence)
        if "more_documents" in found:
            answer = Answer(answer.about, answer.verdict, f"{answer.evidence} {_advice(found)}")
        yield answer


def _advice(found: dict[str, Record]) -> str:
    documents, seeds = found["more_documents"], found["more_seeds"]
    limit = documents.note.split("; ")[-1].capitalize()
    needs = [
        f"{row.value:,.0f} more {what}" for row, what in ((documents, "documents"), (seeds, "seeds")) if row.value > 0
    ]
    if math.isnan(documents.value):
        return f"{limit}. No feasible study would resolve a gap of {documents.x:g}."
    if not needs:
        return f"{limit}. This much data would already resolve a gap of {documents.x:g}."
    return f"{limit}. About {' and '.join(needs)} would resolve a gap of {documents.x:g}."


def _spreads(table: pd.DataFrame) -> Iterator[Answer]:
    for row in pooled(table, "well", "spread_ratio", "spread_ratio_u_min").itertuples():
        verdict = "Yes, more." if row.ci_low > 1 else "No, less." if row.ci_high < 1 else "Unresolved."
        name = "U*" if row.quantity == "spread_ratio" else "the lowest measured U"
        yield _answer(row, verdict, f"The ratio of the ranges of {name} is {estimate(row, signed=False)}")


def _interventions(table: pd.DataFrame) -> Iterator[Answer]:
    verdicts = {
        (1, -1): "Yes: a merge raises attention across the boundary, and a split lowers it.",
        (-1, 1): "Yes: a merge lowers attention across the boundary, and a split raises it.",
        (1, 1): "No: both raise it.",
        (-1, -1): "No: both lower it.",
    }
    for found in by_subject(pooled(table, "interventions", "merge", "split")):
        merge, split = found["merge"], found["split"]
        verdict = verdicts.get((sign(merge), sign(split)), "Unresolved.")
        if merge.ci_low == merge.ci_high == split.ci_low == split.ci_high == 0:
            verdict = f"Neither has any effect: the model has no {merge.axis} coordinate."
        yield _answer(merge, verdict, f"Merge {estimate(merge)}, split {estimate(split)}")


def _doses(table: pd.DataFrame) -> Iterator[Answer]:
    for _, curve in pooled(table, "dose", "dose").groupby(["corpus", "model"], sort=False):
        if curve["value"].fillna(0).any():
            row = min(curve[curve["x"] > 0].itertuples(), key=lambda row: row.value)
            rivals = ", ".join(f"{r.x:g}" for r in curve.itertuples() if r.x != row.x and r.ci_low <= row.ci_high)
            verdict = _by_sign(row, f"Yes, most at a displacement of {row.x:g}.", "No, every displacement raises it.")
            overlap = f"; the intervals at {rivals} overlap that one" if rivals and sign(row) < 0 else ""
            yield _answer(row, verdict, f"The lowest change from displacement 0 is {estimate(row)}{overlap}")


def _shuffles(table: pd.DataFrame) -> Iterator[Answer]:
    for found in by_subject(pooled(table, "shuffle", "u_star_change", "u_min_change")):
        row, name = _best(found, "u_star_change", "u_min_change")
        yield _answer(
            row, _by_sign(row, "Yes, it falls.", "Yes, it rises."), f"The change of {name} is {estimate(row)}"
        )
    for found in by_subject(pooled(table, "shuffle", "u_star_change_gap", "u_min_change_gap")):
        row, name = _best(found, "u_star_change_gap", "u_min_change_gap")
        verdict = _by_sign(row, "The change is below the control's.", "The change is above the control's.")
        yield _answer(row, verdict, f"The changes of {name} differ by {estimate(row)}")


def _substitutions(table: pd.DataFrame) -> Iterator[Answer]:
    steps = [f"{second}_minus_{first}" for first, second in pairwise(RULES)]
    for found in by_subject(pooled(table, "substitution", *steps)):
        signs = {sign(row) for row in found.values()}
        verdict = "No." if -1 in signs else "Yes." if signs == {1} else "Unresolved."
        evidence = ", ".join(f"{name.replace('_', ' ')} {estimate(row)}" for name, row in found.items())
        yield _answer(found[steps[0]], verdict, evidence.capitalize())


def _losses(table: pd.DataFrame) -> Iterator[Answer]:
    for row in pooled(table, "loss", "loss_gap").itertuples():
        evidence = f"The gap is {estimate(row)} nats a token; {row.note.split('; ')[-1]}"
        yield _answer(row, _by_sign(row, "Yes, better.", "No, worse."), evidence)


def _corpus_statistics(table: pd.DataFrame) -> Iterator[Answer]:
    rows = pooled(table, "corpus_stats")
    for quantity, pairs in rows[rows["control"] != ""].groupby("quantity", sort=False):
        orders = [note.split("; ")[-1] for note in pairs["note"]]
        verdict = "Unresolved."
        if DEEPER in orders and SHALLOWER in orders:
            verdict = "No: it orders some pairs of corpora one way and some the other."
        elif set(orders) in ({DEEPER}, {SHALLOWER}):
            verdict = f"Yes, it is {orders[0]}" + (
                ", but any two corpora have some order." if len(orders) == 1 else "."
            )
        evidence = ". ".join(f"{r.corpus} less {r.control}: {estimate(r)}, {r.note}" for r in pairs.itertuples())
        yield Answer(str(quantity).removesuffix("_difference"), verdict, evidence + ".")


_QUESTIONS: dict[str, Callable[[pd.DataFrame], Iterator[Answer]]] = {
    "Does attention have a well?": _wells,
    "Is the well deeper than the control's?": _gaps,
    "Does the depth vary more between corpora than the control's?": _spreads,
    "Do a fake merge and a fake split move attention in opposite directions?": _interventions,
    "Does displacement alone lower attention, on the same pairs of tokens?": _doses,
    "Does shuffling the paragraphs move the depth?": _shuffles,
    "Are the losses ordered real < periodic < random < constant labels, as published?": _substitutions,
    "Does the model predict held-out text better than its control?": _losses,
    "Does a statistic of the corpora give the order of their depths?": _corpus_statistics,
}


def questions(table: pd.DataFrame) -> list[Question]:
    asked = (Question(text, list(answer(table))) for text, answer in _QUESTIONS.items())
    return [question for question in asked if question.answers]
