"""Beyond the training length, a result stops exactly where the model does, and says why."""

import pytest
import torch

import hrope
from helpers import analyze, settings_of
from hrope.training.job import train


class Short(hrope.encodings.Rope):
    """Its last layer has a table for 160 distances, or a bias that is NaN from there on."""

    def __init__(self, shape, fault="table"):
        super().__init__(shape)
        self.fault = fault if shape.layer == shape.layers - 1 else None

    def bias(self, coords):
        distance = (coords["token"][:, None, :, None] - coords["token"][:, None, None, :]).abs()
        if self.fault == "table":
            return torch.linspace(0, -1, 160, device=distance.device)[distance]
        return (1 - distance / 159.5).sqrt() if self.fault else None


def padded_bit(rng, size):
    bit = int(rng.integers(2))
    return [[bit, *rng.integers(5, 9, 50 * size).tolist(), bit]], [50 * size + 1]


CAUSES = [("table", "no positions"), ("root", "not finite")]


@pytest.mark.parametrize(("fault", "cause"), CAUSES)
def test_length_and_retrieval_stop_at_the_last_position(trained, fault, cause):
    folder = trained("encoding=test_reach.Short", f"+model.encoding.fault={fault}", "model.context=64")
    table = analyze(folder, {"length": {}, "retrieval": {"span": 20}}, allow_code=True)
    for quantity, last in (("loss", 160), ("loss_yarn", 160), ("saved", 64)):  # the next stretch makes 168 tokens
        rows = table[table["quantity"] == quantity]
        assert rows["value"].notna().tolist() == (rows["x"] <= last).tolist() and rows["x"].max() > last
        assert set(rows[rows["x"] > last]["status"]) == {"not_applicable"}
    for quantity in ("loss_beyond", "saved_far"):
        (row,) = table[table["quantity"] == quantity].itertuples()
        assert row.status == "not_applicable" and cause in row.note


@pytest.mark.parametrize(("fault", "cause"), CAUSES)
def test_a_task_has_no_score_where_the_model_fails(tmp_path, messages, fault, cause):
    settings = (
        "scale=task",
        "task=test_reach.padded_bit",
        "steps=2",
        "batch_size=2",
        "validation_windows=4",
        "logger=none",
        f"run_root={tmp_path}/runs",
    )
    train(settings_of("encoding=test_reach.Short", f"+model.encoding.fault={fault}", *settings))
    table = analyze(tmp_path / "runs", "task", allow_code=True, max_documents=4)
    accuracy = table.query("quantity in ('accuracy', 'mean_accuracy')")
    assert accuracy["status"].tolist() == ["ok", "ok", "not_applicable", "not_applicable"]
    assert cause in accuracy["note"].iloc[2] and accuracy["value"].count() == 2
    assert ("not finite" in messages.text) == (fault == "root")
