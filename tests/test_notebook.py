"""Working from Python: the example notebook in a real kernel, `hrope.train`, and runs as arguments."""

import contextlib
import os

import pytest

import hrope
from helpers import FEW, ROOT

# What a user has done in the kernel before: used torch's threads, imported a label rule, and edited it.
EARLIER = """
import pathlib, torch

torch.set_num_threads(2)
torch.ones(300, 300) @ torch.ones(300, 300)
torch.set_num_threads(1)
source = "def rule(request):\\n    return request.true['token'] // {}\\n"
pathlib.Path("mine.py").write_text(source.format(1))
import mine
pathlib.Path("mine.py").write_text(source.format(22))
settings.append("model.axes.sentence.rule={_target_:mine.rule}")
"""
LATER = """
assert [run.settings.model.name for run in runs] == ["hierarchical", "random_axial"]
assert coords[:, 1].equal(coords[:, 2] // 22)
"""


def test_the_notebook_goes_from_training_to_figures(tiny, tmp_path):
    import nbformat
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell

    notebook = nbformat.read(ROOT / "examples/edit_a_boundary.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source = f"settings = {[*tiny, 'evaluation.max_documents=4']!r}\n{EARLIER}"
    notebook.cells.append(new_code_cell(LATER))
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert any("loss_gap" in output.get("data", {}).get("text/plain", "") for output in outputs)
    assert "2 finished" in printed and "\x1b" not in printed


def test_an_interrupt_stops_the_training_process_and_reaches_the_caller(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import os, time\nprint(os.getpid())\ntime.sleep(60)\nprint('not stopped')\n")
    monkeypatch.syspath_prepend(tmp_path)
    lines = []

    class Interrupting:
        def write(self, line):
            lines.append(line)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), contextlib.redirect_stdout(Interrupting()):
        hrope.train("task=slow.example")
    (pid,) = lines
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=rpoe", "Did you mean 'rope'"),
        ("encoding=Mine", "%%writefile"),
        (["seed=0"], "a string of its own"),
        ("--help", "takes settings"),
    ],
)
def test_train_names_a_mistake(override, message):
    with pytest.raises(hrope.HropeError, match=message):
        hrope.train(override)


def test_a_failed_job_leaves_its_message_for_the_caller(cli, tiny, tmp_path):
    cli("train", tmp_path, *tiny, "init_from=nowhere", "seed=0,1", before=as_the_child_of_python).failed()
    assert "seed=1: nowhere is no run folder" in (tmp_path / "errors.txt").read_text()


def as_the_child_of_python():
    from hrope.cli import train

    train.main = train.main_for_python


def test_a_run_is_analysed_at_its_own_checkpoint(trained):
    last, untrained = hrope.load_run(trained()), hrope.load_run(trained(), checkpoint=0)
    for run in (last, untrained):
        table = hrope.analyze(run, "loss", **FEW)
        assert table.equals(hrope.analyze(run.folder, "loss", checkpoint=run.checkpoint, **FEW))
        assert set(table["step"]) == {run.step}
    with pytest.raises(hrope.HropeError, match="different checkpoints"):
        hrope.analyze([last, untrained], "loss")
