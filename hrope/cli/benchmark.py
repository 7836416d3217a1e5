"""hrope-benchmark: read which encodings are on trial, then audit, train, measure and report them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hrope.cli.arguments import Arguments, command, parse_arguments, unescaped
from hrope.cli.check import audit_of, imported
from hrope.cli.compose import combinations, compose, refuse_idle_settings, sweep_axes, train_settings
from hrope.core.errors import HropeError

if TYPE_CHECKING:
    from hrope.benchmark.plan import Arm, Entry
    from hrope.config import TrainSettings

DEFAULTS = (
    *("task=copy,address,table,flip_flop,count", "corpus=python_stdlib", "scale=benchmark"),
    *("optim.lr=0.001,0.003,0.01", "seed=0,1,2,3,4", "run_root=benchmark_runs", "out=reports/benchmark"),
    # Models this small are trained fastest with a job on each core, and float32 is the same on every CPU.
    *("trainer.accelerator=cpu", "trainer.precision=32-true", "logger=none", "probe_documents=0"),
)
USAGE = f"""Put position encodings on trial against RoPE: on five tasks, on text, and beyond the training length.

  hrope-benchmark encoding=my_ideas.ParagraphBias                   your class, its random-label control and RoPE
  hrope-benchmark model=cope,fox                                    built-in encodings, alone or beside encoding=
  hrope-benchmark model=path model.encoding.convolution=1,3         an arm for each value of an encoding's setting
  hrope-benchmark model=fox task=flip_flop corpus=null              a part of it
  hrope-benchmark model=fox dry_run=true                            only the audit and the cost

