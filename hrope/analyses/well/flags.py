"""The remarks that the well's results can carry."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from hrope.evaluation.groups import Pair
from hrope.evaluation.rows import Flag, ResultRow, caveat
from hrope.stats.intervals import Estimate
from hrope.stats.shape import find_dip
from hrope.stats.well import SMALL_DEPTH, WellRules, Wells

TOO_FEW_PAIRS = caveat("few_pairs", "{} of {} displacements have cells of {} pairs from {} documents; a fit needs 3")
TOO_FEW_DOCUMENTS = caveat("too_few_documents", "fewer than {} documents tell the displacements 0 to 3 apart")
NO_MINIMUM = Flag("no_minimum", "the parabola has no minimum inside the range, or its depth's interval reaches 0")
NO_SHARED_CELLS = Flag("no_shared_cells", "U* is compared only on the same windows; see the within-query depth")
ADVICE = Flag("advice", "{} add the most variance; {} would detect a gap of {:g}")

SHARED_CELLS = caveat("shared_cells", "fitted on the cells that both sides have, so not exactly their difference")
SMALL = caveat("small", "small enough to be an artefact of window position")
NO_RETURN = caveat("no_return", "the curve {} is not shown to come back by a fifth of its depth")
BEYOND_RANGE = caveat("beyond_range", "U is lowest at k = {}, beyond the fit range; analysis.well.fit_range={} fits it")
NO_LONG_RANGE = caveat("no_long_range", "under nested indexing the control has no long-range position signal")
LEAK = caveat("leak", "the control sees where true paragraphs begin, in its other coordinates")
PACKED = caveat("packed", "the token index of only one of the two restarted at each packed document in training")
GRAFT = Flag("graft", "a graft's base already dips at true boundaries, so only gaps by true labels are given")


def if_small(depth: Estimate) -> tuple[Flag, ...]:
    return (SMALL,) if abs(depth.value) < SMALL_DEPTH else ()


def of_depth(wells: Wells, whole: Wells, rules: WellRules, w_comes_back: bool) -> tuple[Flag, ...]:
    """The remarks on U*. `whole` has the curve beyond the fit range too."""
    depth, status = wells.contrast([1], "u_star")
    if status == "unsupported":
        return (TOO_FEW_PAIRS(len(wells.fitted), rules.fit_range, rules.min_pairs, rules.min_documents),)
    flags = (NO_MINIMUM,) if status == "no_well" else if_small(depth)
    dip = find_dip(whole.curve_replicates(), whole.resampling, rules.fit_range)
    if dip and dip.comes_back and dip.bottom >= rules.fit_range + (status == "ok"):
        flags += (BEYOND_RANGE(dip.bottom, dip.bottom + 3),)
    curve = "U" if dip and not dip.comes_back else "W, which the softmax cannot bend," * (not w_comes_back)
    return flags + (NO_RETURN(curve),) * bool(curve and status == "ok")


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
    packings = {group.first.description.settings.get("model.packing") for group in (pair.model, pair.control)}
    applies = {
        LEAK: leaks and axis == "paragraph",
        NO_LONG_RANGE: tokens_restart,
        PACKED: len(packings) > 1,
    }
    return tuple(flag for flag in applies if applies[flag])
