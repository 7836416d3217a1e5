"""`make gpu-check`: does hrope work on this GPU, and how fast? It needs no network, and leaves nothing behind."""

import copy
import logging
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
from tokenizers import Tokenizer

import hrope
from benchmarks.harness import settings_for
from data_modules.store.encoder import TOKENIZER_FILE
from hrope.cli.compose import CONF
from hrope.config import ModelSettings
from hrope.core.console import print_table
from hrope.core.errors import show_messages
from hrope.evaluation.cost import flops_per_token
from hrope.model.base_models import import_transformers
from hrope.model.transformer import Transformer
from hrope.runs.folder import CORPUS_FOLDER, METRICS_FILE, read_manifest
from hrope.training.hardware import DTYPES, Hardware, choose_hardware, estimated_hours, peak_flops
from hrope.training.job import train

log = logging.getLogger("hrope")

# GPT-2's tokenizer would need a download, so one of its size is trained on the spot.
PAPER = ("scale=paper", "corpus.tokenizer=bpe", "corpus.vocab_size=50257", "validation_windows=32")
_TRAINING_SECONDS, _MOST_STEPS, _FEWEST_STEPS = 40, 400, 8  # of the main run; the others take a quarter
_LOSS_TOLERANCE = 0.1  # between settings that round differently and draw other dropout masks
_RESUME_TOLERANCE = 0.02  # a GPU does not repeat its own bits
_ANALYSIS_TOLERANCE = 0.005
_GRAFT_TOLERANCE = 0.01  # relative
_STEP_TOLERANCES = {"32-true": 0.001, "bf16-mixed": 0.15, "16-mixed": 0.15}  # relative, in the gradient
_MODERN = "block=llama", "model.kv_heads=1", "model.qk_norm=true", "model.mask_documents=true"
_WELL = {"min_pairs": 20, "min_documents": 2}
_ANALYSES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("loss", "interventions", "substitution", "heads")},
    "well": _WELL,
    "dose": {"displacements": 3},
    "shuffle": {"permutations": 1},
}


@dataclass(frozen=True)
class Check:
    what: str
    passed: bool
    detail: str
    tokens_per_second: float | None = None
    mfu: float | None = None


class StopAt(pl.Callback):
    """Sends this process a SIGTERM during a step, as a cluster would. A resumed run starts beyond that step."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step + 1 == self.step:
            signal.raise_signal(signal.SIGTERM)


def largest_difference(ours: pd.DataFrame, reference: pd.DataFrame) -> float:
    """Between the values of two results tables: absolute, or relative where a value is above 1."""
    keys = ["analysis", "model", "run", "quantity", "x", "layer", "status"]
    if not ours[keys].equals(reference[keys]) or not ours["value"].isna().equals(reference["value"].isna()):
        return np.inf
    return float(((ours["value"] - reference["value"]).abs() / reference["value"].abs().clip(lower=1)).max())


def _base_with_large_logits(tokenizer: Path, folder: Path) -> Path:
    """Save a small random GPT-NeoX whose logits lie near 1,000, as pythia-70m's do. Half precision ruins those."""
    transformers, vocab_size = import_transformers(), Tokenizer.from_file(str(tokenizer)).get_vocab_size()
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=vocab_size, eos_token_id=0, **shape))
    model.gpt_neox.final_layer_norm.bias.data[0] = 30
    model.get_output_embeddings().weight.data.mul_(10)[:, 0] = 30
    model.save_pretrained(folder)
    shutil.copy(tokenizer, folder)
    return folder


