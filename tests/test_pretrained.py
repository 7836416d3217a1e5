"""A pretrained model's start and end-of-text tokens and its text, against transformers' own model."""

import shutil
from unicodedata import normalize

import pytest
import torch
from tokenizers import Tokenizer, normalizers
from torch.nn import functional

import hrope
from data_modules.build.cache import store_key
from data_modules.build.tokenizer import end_of_text, load_named, start_token
from data_modules.settings import CorpusSettings
from helpers import build, write_prose
from hrope.analyses.geometry import Displacements, Geometry
from hrope.model.capture import after_prefix
from hrope.model.pretrained import Pretrained
from tiny_models import START, llama2_tokenizer, plain_model, save_model, save_tokenizer

SPECIAL = ("<unk>", "<s>", "<|stop here:1|>", "<eos>")


@pytest.mark.parametrize(
    ("tokenizer", "configs", "expected"),
    [
        ({}, {"tokenizer_config": {"eos_token": SPECIAL[2]}, "config": {"eos_token_id": 3}}, SPECIAL[2]),
        ({}, {"tokenizer_config": {"eos_token": {"content": "</s>"}}}, "</s>"),
        ({}, {"tokenizer_config": {"eos_token": None}, "config": {"eos_token_id": [2, 3]}}, SPECIAL[2]),
        ({}, {"config": {"eos_token_id": 50256}}, "<eos>"),
        ({}, {"config": {"eos_token_id": 9}}, "<eos>"),  # a letter
        ({}, {}, "<eos>"),
        ({"template": "$A <s>"}, {}, "<s>"),
        ({"special": SPECIAL[:2]}, {}, "<|endoftext|>"),
    ],
)
def test_the_end_of_text_token_is_the_declared_one_or_else_a_special_one(tokenizer, configs, expected, tmp_path):
    save_tokenizer(tmp_path, llama2_tokenizer(**{"special": SPECIAL, "plain": ["</s>"]} | tokenizer), **configs)
    loaded = load_named(str(tmp_path))
    assert loaded.id_to_token(end_of_text(loaded)) == expected


def test_a_store_ends_its_documents_with_that_token_and_remembers_it(tmp_path):
    prose = write_prose(tmp_path / "few.jsonl", count=20)
    folder = save_tokenizer(tmp_path, llama2_tokenizer(SPECIAL), config={"eos_token_id": 2})
    store = build(prose, tokenizer=str(folder), max_tokens=500)
    tokens = store.split("test").stream.tokens.tolist()
    assert tokens[-1] == 2 and {token for token in tokens if token <= 3} == {2}
    again = load_named(str(store.folder))  # as for `evaluate.py corpus=`
    assert end_of_text(again) == 2 and again.to_str() == (store.folder / "tokenizer.json").read_text()

    settings = CorpusSettings(path=str(prose), tokenizer=str(folder))
    key = store_key(settings)
    (folder / "config.json").write_text('{"eos_token_id": 3}')
    assert store_key(settings) != key

    older = llama2_tokenizer(SPECIAL[:2], ["</s>"], None)  # stores of format 2 took an ordinary token by its name
    again = load_named(str(save_tokenizer(tmp_path / "older", older, store={})))
    assert again.id_to_token(end_of_text(again)) == "</s>" and again.to_str() == older.to_str()

    (folder / "config.json").write_text("{")
    with pytest.raises(hrope.HropeError, match=r"config\.json should name the special tokens"):
        load_named(str(folder))


