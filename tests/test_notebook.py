"""Working from Python: the example notebook in a real kernel, `hrope.train`, and runs as arguments."""

import pytest

import hrope
from helpers import FEW, ROOT, manifest

# What a user has done in the kernel before: used torch's threads, imported an encoding, edited it, and interrupted.
EARLIER = """
import contextlib, os, pathlib, signal, torch, hrope

torch.set_num_threads(2)
torch.ones(300, 300) @ torch.ones(300, 300)
source = "import hrope\\nclass Mine(hrope.encodings.Rope2d):\\n    version = {}\\n"
pathlib.Path("mine.py").write_text(source.format(1))
import mine
pathlib.Path("mine.py").write_text(source.format(22))

class InterruptAtFirstStep:
    def write(self, line):
        if "step 1/" in line:
            os.killpg(0, signal.SIGINT)  # as Jupyter's button does
    def flush(self): ...

with contextlib.suppress(KeyboardInterrupt), contextlib.redirect_stdout(InterruptAtFirstStep()):
    hrope.train(*settings, "encoding=null", "steps=10000", "run_root=stopped")
"""
LATER = """
assert [run.settings.model.name for run in runs] == ["hierarchical", "random_axial"]
assert run.model.encoding().version == 22 and torch.get_num_threads() == 2
"""


def test_the_notebook_goes_from_training_to_figures(tiny, tmp_path):
    import nbformat
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell

    notebook = nbformat.read(ROOT / "examples/edit_a_boundary.ipynb", 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    parameters.source = f"settings = {[*tiny, 'encoding=mine.Mine', 'evaluation.max_documents=4']!r}\n{EARLIER}"
    notebook.cells.append(new_code_cell(LATER))
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    assert any("loss_gap" in output.get("data", {}).get("text/plain", "") for output in outputs)
    assert "2 finished" in printed and "\x1b" not in printed
    (stopped,) = map(manifest, tmp_path.glob("stopped/*-seed0-*"))
    assert stopped["status"] == "interrupted" and stopped["step"] >= 1


@pytest.mark.parametrize(
    ("override", "message"),
    [("model=rpoe", "Did you mean 'rope'"), (["seed=0"], "a string of its own"), ("--help", "takes settings")],
)
def test_train_names_a_mistake(override, message):
    with pytest.raises(hrope.HropeError, match=message):
        hrope.train(override)


def test_a_failed_job_leaves_its_message_for_the_caller(cli, tiny, tmp_path):
    cli("from_python", tmp_path, *tiny, "init_from=nowhere", "seed=0,1").failed()
    assert "seed=1: nowhere is no run folder" in (tmp_path / "errors.txt").read_text()


def test_a_run_is_analysed_at_its_own_checkpoint(trained):
    last, untrained = hrope.load_run(trained()), hrope.load_run(trained(), checkpoint=0)
    for run in (last, untrained):
        table = hrope.analyze(run, "loss", **FEW)
        assert table.equals(hrope.analyze(run.folder, "loss", checkpoint=run.checkpoint, **FEW))
        assert set(table["step"]) == {run.step}
    with pytest.raises(hrope.HropeError, match="different checkpoints"):
        hrope.analyze([last, untrained], "loss")
