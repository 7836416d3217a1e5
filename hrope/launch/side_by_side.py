"""The default way to run a sweep: as many jobs at once as this machine has cores or GPUs and memory for."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from joblib import cpu_count
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from hrope.config import TrainSettings
from hrope.core.console import printable
from hrope.core.devices import choose_device
from hrope.core.errors import HropeError
from hrope.core.processes import StopRequest, asked_threads
from hrope.launch.dry_run import vocab_size
from hrope.launch.processes import POLL_SECONDS, JobProcesses, Message, look_for_gpus_without_cuda, own_gpus
from hrope.launch.sweep import print_outcomes
from hrope.model.base_models import with_base
from hrope.model.cost import training_bytes
from hrope.runs.identity import identity
from hrope.runs.manifest import Inputs
from hrope.training.hardware import choose_hardware, fits_in_memory, micro_batch_size
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome

log = logging.getLogger("hrope")

_PROCESS_BYTES = 1e9  # for the libraries, the loss's chunks and the probe


def room_for(settings: TrainSettings) -> int:
    """How many jobs like this one the machine can train at once."""
    options = TrainerOptions.of(settings)
    has_fixed_port = options.device_count > 1 and "MASTER_PORT" in os.environ
    if options.started_by() or options.num_nodes > 1 or isinstance(options.devices, list) or has_fixed_port:
        return 1
    try:
        device = choose_device(options.accelerator, "trainer.accelerator")
        if device != "cpu":
            return max(1, torch.cuda.device_count() // options.device_count)
        sized = with_base(settings, pin=False)
        vocab = vocab_size(sized)
        micro = micro_batch_size(sized, choose_hardware(sized), vocab)
        size = _PROCESS_BYTES + training_bytes(sized.model, vocab, micro, "32-true")
    except HropeError:  # that job will fail at its start, and say why
        return cpu_count()
    processes = range(1, cpu_count() // (asked_threads() or 1) + 1)
    fitting = sum(fits_in_memory(int(count * size), torch.device("cpu")) for count in processes)
    return max(1, fitting // options.device_count)


def _run_key(settings: TrainSettings) -> str:
    """Equal for jobs that are the same run. The later of those must wait, and is then skipped."""
    return identity(settings, Inputs(corpus_fingerprint=settings.corpus.model_dump_json(exclude={"workers"})))


def run(jobs: list[tuple[str, TrainSettings]]) -> int:
    """Train the named jobs, print the closing table, and give the exit code."""
    return print_outcomes([name for name, _ in jobs], *train_all(jobs))


def train_all(jobs: list[tuple[str, TrainSettings]]) -> tuple[list[Outcome], int]:
    """Return each job's outcome, and the signal that stopped the sweep, or 0."""
    look_for_gpus_without_cuda()
    torch.set_num_threads(1)  # a forked job would hang in a thread pool that this process had started
    at_once = min(len(jobs), *(room_for(settings) for _, settings in jobs))
    log.info("Training %d job(s), %d at a time", len(jobs), at_once)
    waiting, outcomes = {n: _run_key(job[1]) for n, job in enumerate(jobs)}, [Outcome("not started")] * len(jobs)
    running: dict[int, tuple[int, str, JobProcesses]] = {}  # by slot
    with StopRequest() as stop, _display(jobs) as display:
        while running or (waiting and not stop.signal):
            busy = {key for _, key, _ in running.values()}
            number = next((number for number, key in waiting.items() if key not in busy), None)
            if number is not None and len(running) < at_once and not stop.signal:
                slot, settings = min(set(range(at_once)) - running.keys()), jobs[number][1]
                gpus = own_gpus(slot, TrainerOptions.of(settings).device_count) if at_once > 1 else {}
                running[slot] = number, waiting.pop(number), JobProcesses(settings, gpus, at_once, forwards=True)
                continue
            time.sleep(POLL_SECONDS)
            for slot, (number, _, processes) in list(running.items()):
                outcome = processes.poll(stop.urgency)
                display.show(jobs[number][0], processes.take_messages(), outcome)
                if outcome:
                    outcomes[number] = outcome
                    del running[slot]
    return outcomes, stop.signal


class _Display:
    """On a terminal, a bar for the sweep and one for each running job. In a log file, a line now and then."""

    def __init__(self, bars: Progress, jobs: int) -> None:
        self.bars, self._all = bars, bars.add_task("jobs", total=jobs, state="")
        self._rows: dict[str, TaskID] = {}
        self._said: set[str] = set()

    def show(self, name: str, messages: list[Message], outcome: Outcome | None) -> None:
        for level, text, steps in messages:
            if steps and not self.bars.disable:
                if name not in self._rows:
                    self._rows[name] = self.bars.add_task(printable(name), state="")
                self.bars.update(self._rows[name], completed=steps[0], total=steps[1], state=text.partition("  ")[2])
            elif level >= logging.INFO:
                self._say(level, f"{name}: {text}" if steps else text)
        if outcome:
            self.bars.advance(self._all)
            if name in self._rows:
                self.bars.remove_task(self._rows.pop(name))
            if outcome.status == "failed":
                self._say(logging.ERROR, f"{name}: {outcome.detail}")
        if messages or outcome:
            self.bars.refresh()

    def _say(self, level: int, text: str) -> None:
        """What every job has to say, as about wandb, is said once."""
        if text not in self._said:
            self._said.add(text)
            log.log(level, "%s", text)


@contextmanager
def _display(jobs: list[tuple[str, TrainSettings]]) -> Iterator[_Display]:
    console = Console(stderr=True)
    name, state = (TextColumn(field, markup=False) for field in ("{task.description}", "{task.fields[state]}"))
    is_shown = console.is_terminal and TrainerOptions.of(jobs[0][1]).enable_progress_bar
    columns = name, BarColumn(20), MofNCompleteColumn(), state
    # It has no thread of its own, since jobs are forked while it is shown.
    bars = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not is_shown)
    with bars if is_shown else nullcontext():
        yield _Display(bars, len(jobs))
