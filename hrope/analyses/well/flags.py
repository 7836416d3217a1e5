"""The remarks that the well's results can carry."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hrope.evaluation.groups import Pair
from hrope.evaluation.rows import Flag, ResultRow

TOO_FEW_PAIRS = Flag(
    "too_few_pairs",
    "{} of the displacements 1 to {} have {} pairs from {} documents at a distance where displacement 0 has too; "
    "a fit needs 3",
    is_caveat=True,
)
TOO_FEW_DOCUMENTS = Flag(
    "too_few_documents", "fewer than {} documents tell the displacements 0 to 3 apart", is_caveat=True
)
NO_MINIMUM = Flag("no_minimum", "the parabola has no minimum inside the range, or its depth's interval reaches 0")
NO_SHARED_CELLS = Flag("no_shared_cells", "U* is compared only on the same windows; see the within-query depth")
ADVICE = Flag("advice", "{} add the most variance; {} detect a gap of {:g}")

SHARED_CELLS = Flag(
    "shared_cells", "fitted on the cells that both sides have, so not exactly their difference", is_caveat=True
)
SMALL = Flag("small", "small enough to be an artefact of window position", is_caveat=True)
NO_RETURN = Flag("no_return", "the curve {} is not shown to come back by a fifth of its depth", is_caveat=True)
BEYOND_RANGE = Flag(
    "beyond_range", "U is lowest at k = {}, beyond the fit range; analysis.well.fit_range={} fits it", is_caveat=True
)
NO_LONG_RANGE = Flag(
    "no_long_range", "under nested indexing the control has no long-range position signal", is_caveat=True
)
LEAK = Flag("leak", "the control sees where true paragraphs begin, in its other coordinates", is_caveat=True)
GRAFT = Flag("graft", "a graft's base already dips at true boundaries, so only gaps by true labels are given")


def is_graft(pair: Pair) -> bool:
    return "model.graft.name" in pair.control.first.description.settings


def without_graft_gaps(rows: Iterable[ResultRow], axis: str) -> Iterator[ResultRow]:
    """Withhold the gaps in which each graft goes by its own labels: their base alone would give a large one."""
    for row in rows:
        by_own_labels = "_within" in row.quantity or ("_true" not in row.quantity and row.groups[-1].first.sees(axis))
        if isinstance(row.about, Pair) and is_graft(row.about) and by_own_labels:
            row = replace(row, estimate=row.estimate.blank(), status="not_applicable", flags=(GRAFT,))
        yield row


def control_flags(pair: Pair, axis: str) -> tuple[Flag, ...]:
    """The ways in which a control's coordinates make it an unfair one."""
    control = pair.control.first

    def rule(name: str) -> object:
        return control.description.settings.get(f"model.axes.{name}.rule", "outside") if control.sees(name) else None

    nested = control.description.settings.get("model.indexing") == "nested"
    # Nested, the token index restarts in every sentence, and the sentence index in every true paragraph.
    tokens_restart = nested and rule("token") not in (None, "reading_order")
    sentences_restart = nested and rule("sentence") not in (None, "constant", "reading_order")
    one_sentence_each = all(c.sentences == c.paragraphs for c in control.corpus.info.splits.values())
    leaks = sentences_restart or (one_sentence_each and (rule("sentence") == "real" or tokens_restart))
    return (LEAK,) * (leaks and axis == "paragraph") + (NO_LONG_RANGE,) * tokens_restart
