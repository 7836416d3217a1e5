"""The remarks that the well's results can carry."""

from hrope.evaluation.groups import Pair
from hrope.evaluation.rows import Flag

TOO_FEW_PAIRS = Flag(
    "too_few_pairs",
    "{} of the displacements 1 to {} have {} pairs from {} documents at a distance where displacement 0 has too; "
    "a fit needs 3",
)
TOO_FEW_DOCUMENTS = Flag("too_few_documents", "fewer than {} documents tell the displacements 0 to 3 apart")
NO_MINIMUM = Flag("no_minimum", "the parabola has no minimum inside the range, or its depth's interval reaches 0")
SHARED_CELLS = Flag("shared_cells", "on the shared cells of k = {}")
NO_SHARED_CELLS = Flag("no_shared_cells", "U* is compared only on the same windows; see the within-query depth")
LIMITED_BY = Flag("limited_by", "limited by {}")
ONE_SEED = Flag("one_seed", "one seed: the spread between seeds is unknown")

SMALL = Flag("small", "small enough to be an artefact of window position", is_caveat=True)
LEVELS_OFF = Flag("levels_off", "the curve levels off: it is not seen to come back", is_caveat=True)
BEYOND_RANGE = Flag(
    "beyond_range", "the well lies at k = {}, beyond the fit range; analysis.well.fit_range={} fits it", is_caveat=True
)
SINK = Flag("sink", "without each window's first token, an attention sink, it is {:+.3f}", is_caveat=True)
CLOCK = Flag("clock", "the control can use its labels as a clock", is_caveat=True)
LEAK = Flag("leak", "the control can read the true paragraphs from its sentence coordinate", is_caveat=True)
GRAFT = Flag("graft", "a base model has the text's dip before any graft, so go by gap_true", is_caveat=True)


def own_label_flags(pair: Pair, axis: str) -> tuple[Flag, ...]:
    """For a gap in which each model goes by the labels that it was fed."""
    is_graft = "model.graft.name" in pair.control.first.description.settings
    return control_flags(pair, axis) + (GRAFT,) * (is_graft and pair.control.first.sees(axis))


def control_flags(pair: Pair, axis: str) -> tuple[Flag, ...]:
    """The ways in which a control's labels are less idle than they look."""
    control = pair.control.first

    def rule(name: str) -> object:
        return control.description.settings.get(f"model.axes.{name}.rule", "outside") if control.sees(name) else None

    # A nested token index restarts in every sentence, so only the other labels tell near from far.
    has_clock = control.description.settings.get("model.indexing") == "global" or rule("token") == "reading_order"
    counts = control.corpus.info.splits.values()
    leaks = axis == "paragraph" and rule("sentence") == "real" and all(c.sentences == c.paragraphs for c in counts)
    return (CLOCK,) * (rule(axis) not in (None, "real", "constant") and not has_clock) + (LEAK,) * leaks
