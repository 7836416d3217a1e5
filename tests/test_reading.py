"""The calls for notebooks: scores, edits, generation and the plot."""

import re

import pytest
import torch

import hrope
from helpers import as_text, made_up_documents
from tiny_models import llama2_tokenizer, save_tokenizer

TEXT = "Bane tiso kura. Nene baba ra. Kuku so.\n\nMelso tiba. Rane ku so.\n\nBaba nene."


def masked_softmax(scores):
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(dim=-1)


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("hierarchical", ["paragraph", "sentence", "token"]),
        ("partial_rope", ["token", "unrotated"]),
        ("sentence_axial", ["sentence", "token", "unrotated"]),
        ("alibi", ["token", "unrotated"]),
        ("learned", ["unrotated"]),
    ],
)
def test_the_parts_of_a_score_sum_to_the_logit_that_training_uses(sharp, monkeypatch, model, names):
    run, logits = hrope.load_run(sharp(f"model={model}")), []
    (tokens, coords), attend = run.encode(TEXT), torch.nn.functional.scaled_dot_product_attention

    def watch(queries, keys, values, mask=None, **options):
        logits.append((queries @ keys.mT / queries.shape[-1] ** 0.5 + (0 if mask is None else mask)).detach().tril())
        return attend(queries, keys, values, mask, **options)

    monkeypatch.setattr("hrope.model.attention._TINY_WINDOW", 0)  # so short a text would skip the fused kernel
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watch)
    run.model(tokens[None], coords[None])
    parts = run.scores(tokens, coords)
    assert sorted(parts) == names and all(part.abs().max() > 0.1 for part in parts.values())
    torch.testing.assert_close(sum(parts.values()).tril(), torch.cat(logits), atol=1e-5, rtol=0)


@pytest.mark.parametrize("axis", ["paragraph", "sentence"])
def test_in_the_first_layer_an_edit_changes_only_its_own_axiss_part(sharp, axis):
    run = hrope.load_run(sharp())
    tokens, coords = run.encode(TEXT)
    at = int((coords[:, run.axes.index(axis)] == 1).nonzero()[0])
    before, after = run.scores(tokens, coords), run.scores(tokens, run.merge(coords, at, axis=axis))
    assert [name for name in before if not torch.allclose(before[name][0], after[name][0], atol=1e-5)] == [axis]


def test_merge_then_split_restores_the_coordinates_and_a_sentence_edit_stays_in_its_paragraph(trained):
    run = hrope.load_run(trained("model.indexing=nested"))
    coords = run.encode(TEXT)[1]
    original = coords.clone()
    for column, axis in enumerate(("paragraph", "sentence")):
        for at in (coords[:, column].diff() > 0).nonzero().flatten() + 1:
            merged = run.merge(coords, at, axis=axis)
            assert merged[at, column] == merged[at - 1, column] and run.split(merged, at, axis=axis).equal(original)
            if axis == "sentence":
                assert merged[coords[:, 0] > coords[at, 0]].equal(coords[coords[:, 0] > coords[at, 0]])
    coords = run.encode("Bane tiso kura\n\nMelso tiba.")[1]  # its sentence index goes from 0 to 0
    assert run.split(coords, 1, axis="sentence")[-1, 1] == 0 and run.split(coords, 1)[-1, 0] == 2


def test_an_edit_that_cannot_be_made_says_why(trained):
    run, flat = hrope.load_run(trained("model.indexing=nested")), hrope.load_run(trained("model=rope"))
    coords = run.encode(TEXT)[1]
    first = int((coords[:, 0] == 0).sum())
    for call, message in (
        (lambda: run.merge(coords, 1), f"The tokens that have one: {first}, "),
        (lambda: run.split(coords, first), "already a boundary"),
        (lambda: run.split(coords, 0), "from 1 to"),
        (lambda: run.merge(coords, first, axis="sentence"), "begins again"),
        (lambda: run.merge(coords, first, axis="token"), "Choices: paragraph, sentence"),
        (lambda: flat.merge(coords, first), "no paragraph boundaries"),
        (lambda: run.encode(TEXT, layout="line"), "lines"),
        (lambda: run.encode(" \n"), "no text"),
        (lambda: run.generate("A", temperature=-1), "negative"),
        (lambda: hrope.plot_attention(run, *run.encode(TEXT), layer=2), "has 0 to 1"),
        (lambda: hrope.load_run("EleutherAI/pythia-70m"), "load_pretrained"),
    ):
        with pytest.raises(hrope.HropeError, match=message):
            call()


