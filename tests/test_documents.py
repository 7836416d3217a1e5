"""The document axis and the mask of documents: a packed document is as if it were alone."""

import numpy as np
import pytest
import torch
from test_encodings import MODELS, own
from transformers import AutoModelForCausalLM

import hrope
from helpers import manifest, settings_of
from hrope.encodings import Rope
from hrope.export.folder import export
from hrope.model.capture import log_attention_by_layer
from hrope.model.transformer import Transformer

ABSOLUTE = [f"model={name}" for name in ("learned", "sinusoidal", "fire")]
LENGTHS = [37, 1, 140, 22], [200]  # of the documents in each row


def packed(choice):
    model = Transformer(settings_of("scale=tiny", "model.mask_documents=true", choice).model, 100).eval()
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    document = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in LENGTHS])
    token = torch.arange(200).expand(2, -1)
    columns = {"paragraph": token // 30 + document, "sentence": token // 10 + document, "document": document}
    coords = torch.stack([columns.get(axis, token) for axis in model.settings.axes], dim=-1)
    return model, torch.randint(100, (2, 200)), coords


@pytest.mark.parametrize("choice", [name for name in MODELS if name not in ABSOLUTE])
def test_a_packed_document_has_the_logits_that_it_has_alone(choice):
    model, tokens, coords = packed(choice)
    together = model(tokens, coords)
    for row, lengths in enumerate(LENGTHS):
        parts = (values[row : row + 1].split(lengths, dim=1) for values in (tokens, coords, together))
        for own_tokens, own_coords, logits in zip(*parts, strict=True):
            alone = model(own_tokens, own_coords - own_coords[:, :1])
            torch.testing.assert_close(logits, alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("choice", [*ABSOLUTE, "model=path", "model=auto_2d", own("Everything")])
def test_no_token_learns_from_or_attends_to_another_document(choice):
    model, tokens, coords = packed(choice)
    embedded = []
    model.embedding.register_forward_hook(lambda _, __, x: embedded.append(x))
    (gradient,) = torch.autograd.grad(model(tokens, coords)[0, 38:178].square().sum(), embedded[0])
    assert gradient.any(dim=-1).flatten().nonzero().flatten().tolist() == list(range(38, 178))
    for layer in log_attention_by_layer(model, tokens, coords):
        assert layer[0, :, 100].isfinite().all(dim=0).nonzero().flatten().tolist() == list(range(38, 101))


class OwnDocument(Rope):
    axes = ("document", "token")

    def mask(self, coords):
        return coords["document"][:, :, None] == coords["document"][:, None, :]


@pytest.mark.parametrize("choice", ["model.mask_documents=true", f"encoding={__name__}.OwnDocument"])
def test_the_axis_counts_up_after_each_end_of_text(tiny, choice):
    module, data = hrope.build(*tiny, "model=rope", choice, "model.context=2048")
    tokens, coords, _ = data.training[0]
    end_of_text = data.store.split("train").stream.tokens[-1]
    ends = np.cumsum(tokens.numpy() == end_of_text, axis=1)
    assert ends[:, -2].min() > 0
    assert np.array_equal(coords[..., list(module.model.settings.axes).index("document")][:, 1:], ends[:, :-1])


def test_the_setting_equals_a_users_own_mask(trained):
    folders = trained("model=rope", "model.mask_documents=true"), trained(f"encoding={__name__}.OwnDocument")
    masked, own_mask, plain = (manifest(each)["last_validation_loss"] for each in (*folders, trained("model=rope")))
    assert masked == pytest.approx(own_mask, abs=1e-6) and masked != plain


@pytest.mark.parametrize("name", ["rope", "hierarchical"])
def test_an_export_finds_the_documents_in_its_token_ids(trained, tmp_path, name):
    run = hrope.load_run(trained(f"model={name}", "model.mask_documents=true"))
    export(run, tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    first, second = (run.encode(text)[0] for text in ("Bane tiso.\n\nKura", "Soku rane.\n\nTiba kumel"))
    together = model(torch.cat((first, torch.tensor([model.config.eos_token_id]), second))[None]).logits
    torch.testing.assert_close(together[:, -len(second) :], model(second[None]).logits)
