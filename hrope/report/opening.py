"""What was compared, in plain words: the corpora, the models, their size and their seeds."""

from typing import NamedTuple

from hrope.evaluation.engine import Results
from hrope.evaluation.groups import Group
from hrope.runs.differences import partition
from hrope.runs.run import Run

_RULES = {"real": "the true", "random": "random", "resampled": "random", "periodic": "evenly spaced"}
_SCHEMES = {
    "rotary": "has RoPE over token positions only",
    "learned": "adds a learned table of positions",
    "sinusoidal": "adds a sinusoidal table of positions",
    "alibi": "has ALiBi's bias by distance",
    "none": "has no position encoding",
}


class Opening(NamedTuple):
    lead: str
    models: dict[str, str]  # by label, what sets each apart
    details: list[str]


def opening(results: Results) -> Opening:
    study = results.study
    families = partition(study.groups, lambda group: group.label)
    corpora = [_corpus(peers[0]) for peers in partition(study.groups, lambda group: group.corpus) if peers[0].corpus]
    split = {"both": "validation and test"}.get(results.settings.split, results.settings.split)
    lead = f"{_count(len(families), 'model')}, measured" + f" on the {split} split of {_listed(corpora)}" * bool(
        corpora
    )
    sizes = {family[0].label: "; or ".join(dict.fromkeys(map(_size, family))) for family in families}
    same_size = len(set(sizes.values())) == 1 < len(families)
    pairs = list(dict.fromkeys((pair.model.label, pair.control.label) for pair in study.pairs))
    models = {
        group.label: _encoding(group)
        + ", as a control" * any(group.label == control for _, control in pairs)
        + f". It {sizes[group.label]}" * (isinstance(group.first, Run) and not same_size)
        + "."
        for group, *_ in families
    }
    details = [f"Each {min(sizes.values())}."] * same_size
    if tuned := results.settings.tuned:
        details.append(f"Each model is taken at the {_listed(list(tuned))} that gave it the lowest validation loss.")
    if pairs:
        details.append("A gap is {} minus {}.".format(*pairs[0] if len(pairs) == 1 else ("a model", "its control")))
    return Opening(f"{lead}:", models, details)


def _corpus(group: Group) -> str:
    planted = group.first.corpus.info.settings.source == "planted"
    name = f"the task {group.corpus}" if group.first.task else group.corpus
    return name + " (synthetic, with a topic in each paragraph)" * planted


def _encoding(group: Group) -> str:
    if not isinstance(run := group.first, Run):
        return f"is a pretrained model of {_count(run.attention_shape[0], 'layer')}, as it is"
    model = run.settings.model
    told = [
        f"{_RULES[rule]} {axis}s" if isinstance(rule, str) and rule in _RULES else f"{axis} labels by another rule"
        for axis in run.axes
        if axis != "token" and run.sees(axis)
        for rule in [model.axes[axis].rule]
    ]
    encoding = f"is told {_listed(told)}" if told else _SCHEMES[model.scheme]
    if model.encoding:
        encoding = f"has the encoding {model.encoding.name}" + f" and {encoding}" * bool(told)
    encoding += ", in nested indices" * bool(told and model.indexing == "nested")
    return f"is grafted onto {model.graft.name}, and {encoding}" if model.graft else encoding


def _size(group: Group) -> str:
    if not isinstance(run := group.first, Run):
        return ""
    steps = _listed([f"{step:,}" for step in sorted({subject.step or 0 for subject in group.subjects})])
    return (
        f"has {run.manifest.parameters:,} parameters in {_count(run.attention_shape[0], 'layer')}, "
        f"trained for {steps} steps from {_count(len(group.subjects), 'seed')}"
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