def test_encode_keeps_trailing_whitespace_and_takes_a_layout_and_decode_a_single_token(trained):
    run = hrope.load_run(trained())
    for ending in ("", " ", "\n", "\n\n", "\n    "):
        assert run.decode(run.encode("Bane tiso." + ending)[0]) == "Bane tiso." + ending
    assert [run.encode("Bane.\nTiso.", layout)[1][-1, 0] for layout in (None, "lines")] == [0, 1]
    tokens = run.encode(TEXT)[0]
    assert "".join(map(run.decode, tokens)) == "".join(map(run.decode, tokens.tolist())) == TEXT


@pytest.mark.parametrize("model", ["hierarchical", "random_axial", "learned"])
def test_greedy_generation_equals_the_plain_model_fed_the_coordinates_of_its_text(trained, model):
    run = hrope.load_run(trained(f"model={model}", "recipe=fast", "steps=60", "model.context=32"))
    prompt = "Bane tiso kura.\n\nMelso"
    tokens = run.encode(prompt)[0]
    for _ in range(30):
        stream = run.structure_of(tokens)
        window = run.window(stream, "text", max(0, len(tokens) - 32), len(tokens))
        tokens = torch.cat((tokens, run.model(window.tokens[None], window.coords[None])[0, -1:].argmax(dim=-1)))
    assert len(tokens) > 32 and run.generate(prompt, 30, temperature=0) == run.decode(tokens)


def dictate(run, script, monkeypatch):
    """Make the model write these tokens. The returned list gains the coordinates that it is fed at each step."""
    fed = []

    def logits(_, given, own, use_cache):
        fed.append(own)
        return (torch.arange(run.model.vocab_size) == script[len(fed) - 1]).float()

    monkeypatch.setattr("hrope.model.capture.NextToken.logits", logits)
    return fed


@pytest.mark.parametrize("separators", ["keep", "drop"])
def test_new_sentences_and_paragraphs_get_the_coordinates_that_encode_gives_them(trained, monkeypatch, separators):
    run = hrope.load_run(trained(f"corpus.separators={separators}"))
    prompt, rest = "Bane é好.\n\nKura", " nene. 好 baba. É so? é." + "\n\nMelso tiba. Rane ku." * (separators == "keep")
    (tokens, coords), start = run.encode(prompt + rest), len(run.encode(prompt)[0])
    script = [*tokens[start:], run.corpus.split("test").stream.tokens[-1]]
    fed = dictate(run, script, monkeypatch)
    assert run.generate(prompt, 100, temperature=0) == prompt + rest and len(fed) == len(script)
    assert len(fed[-1]) == len(coords) and coords[-1, 0] == 1 + (separators == "keep")
    assert all(own.equal(coords[: len(own)]) for own in fed)


def test_a_boundary_that_shows_late_changes_no_coordinate_that_was_fed(trained, monkeypatch):
    run, rest = hrope.load_run(trained()), "\n```\nbaba\n```\nKura."
    fed = dictate(run, [*run.tokenise(rest), 0], monkeypatch)
    assert run.generate("Bane tiso", 100, temperature=0, layout="markdown") == "Bane tiso" + rest
    assert all(own.equal(fed[-1][: len(own)]) for own in fed) and fed[-1][-1, :2].tolist() == [2, 4]


@pytest.mark.parametrize("prompt", ["", " \n"])
def test_an_empty_prompt_starts_a_document_after_an_end_of_text_token(trained, monkeypatch, prompt):
    run = hrope.load_run(trained())
    packed = run.corpus.split("test").stream
    start = packed.document_starts[1]
    window = run.window(packed, "text", start - 1, start + 40)
    first = run.model(window.tokens[None, :1], window.coords[None, :1])[0, 0].argmax()
    assert run.generate(prompt, 1, temperature=0) == prompt + run.decode(first[first != window.tokens[0]])
    fed = dictate(run, [*window.tokens[1:], window.tokens[0]], monkeypatch)
    assert run.generate(prompt, 100, temperature=0) == prompt + run.decode(window.tokens[1:])
    assert fed[-1][1:].equal(window.coords[1:] - window.coords[0])
    dictate(run, [*run.tokenise("\n\nBane."), window.tokens[0]], monkeypatch)
    assert run.generate(prompt, temperature=0) == prompt + "\n\nBane."


