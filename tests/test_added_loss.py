"""`self.add_loss` and `self.log`, against an encoding whose added loss and logged values are known."""

import pandas as pd
import pytest
import torch
from torch import nn

import hrope
from helpers import ROOT, callbacks, metrics, settings_of, stop_at, weights
from hrope.encodings import Rope
from hrope.encodings.auxiliary import collecting
from hrope.model.transformer import Transformer
from hrope.training.job import train

RATE = 0.1
SGD = "+optim._target_=torch.optim.SGD", f"optim.lr={RATE}", "optim.clip=null", "optim.weight_decay=0"
CONSTANT = "optim.schedule=constant", "optim.warmup_steps=0"


class Pulled(Rope):
    """Its logits are RoPE's. Each layer's added loss is (pull - 1) ** 2, which plain SGD lowers at a known rate."""

    def __init__(self, shape, name="pull"):
        super().__init__(shape)
        self.name = name
        self.pull = nn.Parameter(torch.zeros(()))

    def rotate(self, q, k, x, coords):
        self.add_loss((self.pull - 1).square())
        self.log(self.name, self.pull)
        self.log("layer", self.shape.layer)
        self.log("first_channel", x[..., 0])
        return super().rotate(q, k, x, coords)


PULLED = f"encoding={__name__}.Pulled", *SGD, *CONSTANT, "log_every=3", "steps=6", "validate_every=6"
COLUMNS = ["step", "train_loss", "added_loss", "pull", "layer", "first_channel"]


def test_the_added_loss_trains_and_joins_no_reported_loss(trained):
    rows = metrics(trained(*PULLED))
    pulls = [1 - (1 - 2 * RATE) ** step for step in range(6)]  # before each step
    since_the_last_row = pulls[:1], pulls[1:3], pulls[3:]
    assert rows["pull"].tolist() == pytest.approx([sum(each) / len(each) for each in since_the_last_row])
    added = [sum(2 * (pull - 1) ** 2 for pull in each) / len(each) for each in since_the_last_row]  # of two layers
    assert rows["added_loss"].tolist() == pytest.approx(added)
    assert rows["layer"].tolist() == [0.5] * 3
    plain = metrics(trained("model=rope", *PULLED[1:]))
    pd.testing.assert_frame_equal(rows[["train_loss", "val_loss"]], plain[["train_loss", "val_loss"]], atol=1e-5)


@pytest.mark.parametrize("choice", ["micro_batch_size=1", "activation_checkpointing=true"])
def test_how_a_step_is_computed_changes_nothing(trained, choice):
    other = trained(*PULLED, choice, "tag=" + choice[:5])
    pd.testing.assert_frame_equal(metrics(other)[COLUMNS], metrics(trained(*PULLED))[COLUMNS], atol=1e-5)


def test_under_masked_documents_each_counts_by_its_tokens(trained):
    rows = metrics(trained(*PULLED, "model.mask_documents=true"))
    whole = metrics(trained(*PULLED))
    pd.testing.assert_frame_equal(rows[COLUMNS[2:5]], whole[COLUMNS[2:5]], atol=1e-5)


def test_a_run_that_is_stopped_between_two_rows_resumes_its_means(tiny, trained, tmp_path):
    settings = settings_of(*tiny, *PULLED, f"run_root={tmp_path}", callbacks(stop_at(5)))
    assert train(settings).status == "interrupted"
    folder = tmp_path / train(settings).detail
    pd.testing.assert_frame_equal(metrics(folder)[COLUMNS], metrics(trained(*PULLED))[COLUMNS])


def test_two_ranks_that_are_stopped_and_resumed_give_what_one_does(tiny, trained, cli):
    arguments = "train", *tiny, *PULLED, "trainer.devices=2", "micro_batch_size=1", callbacks(stop_at(5))
    path = f"{ROOT}:{ROOT / 'tests'}"
    assert cli(*arguments, PYTHONPATH=path).code == 143
    cli(*arguments, PYTHONPATH=path).succeeded()
    (folder,) = cli.runs()
    pd.testing.assert_frame_equal(metrics(folder)[COLUMNS], metrics(trained(*PULLED))[COLUMNS], atol=1e-5)
    torch.testing.assert_close(weights(folder), weights(trained(*PULLED)))


def test_a_compiled_block_hands_its_values_over_once(monkeypatch):
    compile_for_real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda call, **options: compile_for_real(call, backend="aot_eager", **options)
    )
    model = Transformer(settings_of("scale=tiny", PULLED[0]).model, 100)
    model.activation_checkpointing = True
    model.compile_training()
    tokens = torch.randint(100, (2, 16))
    for _ in range(2):
        with collecting() as collector:
            loss = model.hidden(tokens, tokens[..., None].expand(-1, -1, 3)).square().mean()
        (loss + collector.values()["added_loss"]).backward()
        assert collector.values()["added_loss"] == 2
    assert model.encoding(1).pull.grad == -4


def test_a_name_of_our_own_is_refused(trained):
    with pytest.raises(hrope.HropeError, match="logs 'train_loss', a name that hrope uses"):
        trained(*PULLED, "+model.encoding.name=train_loss")
