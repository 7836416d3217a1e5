"""What `trainer.precision=auto` chooses. The CPU's instruction set is mocked, and bf16 itself is real."""

from pathlib import Path

import pytest
import torch

from helpers import analyze, callbacks, manifest, settings_of, stop_at, weights
from hrope.training.hardware import choose_hardware
from hrope.training.job import train

HALF, FULL = "bf16-mixed", "32-true"


@pytest.fixture
def cpu_with(monkeypatch):
    def mock(bf16, kernels="AVX512"):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": bf16})
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: kernels)

    return mock


@pytest.fixture
def train_here(tiny, tmp_path):
    common = *tiny, "model.context=32", "trainer.cpu_bf16=true", f"run_root={tmp_path}"
    return lambda *overrides: train(settings_of(*common, *overrides))


@pytest.mark.parametrize(
    ("overrides", "cpu", "expected"),
    [
        ("scale=laptop", [True], HALF),
        ("scale=paper", [True], HALF),
        ("scale=laptop", [False], FULL),
        ("scale=laptop", [True, "AVX2"], FULL),
        ("scale=quick", [True], FULL),
        ("scale=laptop trainer.precision=32", [True], FULL),
        ("scale=laptop trainer.cpu_bf16=false", [True], FULL),
        ("graft=some/model trainer.cpu_bf16=true", [True], FULL),
    ],
)
def test_bf16_is_taken_where_it_is_native_for_the_larger_scales(overrides, cpu, expected, cpu_with, tmp_path):
    cpu_with(*cpu)
    assert choose_hardware(settings_of(*overrides.split(), f"run_root={tmp_path}")).precision == expected


@pytest.mark.parametrize("began_native", [False, True])
def test_a_run_that_moves_to_another_cpu_resumes_to_the_same_bits(
    began_native, cpu_with, train_here, tmp_path, messages
):
    cpu_with(began_native)
    whole = Path(train_here(f"run_root={tmp_path / 'whole'}").detail)
    assert train_here(callbacks(stop_at(2))).status == "interrupted"
    cpu_with(not began_native)
    with pytest.MonkeyPatch.context() as patch:  # the run's own checkpoint decides, whatever lies beside it
        patch.setattr("hrope.training.hardware._precision_of_study", lambda _: None)
        resumed = Path(train_here(callbacks(stop_at(2))).detail)
    assert manifest(resumed)["precision"] == (HALF if began_native else FULL) and "is faster on" in messages.text
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_seeds_and_controls_that_join_a_study_get_its_precision_and_another_study_does_not(cpu_with, train_here):
    cpu_with(False)
    study = [train_here().detail]
    cpu_with(True)
    study += [train_here(*job.split()).detail for job in ("seed=1", "model=random_axial", "model=random_axial seed=1")]
    assert {manifest(Path(folder))["precision"] for folder in study} == {FULL}
    (gap,) = analyze(study, "loss").query("quantity == 'loss_gap'").itertuples()
    assert (gap.status, gap.n_seeds) == ("ok", 2)
    assert manifest(Path(train_here("steps=3").detail))["precision"] == HALF