def test_a_stray_byte_under_byte_fallback_is_written_and_changes_no_earlier_text(trained, monkeypatch, tmp_path):
    run = hrope.load_run(trained(f"corpus.tokenizer={save_tokenizer(tmp_path, llama2_tokenizer())}"))
    script = map(run.tokenizer.token_to_id, ["<0xC3>", "<0xA9>", "<0x80>", "a", "<0x0A>", "<0x0A>", "b", "</s>"])
    fed = dictate(run, list(script), monkeypatch)
    assert run.generate("ñ", temperature=0) == "ñé\ufffda\n\nb" and fed[-1][-2:, 0].tolist() == [0, 1]


def test_the_structure_of_given_tokens_is_that_of_the_corpus(trained):
    for run, text in (
        (hrope.load_run(trained()), as_text(made_up_documents(1)[0])),
        (
            hrope.load_run(trained("corpus.layout=python")),
            "import os\n\n\ndef f(a,\n      b):\n    # é\n    return a\n",
        ),
    ):
        stream = run.read(text)
        found = run.structure_of(torch.tensor(stream.tokens))
        assert found.sentence_starts.tolist() == stream.sentence_starts.tolist()
        assert found.paragraph_starts.tolist() == stream.paragraph_starts.tolist() != [0]


def test_a_sample_follows_its_seed_and_the_models_probabilities_and_keeps_the_prompt(sharp):
    run, prompt = hrope.load_run(sharp()), "  Bane\ntiso "
    texts = [run.generate(prompt, 5, seed=seed) for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2] and all(text.startswith(prompt) for text in texts)
    tokens, coords = run.encode(prompt)
    chance, token = (run.model(tokens[None], coords[None])[0, -1].detach() / 0.2).softmax(dim=0).max(dim=0)
    drawn = [run.generate(prompt, 1, 0.2, seed) == prompt + run.decode(token) for seed in range(200)]
    assert 0.15 < chance < 0.9 and sum(drawn) / 200 == pytest.approx(chance.item(), abs=0.1)


@pytest.mark.parametrize("model", ["hierarchical", "rope"])
def test_the_plot_shows_the_chosen_head_and_its_shares_by_paragraph(sharp, model, tmp_path):
    run = hrope.load_run(sharp(f"model={model}"))
    tokens, coords = run.encode("Bane $a_$ tiso.\n\nMelso tiba.")
    figure, attention = hrope.plot_attention(run, tokens, coords, 1, 0), run.attention(tokens, coords)[1, 0]
    by_token, by_paragraph = (torch.tensor(ax.images[0].get_array().filled(0)) for ax in figure.axes[:2])
    first = max(at for at, token in enumerate(tokens, 1) if "\n" in run.decode(token))
    back = attention[first:, :first].sum() / (len(tokens) - first)
    torch.testing.assert_close(by_token, attention)
    torch.testing.assert_close(by_paragraph, torch.tensor([[1, 0], [back, 1 - back]]))
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_pretrained_model_is_read_and_plotted():
    model = hrope.load_pretrained("EleutherAI/pythia-70m")
    tokens, coords = model.encode(text := "One cat. Two dogs,\nand é.\n\nThree birds. ")
    assert model.decode(tokens) == text and coords[-1].tolist() == [1, 0, len(tokens) - 1]
    parts = model.scores(tokens, coords)
    torch.testing.assert_close(masked_softmax(sum(parts.values())), model.attention(tokens, coords), atol=0.02, rtol=0)
    moved = model.scores(tokens, coords * 2)
    assert [name for name in parts if parts[name][0].equal(moved[name][0])] == ["unrotated"]
    assert hrope.plot_attention(model, tokens, coords).axes[1].images[0].get_array().shape == (2, 2)
    with pytest.raises(hrope.HropeError, match=re.escape("fed no segments")):
        model.merge(coords, 3)
