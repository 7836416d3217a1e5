"""hrope-benchmark: read which encodings are on trial, then audit, train, evaluate and report them.

The slow imports stand inside the functions, so that --help stays quick.
"""

import json
import re
from functools import reduce
from itertools import chain
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING

from hrope.cli.arguments import answer_help, command, key_of, parse_arguments, unescaped
from hrope.cli.commands import audit_of, imported
from hrope.cli.compose import combinations, compose, plain, sweep_axes, train_settings
from hrope.core.errors import HropeError
from hrope.core.settings import parse_settings

if TYPE_CHECKING:
    import pandas as pd

    from hrope.benchmark.plan import Arm, Entry
    from hrope.config import TrainSettings
    from hrope.evaluation.groups import DisplayNames

DEFAULTS = (
    "task=copy,address,table,flip_flop,count,recall",
    "corpus=python_stdlib",
    "scale=benchmark",
    "optim.lr=0.001,0.003,0.01",
    "seed=0,1,2,3,4,5,6,7",
    "run_root=benchmark_runs",
    "out=reports/benchmark",
    "baseline=rope",
    "trainer.accelerator=cpu",  # models this small are trained fastest with a job on each core
    "logger=none",
    "probe_documents=0",
)
USAGE = f"""Put position encodings on trial against RoPE: on six tasks, on text, and beyond the training length.

  hrope-benchmark encoding=my_ideas.ParagraphBias                   your class, its random-label control and RoPE
  hrope-benchmark model=cope,fox                                    built-in encodings, alone or beside encoding=
  hrope-benchmark model=path model.encoding.convolution=1,3         an arm for each value of an encoding's setting
  hrope-benchmark encoding=my_ideas.MyBias +model.encoding.buckets=4,16 tune=model.encoding.buckets
                                                                    one arm, at the value that validation chooses
  hrope-benchmark model=fox baseline=cope                           another opponent
  hrope-benchmark model=fox task=flip_flop corpus=null              a part of it
  hrope-benchmark model=fox 'labels={{fox:FoX,rope:RoPE}}'            your names in the table and the figure
  hrope-benchmark model=fox hydra/launcher=submitit_slurm           a SLURM job for each run
  hrope-benchmark model=fox dry_run=true                            only the audit and the cost

Any further settings are those of hrope-train, and hold for every arm. It starts from:

  {" ".join(DEFAULTS[:3])}
  {" ".join(DEFAULTS[3:7])}
  {" ".join(DEFAULTS[7:])}"""

_LISTS = "encoding", "model", "task", "corpus", "optim.lr", "seed"
_OF_THE_ENCODING = r"model\.(encoding|axes|indexing|scheme)\b.*"
_OF_THE_CORPUS = r"corpus\..*|paths\..*|scale|model\.context"
_REFUSED = r"corpora|sweep|graft|init_from|repeat|model\.(name|controls)|hydra.sweeper.*|trainer\.fast_dev_run"


@command
def main(argv: list[str]) -> int:
    answer_help(argv, USAGE)
    request = Request(argv)

    import torch

    from hrope.benchmark import plan, scores, timing
    from hrope.benchmark.summary import Benchmark
    from hrope.cli.launchers import Launcher
    from hrope.config import EvaluateSettings
    from hrope.core.files import check_writable
    from hrope.evaluation.groups import DisplayNames
    from hrope.evaluation.tables import wrapped
    from hrope.report.outputs import write_report
    from hrope.training.options import TrainerOptions

    torch.set_num_threads(1)  # as in the jobs, which are forked from here and would hang in our thread pool
    launcher = Launcher(request.shared)
    settings = parse_settings(EvaluateSettings, plain(compose("evaluate", request.of_the_report)))
    entries = request.entries(DisplayNames(settings.labels))
    for entry in entries:
        if entry.corpus == entries[-1].corpus and entry.settings.model.outside_encoding and not entry.arm.is_control:
            print(audit_of(entry.settings.model, entry.arm.name), end="\n\n")
    on_trial = [entry for entry in entries if not entry.arm.is_control]
    print(*map(wrapped, timing.cost(on_trial, launcher.at_once)), sep="\n", flush=True)
    print("Wherever an encoding wins, a control may follow, which takes about as long as that arm.", flush=True)
    trained = entries[0].settings
    if trained.dry_run:
        return 0

    out = Path(settings.out).expanduser()
    check_writable(out)
    plan.train(on_trial, launcher.run)
    # The entries already bear the labels, and the results go to the logger of the runs.
    as_trained = {
        "labels": None,
        "device": TrainerOptions.of(trained).accelerator,
        "cache_dir": trained.cache_dir,
        "logger": trained.logger,
    }
    settings = settings.model_copy(update=as_trained)
    if controls := scores.needed_controls(entries, settings):
        print(*map(wrapped, timing.cost(controls, launcher.at_once)), sep="\n", flush=True)
        plan.train(controls, launcher.run)
    names = {entry.arm.name for entry in (*on_trial, *controls)}
    timed = [entry for entry in entries if entry.corpus == entries[-1].corpus and entry.arm.name in names]
    results = scores.score(on_trial + controls, settings, timed)
    report = write_report(results, out)
    benchmark, findings = results.findings[0]
    assert isinstance(benchmark, Benchmark)
    for table in reversed(benchmark.tables(findings)):
        print("", table.title, *table.lines(), sep="\n")
    print("", *benchmark.checks_of_wins(findings.rows), f"Report: {report.resolve()}", sep="\n")
    return 0


