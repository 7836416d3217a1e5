"""hrope-explore at the `paper` shape with 1,024 tokens, in Chromium: pointing and editing against a forward pass."""

import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.browser import CHROMIUM, open_page, settle
from benchmarks.gpu_check import PAPER
from benchmarks.harness import Finding, settings_for
from hrope.runs.run import load_run
from hrope.training.job import train

_ROUNDS = 7
# The seconds from an event on an element until the frame after the one in which `done` matches.
_TIMED = """async ([target, event, done]) => {
  const frame = () => new Promise(requestAnimationFrame), started = performance.now();
  document.querySelector(target).dispatchEvent(new PointerEvent(event, { bubbles: true }));
  while (!document.querySelector(done)) await frame();
  await frame();
  return (performance.now() - started) / 1000;
}"""


def run(scratch: Path) -> Iterator[Finding]:
    if not CHROMIUM:
        raise SystemExit("The explorer's benchmark needs chromium on PATH, or HROPE_CHROMIUM.")
    shape = *PAPER, "steps=1", "batch_size=1", "logger=none", f"run_root={scratch}/explored"
    folders = [
        train(settings_for(scratch, *shape, f"model={name}")).detail for name in ("hierarchical", "random_axial")
    ]
    model = load_run(folders[0])
    window = next(window for window in model.windows() if len(window.tokens) == model.context)

    @torch.no_grad()
    def forward_pass() -> float:
        started = time.perf_counter()
        model.model(window.tokens[None], window.coords[None])
        return time.perf_counter() - started

    command = [sys.executable, "-c", "from hrope.cli.folders import explore; explore()", *folders, "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, open_page() as page:
        try:
            assert server.stdout is not None
            page.goto(re.findall(r"http\S+", server.stdout.readline())[0])
            settle(page)
            page.select_option("#document", window.document.removeprefix("test/"))
            settle(page)
            passes, pointing, editing = [], [], []
            for number in range(_ROUNDS):
                passes.append(forward_pass())
                # The earliest boundaries, and the latest tokens: both make the most work.
                mark = [".mark:not(.edited)", "click", "body:not(.working)"]
                editing.append(page.evaluate(_TIMED, mark) / 2 / passes[-1])
                token = f'[data-token="{model.context - 1 - number}"]'
                pointing.append(page.evaluate(_TIMED, [token, "pointermove", token + ".query"]) / passes[-1])
        finally:
            server.terminate()
    detail = f"a pass takes {sorted(passes)[_ROUNDS // 2]:.2f} s"
    yield Finding("Explorer, a run and its control: pointing over a forward pass", pointing, high=0.1, detail=detail)
    yield Finding("The same: an edit, in forward passes for each model", editing, high=1.5)