def _step_errors(shape: ModelSettings, hardware: Hardware) -> dict[str, float]:
    """By precision, how far the gradient of one step on the device lies from that on the CPU."""
    torch.manual_seed(0)
    model = Transformer(shape, 64)
    for weight in model.parameters():  # so that attention is far from uniform, and no table is zero
        weight.data += 0.1 * torch.randn_like(weight)
    tokens = torch.randint(64, (2, shape.context))
    lengths = {"token": 1, "sentence": 9, "paragraph": 27, "document": 54}
    position = torch.arange(shape.context).expand_as(tokens)
    coords = torch.stack([position // lengths[axis] for axis in shape.axes], dim=-1)

    def gradient(device: torch.device, precision: str) -> torch.Tensor:
        moved = copy.deepcopy(model).to(device)
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "32-true"):
            loss = moved.loss(tokens.to(device), coords.to(device), tokens.roll(1).to(device))
        return torch.cat([part.flatten().cpu() for part in torch.autograd.grad(loss, list(moved.parameters()))])

    exact = gradient(torch.device("cpu"), "32-true")
    precisions = {"32-true", hardware.precision}
    return {each: float((gradient(hardware.device, each) - exact).norm() / exact.norm()) for each in precisions}


def run_checks(scratch: Path, base: Sequence[str], steps: int, only: str = "") -> Iterator[Check]:
    """Run the checks that have `only` in their name, with the overrides `base`. A check that raises has failed."""
    short = max(_FEWEST_STEPS, steps // 4)

    @cache
    def trained(steps: int, *overrides: str) -> Path:
        schedule = f"steps={steps}", f"optim.warmup_steps={steps // 2}", f"log_every={max(1, steps // 8)}"
        settings = settings_for(scratch, *base, "logger=none", "probe_documents=4", *schedule, *overrides)
        if (outcome := train(settings)).status == "interrupted":
            if not settings.active_callbacks:  # so the signal was the user's
                raise KeyboardInterrupt
            return Path()
        return Path(outcome.detail)

    def metrics(folder: Path) -> pd.DataFrame:
        return pd.read_csv(folder / METRICS_FILE)

    def final_loss(folder: Path) -> float:
        return float(metrics(folder)["val_loss"].iloc[-1])

    def with_speed(what: str, folder: Path, passed: bool, detail: str) -> Check:
        speed = metrics(folder).iloc[1:][["tokens_per_second", "mfu"]].median()  # the first row holds the compiling
        return Check(what, passed, f"{read_manifest(folder).precision}; {detail}", *speed)

    def learns(what: str, folder: Path) -> Check:
        first, last = metrics(folder)["train_loss"].iloc[[0, -1]]
        return with_speed(what, folder, last < first, f"the loss went from {first:.2f} to {last:.2f}")

    def matches(what: str, folder: Path, tolerance: float = _LOSS_TOLERANCE) -> Check:
        difference = abs(final_loss(folder) - final_loss(trained(short)))
        return with_speed(what, folder, difference <= tolerance, f"val_loss is {difference:.4f} from the defaults'")

    def resumes(what: str) -> Check:
        stop = f"+trainer.callbacks=[{{_target_:benchmarks.gpu_check.StopAt,step:{short // 2}}}]"
        if trained(short, stop) != Path():
            return Check(what, False, "SIGTERM did not stop the run")
        return matches(what, trained.__wrapped__(short, stop), _RESUME_TOLERANCE)

    def analyses_agree(what: str) -> Check:
        tables = []
        for device in ("auto", "cpu"):  # each on a copy, since a run keeps its measurements
            folder = scratch / device / trained(steps).name
            shutil.copytree(trained(steps), folder, ignore=shutil.ignore_patterns("resume.pt"))
            tables.append(hrope.analyze(folder, _ANALYSES, device=device, max_documents=3, max_windows=1, workers=1))
        steady = [table[~table["quantity"].str.match("u_star|location|draws")] for table in tables]  # no fitted values
        difference = largest_difference(*steady)
        detail = f"{steady[0]['value'].count()} values differ by at most {difference:.1e}"
        return Check(what, difference <= _ANALYSIS_TOLERANCE, detail)

    def grafts(what: str) -> Check:
        base_model = _base_with_large_logits(trained(steps) / CORPUS_FOLDER / TOKENIZER_FILE, scratch / "base")
        graft = f"graft={base_model}", "model.context=128", "batch_size=2", "validation_windows=2", "probe_documents=0"
        on_cpu = "trainer.accelerator=cpu", f"run_root={scratch}/reference"  # a study shares its precision
        folders = [trained(_FEWEST_STEPS, *graft, *more) for more in ((), on_cpu)]
        ours, exact = (metrics(folder)[["train_loss", "grad_norm"]] for folder in folders)
        error = float((ours / exact - 1).abs().max().max())
        detail = f"{read_manifest(folders[0]).precision}; loss and gradient norm within {error:.1e} of the CPU's"
        return Check(what, error <= _GRAFT_TOLERANCE, detail)

    def encodings_agree(what: str) -> Check:
        names = [file.stem for file in sorted(CONF.glob("model/*.yaml")) if not file.stem.startswith("random_")]
        errors = {}
        for name, block in product(names, ((), _MODERN)):
            settings = settings_for(scratch, "scale=tiny", "model.context=128", f"model={name}", *block)
            for precision, error in _step_errors(settings.model, choose_hardware(settings)).items():
                errors[precision, f"{name}, {settings.model.block}"] = np.nan_to_num(error, nan=np.inf)
        worst = {key[0]: key for key in sorted(errors, key=errors.__getitem__)}
        detail = "; ".join(f"{precision} within {errors[key]:.1e} ({key[1]})" for precision, key in worst.items())
        is_close = all(errors[key] <= _STEP_TOLERANCES[precision] for precision, key in worst.items())
        return Check(what, is_close, f"{len(names)} models: {detail}")

    checks: dict[str, Callable[[str], Check]] = {
        f"defaults, {steps} steps": lambda what: learns(what, trained(steps)),
        "analyses, against the CPU": analyses_agree,
        "stop and resume": resumes,
        "eager": lambda what: matches(what, trained(short, "compile=false", "tag=eager")),
        "float32, eager": lambda what: matches(what, trained(short, "trainer.precision=32", "compile=false", "tag=32")),
        "recipe=fast": lambda what: learns(what, trained(short, "recipe=fast")),
        "ALiBi": lambda what: learns(what, trained(short, "model=alibi")),
        "block=llama with masked documents": lambda what: learns(what, trained(short, *_MODERN)),
        "auto_2d, which logs": lambda what: learns(what, trained(short, "model=auto_2d")),
        "each encoding in both blocks, against the CPU": encodings_agree,
        "a graft, against the CPU": grafts,
    }
    for what, check in ((what, check) for what, check in checks.items() if only in what):
        log.info("Checking: %s", what)
        try:
            yield check(what)
        except Exception as error:
            yield Check(what, False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def main(base: Sequence[str] = PAPER, most_steps: int = _MOST_STEPS) -> int:
    """0 if every check passed, or if there is no GPU to check."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = settings_for(Path(scratch), *base)
        hardware = choose_hardware(settings)
        if hardware.accelerator == "cpu":
            print("torch finds no GPU here, so nothing was checked. See Installing in docs/training.md.")
            return 0
        flops = flops_per_token(settings.model, settings.corpus.vocab_size) * settings.tokens / settings.steps
        step_seconds = 3600 * estimated_hours(flops, peak_flops(hardware), hardware.accelerator)
        steps = int(np.clip(_TRAINING_SECONDS / step_seconds, _FEWEST_STEPS, most_steps))
        checks = list(run_checks(Path(scratch), base, steps))
    print_table(
        f"hrope on {hardware.name}, {settings.scale_name} shape",
        ["check", "result", "tokens/s", "MFU", "detail"],
        (
            (c.what, "ok" if c.passed else "FAILED")
            + ((f"{c.tokens_per_second:,.0f}", f"{c.mfu:.1%}") if c.tokens_per_second else ("", ""))
            + (c.detail,)
            for c in checks
        ),
    )
    return int(not all(check.passed for check in checks))


if __name__ == "__main__":
    show_messages()
    sys.exit(main())