def _composed(overrides: list[str]) -> "TrainSettings":
    return train_settings(compose("train", overrides, overrides), overrides)


class Request:
    """A command line, sorted into what is on trial, what it is tried on, and what holds for every run."""

    def __init__(self, argv: list[str]) -> None:
        arguments = parse_arguments(["-m", *DEFAULTS, *argv])
        self.lists: dict[str, list[str]] = {key: [] for key in _LISTS}  # an override for each listed value
        self.of_the_encoding = {}  # likewise, for the encoding's own settings
        # The verdicts rest on the jackknife, so the bootstrap would only take minutes.
        self.of_the_report = ["analysis=[task,loss,length,retrieval]", "checkpoint=last", "bootstrap_draws=0"]
        self.tuned: list[str] | None = []  # the user's settings to search; None if only the learning rate is searched
        self.shared = []
        of_the_corpus = []
        axes = {key_of(key): overrides for key, overrides in sweep_axes(arguments.overrides).items()}
        for key, overrides in axes.items():
            if key in _LISTS:
                self.lists[key] = [override for override in overrides if override != f"{key}=null"]
            elif re.fullmatch(_OF_THE_ENCODING, key):
                self.of_the_encoding[key] = overrides
            elif re.fullmatch(_REFUSED, key):
                raise HropeError(f"hrope-benchmark has no setting {key}. See --help, or use hrope-train for that.")
            elif key == "tune":
                names = [re.findall(r"[\w.]+", override.partition("=")[2]) for override in overrides]
                self.tuned = None if names == [["null"]] else list(chain(*names))
            elif len(overrides) > 1:
                raise HropeError(f"{key} holds for every arm, so give it one value, and run the command for each.")
            elif key == "baseline":
                name = overrides[0].partition("=")[2]
                self.baseline = f"encoding={name}" if "." in name else f"model={name}"
            elif key in ("out", "labels") or key.startswith("margin."):
                self.of_the_report += overrides
            elif re.fullmatch(_OF_THE_CORPUS, key):
                of_the_corpus += overrides
            else:
                self.shared += overrides
        # The overrides that choose each task, and then each corpus.
        self.places = [[task, "scale=task"] for task in self.lists["task"]]
        self.places += [[corpus, *of_the_corpus] for corpus in self.lists["corpus"]]

        if arguments.flags or not (self.lists["encoding"] or self.lists["model"]):
            raise HropeError(f"Name an encoding or a model, and give only key=value settings.\n\n{USAGE}")
        for key in self.tuned or ():
            if key != "optim.lr" and len(self.of_the_encoding.get(key, ())) < 2:
                raise HropeError(
                    f"tune={key} needs the values of a setting of the encoding, as in "
                    "+model.encoding.buckets=4,16 tune=model.encoding.buckets."
                )
        if not self.places:
            raise HropeError("With task=null and corpus=null, there is nothing to train on. Leave one of them out.")
        for override in of_the_corpus:
            if not self.lists["corpus"] and override not in DEFAULTS:
                raise HropeError(f"{override} is for the text, so it has no effect with corpus=null. Leave it out.")

    def entries(self, labels: "DisplayNames") -> "list[Entry]":
        """Every arm on every task, and then on every corpus."""
        from hrope.benchmark.plan import LEARNING_RATE, SEARCH_SEEDS, Entry, grid_of
        from hrope.training.sweep import run_key

        first = self.places[0]
        rates = sorted({self._settings(*first, override).optim.lr for override in self.lists["optim.lr"]})
        seeds = sorted({self._settings(*first, override).seed for override in self.lists["seed"]})
        if len(rates) < 2:
            raise HropeError("The search needs two learning rates or more, as in optim.lr=0.001,0.003,0.01.")
        if len(seeds) < 2 or set(SEARCH_SEEDS) & set(seeds):
            raise HropeError(
                f"A verdict needs two seeds or more, and on a task five, without the search's {SEARCH_SEEDS}."
            )
        arms = self._arms(labels)
        entries = []
        for place in self.places:
            published = self._published(place, rates)
            for arm in arms:
                known = published[published["model"] == arm.built_in]["setting"]
                grid = [json.loads(known.iloc[0])] if len(known) else grid_of({LEARNING_RATE: rates} | arm.searched)
                own = [*place, *arm.overrides]
                entries.append(Entry(arm, self._settings(*own), [*self.shared, *own], grid, seeds, labels, published))

        seen: dict[str, Entry] = {}
        for entry in entries:
            same = seen.setdefault(run_key(entry.settings) + str(entry.settings.task), entry)
            if same is not entry:
                raise HropeError(
                    f"{same.arm.name} on {same.corpus} and {entry.arm.name} on {entry.corpus} would be the same runs. "
                    "Leave one out."
                )
        if len({entry.corpus for entry in entries}) < len(self.places):
            places = ", ".join(place[0] for place in self.places)
            raise HropeError(f"Two of {places} have the same short name, which the table goes by. Rename one.")
        labels.refuse_unused()
        return entries

    def _settings(self, *own: str) -> "TrainSettings":
        return _composed([*self.shared, *own])

    def _published(self, place: list[str], rates: list[float]) -> "pd.DataFrame":
        """The leaderboard's lines for a task or corpus, if this trial has the leaderboard's settings there."""
        from hrope.benchmark.leaderboard import leaderboard
        from hrope.training.sweep import run_key

        lines = leaderboard()
        lines = lines[lines["corpus"] == place[0].partition("=")[2]]
        scale = "scale=task" if place[0].startswith("task=") else "scale=benchmark"
        is_searched_alike = self.tuned is not None and f"optim.lr={','.join(map(str, rates))}" in DEFAULTS
        if lines.empty or not is_searched_alike:
            return lines[:0]
        return lines if run_key(self._settings(*place)) == run_key(_composed([place[0], scale])) else lines[:0]

    def _arms(self, labels: "DisplayNames") -> "list[Arm]":
        """The baseline, and then each named encoding with its control."""
        from hrope.benchmark.leaderboard import SEARCHED
        from hrope.benchmark.plan import Arm

        def label(name: str, own: list[str]) -> str:
            return labels(name, [re.sub(r"^\+*model\.(encoding\.|axes\.)?", "", unescaped(text)) for text in own])

        searches = {} if self.tuned is None else SEARCHED
        arms: dict[str, Arm] = {}
        choices = [self.baseline, *self.lists["encoding"], *self.lists["model"]]
        targets = [unescaped(choice.partition("=")[2].strip("'\"")) for choice in choices]
        short_names = [target.rpartition(".")[2] for target in targets]
        for choice, target, short_name in zip(choices, targets, short_names, strict=True):
            name = short_name if short_names.count(short_name) == 1 else target
            if not arms:  # the baseline
                arms[labels(name)] = Arm(labels(name), [choice], searches.get(target, {}))
                continue
            # The settings of an encoding go to the classes of encoding=, or else to every model=.
            given = self.of_the_encoding if choice in (self.lists["encoding"] or self.lists["model"]) else {}
            searched = {key: values for key, values in searches.get(target, {}).items() if key not in given}
            for key in given.keys() & set(self.tuned or ()):
                searched[key] = [self._value(key, choice, override) for override in given[key]]
            for own in combinations({key: given[key] for key in given if key not in searched}):
                control_name, control_choices = self._control(name, choice, own)
                kept = [override for override in own if not override.startswith("model.axes.paragraph.rule")]
                control = label(control_name, kept) if control_name else ""
                arm = Arm(label(name, own), [choice, *own], searched, control)
                if choice != self.baseline or own:
                    arms[arm.name] = arm
                if control:
                    arms.setdefault(control, Arm(control, control_choices + kept, searched, is_control=True))
        if len(set(map(labels, labels.known))) < len(labels.known):
            raise HropeError("labels= gives two different models the same name. Give each its own.")
        if len(arms) == 1:
            raise HropeError(f"{targets[0]} is the baseline. Name an encoding to set against it, as in model=fox.")
        return list(arms.values())

    def _value(self, key: str, *overrides: str) -> object:
        """The value that some overrides give a setting."""
        return reduce(getitem, key.split("."), self._settings(*self.places[0], *overrides).model_dump())

    def _control(self, name: str, choice: str, own: list[str]) -> tuple[str, list[str]]:
        """The name of an arm's random-label control, and the overrides that choose it.

        The name is empty if the arm reads no structure.
        """
        from hrope.encodings.build import shape_of

        model = self._settings(*self.places[0], choice, *own).model
        if not choice.startswith("encoding="):
            control = next((other for other in model.controls if other.startswith("random_")), "")
            return control, [f"model={control}"]
        if set(imported(model, name)(shape_of(model)).axes) <= {"token", "document"}:
            return "", []
        return f"random_{name}", [choice, "model=random_axial"]
