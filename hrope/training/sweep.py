"""The one sweep: train some jobs side by side and tell how each ended, or only list what they would cost."""

import logging
import os
import time
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch
from joblib import cpu_count
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from data_modules.build.cache import open_store
from data_modules.build.tokenizer import load_named
from data_modules.tasks.examples import VOCAB_SIZE
from hrope.config import TrainSettings
from hrope.core.console import print_table, printable
from hrope.core.devices import choose_device
from hrope.core.errors import HropeError, log
from hrope.core.processes import StopRequest, asked_threads
from hrope.evaluation.cost import flops_per_token, parameter_count, training_bytes
from hrope.model.base_models import with_base
from hrope.runs.folder import Inputs, read_manifest
from hrope.runs.identity import identity
from hrope.training import hardware
from hrope.training.options import TrainerOptions
from hrope.training.plan import Outcome
from hrope.training.processes import POLL_SECONDS, JobProcesses

_PROCESS_BYTES = 1e9  # for the libraries, the loss's chunks and the probe
_SMALL_JOB_BYTES = 2e8
_SMALL_JOBS_ON_A_GPU = 4  # with CUDA's own memory, these take under 4 GB
_GPT2_VOCAB = 50_257


class Sweep:
    """Some named jobs, and how each has ended."""

    def __init__(self, jobs: list[tuple[str, TrainSettings]]) -> None:
        self.jobs = jobs
        self.outcomes = [Outcome("not started")] * len(jobs)
        self.stop_signal = 0  # the signal that has stopped the sweep, if any

    def run(self, at_once: int) -> None:
        """Train the jobs on this machine. Each has processes of its own, so that one failure stops no other job."""
        torch.set_num_threads(1)  # a forked job would hang in a thread pool that this process had started
        log.info("Training %d job(s), %d at a time", len(self.jobs), at_once)
        run_keys = [run_key(settings) for _, settings in self.jobs]
        waiting = list(range(len(self.jobs)))
        running: dict[int, tuple[int, JobProcesses]] = {}  # by slot, a job's number and its processes
        display = _Display(len(self.jobs), TrainerOptions.of(self.jobs[0][1]).enable_progress_bar)
        bars = nullcontext() if display.bars.disable else display.bars  # disabled bars would end in an empty line
        with StopRequest() as stop, bars:
            while running or (waiting and not stop.signal):
                # Start the next job, if a slot is free.
                busy = {run_keys[number] for number, _ in running.values()}
                number = next((number for number in waiting if run_keys[number] not in busy), None)
                if number is not None and len(running) < at_once and not stop.signal:
                    waiting.remove(number)
                    name, settings = self.jobs[number]
                    slot = min(range(at_once) - running.keys())
                    gpus = _own_gpus(slot, TrainerOptions.of(settings).device_count) if at_once > 1 else {}
                    running[slot] = number, JobProcesses(settings, gpus, at_once, partial(display.show, name))
                    continue
                # Collect the jobs that have ended.
                time.sleep(POLL_SECONDS)
                for slot, (number, processes) in list(running.items()):
                    if outcome := processes.poll(stop.urgency):
                        self.outcomes[number] = outcome
                        display.end(self.jobs[number][0], outcome)
                        del running[slot]
        self.stop_signal = stop.signal

    def summarise(self) -> int:
        """Print the closing table, and return the command's exit code."""
        rows = [
            (name, outcome.status, _last_validation(outcome), outcome.detail)
            for (name, _), outcome in zip(self.jobs, self.outcomes, strict=True)
        ]
        print_table("Sweep", ["job", "status", "validation", "detail"], rows)
        counts = Counter(finished=0, skipped=0, failed=0)
        counts.update(outcome.status for outcome in self.outcomes)
        print(", ".join(f"{count} {status}" for status, count in counts.items()))
        if counts["finished"] + counts["skipped"] == len(self.jobs):
            return 0
        return 128 + self.stop_signal if self.stop_signal else 1


def run_key(settings: TrainSettings) -> str:
    """A key that is equal for two jobs that are the same run. The later job must wait, and is then skipped."""
    return identity(settings, Inputs(corpus_fingerprint=settings.corpus.model_dump_json(exclude={"workers"})))


def _own_gpus(slot: int, count: int) -> dict[str, str]:
    """The environment that gives the job in a slot `count` GPUs of its own."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count()))))
    gpus = visible.strip(",").split(",")
    own = [gpus[(slot * count + index) % len(gpus)] for index in range(min(count, len(gpus)))]
    return {"CUDA_VISIBLE_DEVICES": ",".join(own)}


def _last_validation(outcome: Outcome) -> str:
    """The loss and accuracy of a finished run. The outcome's detail is the run's folder, if the folder was kept."""
    with suppress(HropeError):
        if outcome.status in ("finished", "skipped"):
            manifest = read_manifest(Path(outcome.detail))
            found = {"loss": manifest.last_validation_loss, "accuracy": manifest.last_validation_accuracy}
            return ", ".join(f"{name} {value:.3f}" for name, value in found.items() if value is not None)
    return ""


class _Display:
    """On a terminal, a bar for the sweep and one for each running job. In a log file, a line now and then."""

    def __init__(self, jobs: int, wants_bars: bool) -> None:
        console = Console(stderr=True)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[state]}", markup=False),
            console=console,
            auto_refresh=False,  # which needs a thread, and jobs are forked while the bars are shown
            transient=True,
            disable=not (console.is_terminal and wants_bars),
        )
        self._sweep_bar = self.bars.add_task("jobs", total=jobs, state="")
        self._job_bars: dict[str, TaskID] = {}
        self._said: set[str] = set()

    def show(self, name: str, record: logging.LogRecord) -> None:
        """Show a job's message. A report of progress has `steps`: the steps that are done, and all steps."""
        steps = getattr(record, "steps", None)
        if steps and not self.bars.disable:
            if name not in self._job_bars:
                self._job_bars[name] = self.bars.add_task(printable(name), state="")
            state = record.msg.partition("  ")[2]
            self.bars.update(self._job_bars[name], completed=steps[0], total=steps[1], state=state, refresh=True)
        elif record.levelno >= logging.INFO:
            self._say(record.levelno, f"{name}: {record.msg}" if steps else record.msg)

    def end(self, name: str, outcome: Outcome) -> None:
        if name in self._job_bars:
            self.bars.remove_task(self._job_bars.pop(name))
        self.bars.update(self._sweep_bar, advance=1, refresh=True)
        if outcome.status == "failed":
            self._say(logging.ERROR, f"{name}: {outcome.detail}")

    def _say(self, level: int, text: str) -> None:
        """A message that every job sends, such as one about wandb, is shown once."""
        if text not in self._said:
            self._said.add(text)
            log.log(level, "%s", text)


