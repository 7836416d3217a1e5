"""hrope.attach, against the transformers model that it changes."""

import copy

import pytest
import torch
import transformers
from test_added_loss import Pulled
from test_encodings import Peeks

import hrope
from helpers import ROOT
from hrope.encodings import T5, Bipe, Path, PRope, Rnope, Rope, Rope2d
from tiny_models import SHAPE, plain_model

SMOL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = torch.randint(2, 320, (3, 20), generator=torch.Generator().manual_seed(0))
LABELS = dict.fromkeys(("paragraph", "sentence"), torch.arange(20).expand(3, -1) // torch.tensor([[3], [5], [7]]))
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def small(family="llama", kind=None, **changes):
    torch.manual_seed(0)
    grouped = {} if family == "gpt_neox" else {"num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(family, **SHAPE | grouped | {"max_position_embeddings": 16} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if kind:
        hrope.attach(model, kind)
    return model


def test_plain_rope_leaves_a_real_model_as_it_was():
    model = plain_model(SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left", pad_token="<|endoftext|>")
    prompts = ["The capital of France is", "def add(a, b):\n    '''Add two numbers, and return the sum.'''\n"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)

    @torch.no_grad()
    def outputs():
        return model(batch.input_ids[1:]).logits, model.generate(**batch, max_new_tokens=12, do_sample=False)

    logits, text = outputs()
    hrope.attach(model, Rope, base=model.config.rope_parameters["rope_theta"])
    our_logits, our_text = outputs()
    assert (our_logits - logits).abs().max() < 1e-3 and our_text.equal(text)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt_neox"])
def test_each_family_keeps_its_logits_under_its_own_rotation_and_not_under_another(family):
    is_partial = family == "gpt_neox"
    rope = {"rope_type": "default", "rope_theta": 1e4} | ({"partial_rotary_factor": 0.5} if is_partial else {})
    model = small(family, rope_parameters=rope)
    other = copy.deepcopy(model)
    expected = model(TOKENS).logits
    own = {"p": 0.5, "base": 1e8} if is_partial else {"p": 1}
    hrope.attach(model, PRope, **own)
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=0)
    hrope.attach(other, Rope, base=10)
    assert (other(TOKENS).logits - expected).abs().max() > 0.1


@pytest.mark.parametrize("kind", [Rope2d, Bipe, T5, Path, Rnope])
def test_padding_packing_and_the_cache_change_no_text(kind):
    model = small(kind=kind)
    real = torch.ones(3, 20, dtype=torch.bool)
    real[0, :6] = real[1, 15:] = real[2, 4:9] = False
    padded = model(TOKENS, attention_mask=real, coords=LABELS).logits
    for row in range(3):
        coords = {axis: values[row, real[row]][None] for axis, values in LABELS.items()}
        alone = model(TOKENS[row, real[row]][None], coords=coords).logits
        torch.testing.assert_close(padded[row, real[row]][None], alone, atol=1e-4, rtol=0)

    flat = {axis: values.reshape(1, -1) for axis, values in LABELS.items()}
    packed = model(TOKENS.view(1, -1), position_ids=torch.arange(20).repeat(1, 3), coords=flat).logits
    torch.testing.assert_close(packed.view(3, 20, -1), model(TOKENS, coords=LABELS).logits, atol=1e-4, rtol=0)

    # A padded prompt is continued as a plain loop over whole windows continues it alone.
    text = TOKENS[:1, 6:]
    for _ in range(5):
        places = torch.arange(6, 6 + text.shape[1]).clamp(max=19)
        logits = model(text, coords={axis: values[:1, places] for axis, values in LABELS.items()}).logits
        text = torch.cat((text, logits[:, -1:].argmax(-1)), dim=1)
    real[1:] = True
    options = {"attention_mask": real.long(), "coords": LABELS, "max_new_tokens": 5, **GREEDY}
    assert model.generate(TOKENS, **options)[:1, 6:].equal(text)
    assert model.generate(TOKENS, num_beams=2, **options).equal(
        model.generate(TOKENS, num_beams=2, use_cache=False, **options)
    )


def fit(model, folder, **options):
    def collate(rows):
        coords = {"paragraph": LABELS["paragraph"][rows]}
        return {"input_ids": TOKENS[rows], "labels": TOKENS[rows], "coords": coords}

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, remove_unused_columns=False, **quiet, **options)
    transformers.Trainer(model, arguments, collate, train_dataset=[0, 1, 2, 0]).train()


def test_the_example_trains_under_the_trainer_and_comes_back_from_its_folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/extension")
    from my_encodings import ParagraphBias

    model = small(kind=ParagraphBias)
    model.requires_grad_(False).model.position_encodings.requires_grad_()
    before = model(TOKENS, labels=TOKENS, coords=LABELS).loss
    fit(model, tmp_path, max_steps=10, learning_rate=0.1, gradient_checkpointing=True)
    after = model.eval()(TOKENS, labels=TOKENS, coords=LABELS)
    assert after.loss < before - 0.05

    model.save_pretrained(tmp_path / "saved")
    again = plain_model(tmp_path / "saved")
    with pytest.raises(hrope.HropeError, match=r"Call hrope\.attach on it again"):
        again(TOKENS)
    with pytest.raises(hrope.HropeError, match="saved with the encoding ParagraphBias"):
        hrope.attach(again, Rope)
    hrope.attach(again, ParagraphBias)
    assert copy.deepcopy(again)(TOKENS, coords=LABELS).logits.equal(after.logits)


@pytest.mark.parametrize("parts", [1, 2])
def test_an_added_loss_counts_once_in_a_step(tmp_path, parts):
    model = small(kind=Pulled)
    sizes = {"per_device_train_batch_size": 4 // parts, "gradient_accumulation_steps": parts}
    fit(model, tmp_path, max_steps=1, learning_rate=0.1, optim="sgd", max_grad_norm=0, **sizes)
    encodings = model.model.position_encodings
    assert [each.pull.item() for each in encodings] == pytest.approx([0.2, 0.2])
    assert encodings.logged["added_loss"] == 2


def test_mistakes_are_named_and_leave_the_model_as_it_was():
    model = small()
    expected = model(TOKENS).logits
    with pytest.raises(hrope.HropeError, match="leaks from later tokens"):
        hrope.attach(model, Peeks)
    with pytest.raises(hrope.HropeError, match="of the type llama"):
        hrope.attach(model.model, Rope)
    assert model(TOKENS).logits.equal(expected)
    hrope.attach(model, Rope2d)
    with pytest.raises(hrope.HropeError, match=r"coords={'paragraph': ...} of the shape \[3, 20\]"):
        model(TOKENS)
    with pytest.raises(hrope.HropeError, match="already has an encoding"):
        hrope.attach(model, Rope)
