"""What a report says first: which models were compared, and each question with its answers and their verdicts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from data_modules.tasks import TASKS
from data_modules.tasks.examples import SIZES
from hrope.evaluation.analysis import Findings
from hrope.evaluation.engine import Results
from hrope.evaluation.groups import Group
from hrope.evaluation.tables import Cell, Table, TableLine, joined, number, p_value, tabulate, with_aside
from hrope.runs.run import Run, TaskRun

_RULES = {"real": "the true", "random": "random", "resampled": "random", "periodic": "evenly spaced"}
_SCHEMES = {
    "rotary": "has RoPE over token positions only",
    "learned": "adds a learned table of positions",
    "sinusoidal": "adds a sinusoidal table of positions",
    "alibi": "has ALiBi's bias by distance",
    "none": "has no position encoding",
}

Block = tuple[str, list[TableLine]]  # a question, and the results that stand under it


class Opening(NamedTuple):
    lead: str
    models: dict[str, str]  # by label, what sets each model apart
    details: list[str]


def opening(results: Results) -> Opening:
    """Describe the corpora, the models, their size and their seeds in plain words."""
    groups = results.study.groups
    pairs = {(pair.model.label, pair.control.label) for pair in results.study.pairs}
    by_label: dict[str, list[Group]] = {}
    for group in groups:
        by_label.setdefault(group.label, []).append(group)

    lead = f"{_count(len(by_label), 'model')}, measured"
    if corpora := {group.corpus: _corpus(group) for group in groups if group.corpus}:
        split = results.settings.split.replace("both", "validation and test")
        lead += f" on the {split} split of {_listed(*corpora.values())}"

    sizes = {label: "; or ".join(dict.fromkeys(map(_size, alike))) for label, alike in by_label.items()}
    is_one_size = len(sizes) > 1 and len(set(sizes.values())) == 1
    models = {}
    for label, alike in by_label.items():
        text = _encoding(alike[0])
        if any(label == control for _, control in pairs):
            text += ", as a control"
        if sizes[label] and not is_one_size:
            text += f". It {sizes[label]}"
        models[label] = text + "."

    details = [f"Each {sizes[groups[0].label]}."] if is_one_size else []
    details += dict.fromkeys(_task(group.first) for group in groups if isinstance(group.first, TaskRun))
    if tuned := results.settings.tuned:
        details.append(f"Each model is taken at the {_listed(*tuned)} that gave it the lowest validation loss.")
    if len(pairs) == 1:
        details.append("A gap is {} minus {}.".format(*pairs.pop()))
    elif pairs:
        details.append("A gap is a model minus its control.")
    return Opening(lead + ":", models, details)


def _corpus(group: Group) -> str:
    if group.first.task:
        return f"the task {group.corpus}"
    if group.first.corpus.info.settings.source == "planted":
        return f"{group.corpus} (synthetic, with a topic in each paragraph)"
    return group.corpus


def _task(run: TaskRun) -> str:
    """Say what a task asks, by the first line of its docstring, and what its sizes are."""
    what = str(TASKS[run.task].__doc__).splitlines()[0].replace("`", "") if run.task in TASKS else "Your own function."
    lengths = _listed(*(str(run.corpus.longest(size)) for size in SIZES))
    return (
        f"The task {run.task}: {what} Training has examples of size 1. "
        f"Those of size {_listed(*map(str, SIZES))} are tested, and have up to {lengths} tokens."
    )


def _encoding(group: Group) -> str:
    run = group.first
    if not isinstance(run, Run):
        return f"is a pretrained model of {_count(run.attention_shape[0], 'layer')}, as it is"
    model = run.settings.model
    told = []
    for axis in run.axes:
        if axis != "token" and run.sees(axis):
            rule = _RULES.get(str(model.axes[axis].rule))
            told.append(f"{rule} {axis}s" if rule else f"{axis} labels by another rule")
    own = model.encoding and f"has the encoding {model.encoding.name}"
    text = joined(" and ", own, told and f"is told {_listed(*told)}") or _SCHEMES[model.scheme]
    if told and model.indexing == "nested":
        text += ", in nested indices"
    return f"is grafted onto {model.graft.name}, and {text}" if model.graft else text


def _size(group: Group) -> str:
    run = group.first
    if not isinstance(run, Run):
        return ""
    steps = sorted({subject.step or 0 for subject in group.subjects})
    return (
        f"has {run.manifest.parameters:,} parameters in {_count(run.attention_shape[0], 'layer')}, "
        f"trained for {_listed(*(f'{step:,}' for step in steps))} steps from {_count(len(group.subjects), 'seed')}"
    )


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def _listed(*words: str) -> str:
    return joined(" and ", ", ".join(words[:-1]), words[-1])


def blocks(findings: Findings, only_main: bool = False) -> Iterator[Block]:
    """Give an analysis's questions that have an answer. If none has, the analysis's title heads its numbers."""
    answered = [
        (question, rows) for question, rows in findings.asked if any(row.question == question.text for row in rows)
    ]
    for question, rows in answered:
        if question.main or not only_main:
            yield question.text, rows
    rows = [row for _, shown in findings.asked for row in shown]
    if rows and not answered:
        yield findings.title, rows


def all_blocks(results: Results, only_main: bool) -> list[Block]:
    """Give the questions of every analysis. Those that `compare=` or `trend=` ask come first."""
    found = [block for _, findings in results.findings for block in blocks(findings, only_main)]
    return sorted(found, key=lambda block: not block[1][0].quantity.endswith(("_contrast", "_slope")))


def subject(results: Results, row: TableLine) -> str:
    """Name the corpus and the models that a result is about, without what the whole report shares."""
    pairs = results.study.pairs
    comparison = row.comparison
    if not comparison and not row.model:  # a result about the text alone
        return joined(" less ", row.corpus, row.control)

    about = comparison or row
    model = about.model
    has_several_controls = len({pair.control.first.description.model for pair in pairs}) > 1
    if has_several_controls and (row.is_gap or not comparison):
        model = joined(" less ", model, about.control)
    if comparison:
        if model == comparison.baseline_value or not (comparison.is_one_model or row.is_gap):
            model = ""
        model = joined(", ", model, comparison.label)
    elif row.control and len({(pair.model.label, pair.control.label) for pair in pairs}) <= 1:
        model = ""
    has_several_corpora = len({group.corpus for group in results.study.groups}) > 1
    return joined(", ", has_several_corpora and about.corpus, model)


def findings_table(results: Results, shown: list[Block], name: str = "findings", brief: bool = True) -> Table:
    """Make the table in which each question heads its results, with their p-values and verdicts."""
    lines: list[list[Cell] | str] = []
    for question, rows in shown:
        first = rows[0]
        has_one_unit = all(row.unit == first.unit for row in rows)
        axis = "" if first.axis in ("", "paragraph") else f"{first.axis} axis"
        lines.append(with_aside(question, joined(", ", has_one_unit and first.unit, axis)))
        for row in rows:
            label = joined(": ", subject(results, row), row.x_title if row.comparison else row.title)
            if not math.isnan(row.baseline_value):
                label = with_aside(label, number(row.baseline_value, signed=False))
            if not has_one_unit:
                label = with_aside(label, row.unit)
            verdict = (p_value(row.p_holm), row.verdict) if row.question == question else ("", "")
            lines.append([label, row, *verdict])
    notes = []
    if any(line[2] for line in lines if isinstance(line, list)):
        notes.append("Each p is two-sided, and corrected by Holm's method for the number of tests in its family.")
    if any(line[3] == "equivalent" for line in lines if isinstance(line, list)):
        notes.append(results.settings.margin.in_words())
    if any(rows[0].comparison for _, rows in shown):
        notes.append("A baseline's own value follows its name.")
    if any(rows[0].quantity.endswith("_slope") for _, rows in shown):
        notes.append("The mean gap follows a slope's name. A gap grows if its slope leads away from zero.")
    header = ["", "estimate [95% interval]", "p", "verdict"]
    return tabulate(name, "Findings", header, lines, *notes, brief=brief, units=False)