Any further settings are those of hrope-train, and hold for every arm. It starts from:

  {" ".join(DEFAULTS[:3])}
  {" ".join(DEFAULTS[3:7])}
  {" ".join(DEFAULTS[7:])}"""

_OF_THE_ENCODING = r"model\.(encoding|axes|indexing|scheme)\b.*"
_OF_THE_CORPUS = r"corpus\..*|paths\..*|scale|model\.context"
_LISTS = "encoding", "model", "task", "corpus", "optim.lr", "seed"
_REFUSED = r"corpora|sweep|graft|init_from|model\.(name|controls)|hydra(?!\.searchpath).*|trainer\.fast_dev_run"


@command
def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE)
        return 0
    words = [*DEFAULTS, *argv]
    out = [word.removeprefix("out=") for word in words if word.startswith("out=")][-1]
    arguments = parse_arguments(["-m", *(word for word in words if not word.startswith("out="))])
    request = Request(arguments)
    if not out:
        raise HropeError("out= needs a folder.")

    import torch  # here, so that --help stays quick

    from hrope.benchmark import report, scores, stages, timing
    from hrope.report.folder import check_writable
    from hrope.report.terminal import table_lines, wrapped

    torch.set_num_threads(1)  # as in the jobs, which are forked from here and would hang in our thread pool
    entries = request.entries()
    on_last = [entry for entry in entries if entry.corpus == entries[-1].corpus]
    for entry in on_last:
        if entry.settings.model.outside_encoding and not entry.arm.is_control:
            print(audit_of(entry.settings.model, entry.arm.name), end="\n\n")
    print(*map(wrapped, stages.cost(entries).split("\n")), sep="\n", flush=True)
    if entries[0].settings.dry_run:
        return 0
    check_writable(folder := Path(out).expanduser())
    stages.train(entries)
    results, caveats = scores.score(entries, timing.speeds(on_last))
    pooled = report.Scores(results)
    table = report.table(pooled, caveats)
    report.write(results, pooled, table, folder)
    print("", *table_lines(table), sep="\n")
    print(f"Results, table and figure: {folder.resolve()}")
    return 0


class Request:
    """A command line, sorted into what is on trial, what it is tried on, and what holds for all."""

    def __init__(self, arguments: Arguments) -> None:
        axes = {key.lstrip("+~"): values for key, values in sweep_axes(arguments.overrides).items()}
        self.lists = {key: [o for o in axes.pop(key, ()) if o != f"{key}=null"] for key in _LISTS}
        if arguments.flags or not (self.lists["encoding"] or self.lists["model"]):
            raise HropeError(f"Name an encoding or a model, and give only key=value settings.\n\n{USAGE}")
        if not (self.lists["task"] or self.lists["corpus"]):
            raise HropeError("With task=null and corpus=null, there is nothing to train on. Leave one of them out.")
        self.own = {key: axes.pop(key) for key in list(axes) if re.fullmatch(_OF_THE_ENCODING, key)}
        for key, values in axes.items():
            if re.fullmatch(_REFUSED, key):
                raise HropeError(f"hrope-benchmark has no setting {key}. See --help, or use hrope-train for that.")
            if len(values) > 1:
                raise HropeError(f"{key} holds for every arm, so give it one value, and run the command for each.")
        of_corpus = [values[0] for key, values in axes.items() if re.fullmatch(_OF_THE_CORPUS, key)]
        if not self.lists["corpus"] and (idle := [each for each in of_corpus if each not in DEFAULTS]):
            raise HropeError(f"{idle[0]} is for the text, so it has no effect with corpus=null. Leave it out.")
        self.shared = [values[0] for values in axes.values() if values[0] not in of_corpus]
        self.places = [[task, "scale=task"] for task in self.lists["task"]]
        self.places += [[corpus, *of_corpus] for corpus in self.lists["corpus"]]

    def entries(self) -> "list[Entry]":
        """Every arm on every task, and then on every corpus."""
        from hrope.benchmark.plan import SEARCH_SEED, Entry

        rates = tuple(
            sorted({self._settings(*self.places[0], override).optim.lr for override in self.lists["optim.lr"]})
        )
        seeds = tuple(sorted({self._settings(*self.places[0], override).seed for override in self.lists["seed"]}))
        if len(rates) < 2:
            raise HropeError("The search needs two learning rates or more, as in optim.lr=0.001,0.003,0.01.")
        if len(seeds) < 2 or SEARCH_SEED in seeds:
            raise HropeError(
                f"A verdict needs two seeds or more, and on a task five, without the search's {SEARCH_SEED}."
            )
        arms = self._arms()
        entries = [Entry(arm, self._settings(*place, *own), rates, seeds) for place in self.places for arm, own in arms]
        seen: dict[str, Entry] = {}
        for entry in entries:
            if (same := seen.setdefault(entry.search[0].identity, entry)) is not entry:
                names = " and ".join(f"{each.arm.name} on {each.corpus}" for each in (same, entry))
                raise HropeError(f"{names} would be the same runs. Leave one out.")
        if len({entry.corpus for entry in entries}) < len(self.places):
            places = ", ".join(place[0] for place in self.places)
            raise HropeError(f"Two of {places} have the same short name, which the table goes by. Rename one.")
        return entries

    def _settings(self, *overrides: str) -> "TrainSettings":
        every = [*self.shared, *overrides]
        config = compose("train", every)
        refuse_idle_settings(Arguments(every, False, []), config)
        return train_settings(config, every)

    def _arms(self) -> "list[tuple[Arm, list[str]]]":
        """RoPE, then each named encoding and its control, with the overrides that make them."""
        from hrope.benchmark.plan import BASELINE, Arm

        arms = {BASELINE: (Arm(BASELINE), [f"model={BASELINE}"])}
        for name, chosen, own in self._named():
            its_name, control = self._control(name, chosen, own)
            if (label := _label(name, own)) != BASELINE:
                arms[label] = Arm(label, its_name), [chosen, *own]
            if control:
                arms.setdefault(its_name, (Arm(its_name, is_control=True), control))
        if len(arms) == 1:
            raise HropeError(f"{BASELINE} is the baseline. Name an encoding to set against it, as in model=fox.")
        return list(arms.values())

    def _named(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each arm's name, the override that chooses it, and its own settings: those of encoding=, if there is one."""
        targets = {o: unescaped(o.partition("=")[2].strip("'\"")) for o in self.lists["encoding"] + self.lists["model"]}
        short = [target.rpartition(".")[2] for target in targets.values()]
        for (chosen, target), name in zip(targets.items(), short, strict=True):
            takes_own = chosen in (self.lists["encoding"] or self.lists["model"])
            for own in combinations(self.own) if takes_own else [[]]:
                yield name if [*short, "rope"].count(name) == 1 else target, chosen, own

    def _control(self, name: str, chosen: str, own: list[str]) -> tuple[str, list[str]]:
        """The name and the overrides of an arm's random-label control. Both are empty if it reads no structure."""
        from hrope.encodings.build import shape_of

        model = self._settings(*self.places[0], chosen, *own).model
        kept = [override for override in own if not override.startswith("model.axes.paragraph.rule")]
        if not chosen.startswith("encoding="):
            control = next((other for other in model.controls if other.startswith("random_")), None)
            return (_label(control, kept), [f"model={control}", *kept]) if control else ("", [])
        if set(imported(model, name)(shape_of(model)).axes) <= {"token"}:
            return "", []
        return f"random_{_label(name, kept)}", [chosen, "model=random_axial", *kept]


def _label(name: str, own: list[str]) -> str:
    settings = (re.sub(r"^\+*model\.(encoding\.|axes\.)?", "", unescaped(override)) for override in own)
    return name + f" [{', '.join(settings)}]" * bool(own)