# What a job needs. All of this is found without preparing a corpus.


def room_for(settings: TrainSettings) -> int:
    """How many jobs like this one the machine can train at once: one on each GPU or core, within the memory.

    Small jobs share a GPU.
    """
    options = TrainerOptions.of(settings)
    has_fixed_port = options.device_count > 1 and "MASTER_PORT" in os.environ
    if options.started_by() or options.num_nodes > 1 or isinstance(options.devices, list) or has_fixed_port:
        return 1
    try:
        settings = with_base(settings, pin=False)
        vocab = _vocab_size(settings)
        if choose_device(options.accelerator, "trainer.accelerator") != "cpu":
            gpus = torch.cuda.device_count()
            is_small = training_bytes(settings.model, vocab, settings.batch_size, "32-true") < _SMALL_JOB_BYTES
            if is_small and options.device_count == 1:  # such a job waits for its two processes, and not for the GPU
                return max(1, gpus, min(gpus * _SMALL_JOBS_ON_A_GPU, cpu_count() // 2))
            return max(1, gpus // options.device_count)
        micro_batch = hardware.micro_batch_size(settings, hardware.choose_hardware(settings), vocab)
        size = _PROCESS_BYTES + training_bytes(settings.model, vocab, micro_batch, "32-true")
    except HropeError:  # the job will fail at its start, and say why
        return cpu_count()
    counts = range(1, cpu_count() // (asked_threads() or 1) + 1)
    processes = sum(hardware.fits_in_memory(int(count * size), torch.device("cpu")) for count in counts)
    return max(1, processes // options.device_count)


def print_costs(jobs: list[tuple[str, TrainSettings]]) -> None:
    """The dry run: a table with the cost of each job, and of all jobs together."""
    measured_flops = cache(hardware.matmul_flops)
    costs: list[tuple] = []
    for _, settings in jobs:
        settings = with_base(settings, pin=False)
        vocab = _vocab_size(settings)
        flops = settings.tokens * flops_per_token(settings.model, vocab)
        # Best, last and each snapshot hold the weights once. The resume checkpoint holds them three times.
        disk_bytes = 4 * parameter_count(settings.model, vocab) * (5 + len(settings.snapshots))

        here = hardware.choose_hardware(settings)
        peak = measured_flops(here.device, here.precision)
        if here.accelerator != "cpu":
            peak *= here.world_size
        hours = hardware.estimated_hours(flops, peak, here.accelerator)

        precision = "32-true" if settings.precision == "32-true" else "bf16-mixed"
        h100 = replace(here, device=torch.device("cuda"), precision=precision)
        h100_peak = hardware.H100_FLOAT32_FLOPS if precision == "32-true" else hardware.H100_FLOPS
        h100_hours = hardware.estimated_hours(flops, h100_peak, "cuda")
        micro_batch = hardware.micro_batch_size(settings, h100, vocab, hardware.H100_MEMORY)
        kept = training_bytes(settings.model, vocab, micro_batch, precision)
        h100_bytes = hardware.memory_needed(kept, vocab)
        costs.append((settings.tokens, flops, disk_bytes, hours, h100_hours, h100_bytes))

    *summed, memories = zip(*costs, strict=True)
    costs.append((*map(sum, summed), max(memories)))
    names = [name for name, _ in jobs] + [f"all {len(jobs)}, one after another"]
    rows = []
    for name, (tokens, flops, disk_bytes, hours, h100_hours, h100_bytes) in zip(names, costs, strict=True):
        on_h100 = f"{h100_hours:,.2f} h, {h100_bytes / 1e9:,.1f} GB"
        rows.append((name, f"{tokens:,}", f"{flops:.2e}", f"{disk_bytes / 1e6:,.0f} MB", f"{hours:,.2f}", on_h100))
    print_table(f"Dry run on {here.name}", ["job", "tokens", "FLOPs", "disk", "hours", "on one H100"], rows)
    print(
        "Hours are estimated from a matrix product timed just now. The H100's are computed, at 18% of its peak, "
        "and its memory with all activations kept and room to spare. A corpus store adds about 6 bytes a token."
    )


def _vocab_size(settings: TrainSettings) -> int:
    corpus = settings.corpus
    graft = settings.model.graft
    if settings.task:
        return VOCAB_SIZE
    if graft and graft.shape:
        return graft.shape.vocab_size
    if corpus.store is not None:
        return open_store(corpus).info.vocab_size
    known = {"bpe": corpus.vocab_size, "gpt2": _GPT2_VOCAB}
    return known.get(corpus.tokenizer) or load_named(corpus.tokenizer).get_vocab_size()
