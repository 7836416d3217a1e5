"""`model.extension`: before its first step, an extended model is the one that `length` measures."""

import pytest
import torch

import hrope
from helpers import analyze, values
from hrope.analyses.length import ScaledLossByPosition
from hrope.evaluation.measurement import Sample
from hrope.export.folder import export
from tiny_models import plain_model

SHORT = "model.context=64"


@pytest.mark.parametrize(
    ("name", "way"),
    [("hierarchical", "yarn"), ("rope", "ntk"), ("hope", "yarn"), ("rnope", "yarn"), ("hierarchical", "interpolated")],
)
def test_it_starts_from_what_length_measures(sharp, trained, name, way):
    short = sharp(f"model={name}", SHORT)
    table = analyze(short, "length", max_documents=4)
    longer = f"model={name}", f"init_from={short}", "model.context=256", "snapshots=[0]"
    run = hrope.load_run(trained(*longer, f"model.extension={way}"), checkpoint=0)

    documents = Sample("test", 1, 4).documents(run)
    windows = [run.window(each.load(), each.name, 0, 256) for each in documents if len(each.load()) == 256]
    loss = torch.stack([run.token_losses(window.tokens, window.coords)[63:] for window in windows]).mean()
    assert [loss] == pytest.approx(values(table, f"loss_beyond_{way}"), abs=1e-5)
    assert [loss] != pytest.approx(values(table, "loss_beyond"), abs=1e-4)


def test_an_extended_run_is_extended_from_its_first_context_and_keeps_its_scaling(trained, tmp_path):
    first = trained(f"init_from={trained(SHORT)}", "model.context=128", "model.extension=yarn")
    run = hrope.load_run(trained(f"init_from={first}", "model.context=256", "model.extension=yarn"))
    assert run.settings.model.extended_from.context == 64
    window = next(run.windows())
    before = run.model(window.tokens[None], window.coords[None])
    ScaledLossByPosition(factor=2).losses(1, window, 100, run)
    assert run.model(window.tokens[None], window.coords[None]).equal(before)
    export(run, tmp_path / "out")
    exported = plain_model(tmp_path / "out", trust_remote_code=True)
    torch.testing.assert_close(exported(window.tokens[None], coords=window.coords).logits, before)


@pytest.mark.parametrize(
    ("choices", "said"),
    [
        (["init_from=null"], "Name its run with init_from"),
        ([SHORT], "needs a model.context above 64"),
        (["model=alibi"], "alibi has nothing that model.extension=yarn can scale"),
        (["model=nope", "model.extension=interpolated"], "nope has nothing"),
    ],
)
def test_what_cannot_be_extended_is_refused(trained, choices, said):
    with pytest.raises(hrope.HropeError, match=said):
        trained(f"init_from={trained(SHORT)}", "model.extension=yarn", *choices)