def test_there_is_a_start_token_only_where_the_tokenizer_adds_one(tmp_path):
    def found(template, **config):
        return start_token(str(save_tokenizer(tmp_path, llama2_tokenizer(template=template), tokenizer_config=config)))

    assert found("<s> $A") == found(None, bos_token="<s>", add_bos_token=True) == START
    assert found("<unk> $A") == 0
    assert found(None, bos_token="<s>") is found("$A </s>") is start_token("EleutherAI/pythia-70m") is None


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama", llama2_tokenizer(), max_position_embeddings=128)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_a_model_reads_its_start_token_and_the_results_stay_aligned_with_the_text(family, tmp_path):
    folder = save_model(tmp_path, family, llama2_tokenizer(), max_position_embeddings=40)
    model, text = hrope.load_pretrained(folder), "Snow fell.\n\nThe road was shut all day."
    tokens, coords = model.encode(text)
    assert model.decode(tokens) == text and model.decode(tokens[coords[:, 0] == 0]).strip() == "Snow fell."
    assert len(tokens) == model.context == 39  # the start token takes one of the positions

    whole = torch.tensor([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids])
    theirs = plain_model(folder, attn_implementation="eager")(whole, output_attentions=True)
    losses = functional.cross_entropy(theirs.logits[0, 1:-1], whole[0, 2:], reduction="none")
    torch.testing.assert_close(model.token_losses(tokens, coords), losses)
    torch.testing.assert_close(model.token_losses(tokens.expand(2, -1), coords.expand(2, -1, -1))[1], losses)
    attention = torch.cat(theirs.attentions)[:, :, 1:, 1:]
    torch.testing.assert_close(model.attention(tokens, coords), attention)
    torch.testing.assert_close(
        next(model.log_attention_by_layer(tokens, coords[None], 5))[0].exp(), attention[0, :, 5:]
    )
    logits = sum(model.scores(tokens, coords).values()) + torch.full((39, 39), -torch.inf).triu(1)
    torch.testing.assert_close(logits.softmax(dim=-1), attention / attention.sum(dim=-1, keepdim=True))


@torch.no_grad()
def test_a_sliding_window_hides_the_keys_that_it_hides_in_transformers(tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "num_key_value_heads": 2}
    folder = save_model(tmp_path, "qwen2", llama2_tokenizer(template=None), **sliding)
    model = hrope.load_pretrained(folder)
    tokens, coords = model.encode("The road was shut.")
    theirs = plain_model(folder, attn_implementation="eager")(tokens[None], output_attentions=True)
    assert theirs.attentions[0][0, :, -1, 0].all() and not theirs.attentions[1][0, :, -1, :-5].any()
    torch.testing.assert_close(model.attention(tokens, coords), torch.cat(theirs.attentions))
    *_, state = after_prefix(model.transformer, tokens[:9], coords[:9])(tokens[None, 9:], coords[None, 9:])
    torch.testing.assert_close(model.model.lm_head(model.model.model.norm(state)), theirs.logits[:, 9:])


@pytest.mark.parametrize("prefix_tokens", [0, 6])
@torch.no_grad()
def test_geometry_reads_the_start_token_and_one_space_before_a_phrase(prefix_tokens, llama):
    model = Pretrained(str(llama))
    prefix, phrases = Geometry(prefix="look: so it goes", prefix_tokens=prefix_tokens).texts(model)
    assert model.decode([START, *prefix, *phrases[0]]) == ("<s> look: The bak" if prefix else "<s> The bak")
    measurement = Displacements(axis="token", prefix=prefix, phrases=phrases[:2], pooling="last", grid=())
    moved = measurement.states(model)(torch.tensor([30.0]))[0, 1, 0]
    whole = torch.tensor([[START, *prefix, *phrases[0]]])
    positions = torch.arange(whole.shape[1])[None] + 30 * (torch.arange(whole.shape[1]) > len(prefix))
    options = {"attention_mask": torch.ones_like(whole), "position_ids": positions, "output_hidden_states": True}
    torch.testing.assert_close(moved, plain_model(llama)(whole, **options).hidden_states[1][0, -1])


def test_what_was_measured_without_the_start_token_is_not_reused(llama, monkeypatch):
    with_start = Pretrained(str(llama), context=64).fingerprint
    monkeypatch.setattr("hrope.model.pretrained.start_token", lambda _: None)
    assert Pretrained(str(llama), context=64).fingerprint != with_start


@pytest.mark.parametrize("normalizer", [normalizers.NFC(), normalizers.NFKC(), normalizers.NFD()])
def test_a_normalising_tokenizer_moves_no_paragraph(normalizer, llama, tmp_path):
    tokenizer = llama2_tokenizer()
    tokenizer.normalizer = normalizers.Sequence([normalizer, tokenizer.normalizer])
    model = Pretrained(str(save_tokenizer(shutil.copytree(llama, tmp_path / "model"), tokenizer)))
    parts = [normalize("NFD", "Tiếng Việt có nhiều dấu."), normalize("NFD", "눈이 왔다."), "A ﬁne ½ of Åse's.", "Done."]
    tokens, coords = model.encode("\n\n".join(parts))
    found = [model.decode(tokens[coords[:, 0] == index]).strip() for index in range(4)]
    assert found == [normalizer.normalize_str(part) for part in parts]
