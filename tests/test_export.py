"""hrope-export, judged by the real transformers and lm-evaluation-harness against the run that was exported."""

import inspect
import json
import random
import shutil
import sys
from itertools import pairwise
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from test_causality import encoder_of, random_texts, table
from test_encodings import MODELS
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hrope
from data_modules.build.tokenizer import train_bpe
from data_modules.settings import Layout
from data_modules.store.tokens import token_texts
from helpers import ROOT, as_text, made_up_documents, manifest, settings_of, write_lines, write_prose
from hrope.cli import folders
from hrope.core.errors import HropeError
from hrope.export.folder import export
from hrope.model.transformer import Transformer
from hrope.runs.structure import GrowingText
from tiny_models import llama2_tokenizer, save_model

TEXT = "Bane tiso kura. Melba neti!\n\nSoku rane.\n\nTiba kumel raso. Neba"
SHORT = "Kura bane.\n\nTiso"
OWN_CODE = """
import numpy as np
import torch
from hrope.encodings import Rope

class Tilted(Rope):
    axes = ("paragraph", "token")

    def __init__(self, shape, scale=1.0):
        super().__init__(shape)
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("slopes", scale * torch.rand(shape.heads, 1, 1), persistent=False)
        self.offset = torch.rand(())

    def logits(self, q, k, x, coords):
        back = (coords["paragraph"][:, :, None] - coords["paragraph"][:, None, :])[:, None]
        return super().logits(q, k, x, coords) + self.gain * self.slopes * (back + self.offset).cos()

def halved(request):
    return request.true["sentence"] // 2

def from_the_end(request):
    return request.true["paragraph"][-1] - request.true["paragraph"]
"""


@pytest.fixture(scope="module", autouse=True)
def offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        yield


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def exported(run, folder):
    export(run, folder)
    return load(folder), AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def sharpened(folder, **options):
    """A run whose weights are so large that a wrong coordinate shows, and whose greedy text has boundaries."""
    run, generator = hrope.load_run(folder, **options), torch.Generator().manual_seed(0)
    for weight in run.model.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator) * weight.requires_grad
    return run


@pytest.fixture(scope="module")
def pair(trained, tmp_path_factory):
    run, folder = sharpened(trained()), tmp_path_factory.mktemp("export") / "model"
    return run, *exported(run, folder)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def assert_same(run, model, tokenizer):
    """Logits, attention and loss are the run's under either padding, and so is the greedy text."""
    for side in ("right", "left"):
        batch = tokenizer([TEXT, SHORT], padding=True, padding_side=side, return_tensors="pt")
        output, losses = model(**batch, labels=batch.input_ids, output_attentions=True), []
        for row, text in enumerate((TEXT, SHORT)):
            (tokens, coords), real = run.encode(text), batch.attention_mask[row].bool()
            assert batch.input_ids[row, real].equal(tokens)
            close(output.logits[row, real], run.model(tokens[None], coords[None])[0])
            close(torch.stack(output.attentions)[:, row, :, real][..., real], run.attention(tokens, coords))
            assert not output.logits[row, ~real].any() and not output.attentions[0][row, :, :, ~real].any()
            losses.append(run.token_losses(tokens, coords))
        close(output.loss, torch.cat(losses).mean())
    written = model.generate(**batch, max_new_tokens=6, do_sample=False)[:, batch.input_ids.shape[1] :]
    for text, tokens in zip((TEXT, SHORT), written.tolist(), strict=True):
        tokens = tokenizer.encode(text) + [token for token in tokens if token != tokenizer.eos_token_id]
        assert "".join(run.token_texts(tokens)) == run.generate(text, 6, temperature=0)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=random_axial", "model.axes.paragraph.rule=resampled", "model.indexing=nested"],
        ["model=learned"],
        ["model=random_bipe"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_an_export_computes_what_its_run_does(overrides, trained, tmp_path):
    run = sharpened(trained(*overrides))
    assert_same(run, *exported(run, tmp_path / "model"))


@torch.no_grad()
def test_given_coords_hidden_states_and_a_saved_copy(pair, tmp_path):
    run, model, tokenizer = pair
    tokens, coords = run.encode(TEXT)
    merged = run.merge(coords, int(coords[:, 0].argmax()))
    output = model(tokens[None], coords=merged, output_hidden_states=True)
    close(output.logits, run.model(tokens[None], merged[None]))
    assert (output.logits - model(tokens[None]).logits).abs().max() > 0.01
    close(output.hidden_states[1], list(run.model.residual_stream(tokens[None], merged[None]))[1])
    for wrong, message in ({"coords": coords[1:]}, "paragraph, sentence, token"), ({"position_ids": tokens}, "from 0"):
        with pytest.raises(HropeError, match=message):
            model(tokens[None], **wrong)
    model.save_pretrained(tmp_path / "copy")
    assert_same(run, load(tmp_path / "copy"), tokenizer)
    half = load(tmp_path / "copy", dtype=torch.bfloat16)(tokens[None]).logits
    assert half.dtype == torch.bfloat16 and (half - model(tokens[None]).logits).abs().mean() < 0.1


def left_padded(tokenizer):
    return tokenizer([TEXT, SHORT], padding=True, padding_side="left", return_tensors="pt")


def assert_gradients(output):
    parts = [*output.hidden_states, *output.attentions]
    assert all(gradient[1].any() for gradient in torch.autograd.grad(output.logits[1, -1].max(), parts))


def test_one_pass_gives_all_outputs_and_a_hook_finds_each_token_in_its_column(pair):
    run, model, tokenizer = pair
    batch, seen = left_padded(tokenizer), []
    options = {"output_attentions": True, "output_hidden_states": True}
    before = model(**batch, **options)
    assert_gradients(before)

    def ablate(_block, _inputs, state):
        seen.append(state)
        return state.index_fill(1, torch.tensor(state.shape[1] - 2), 0)

    with model.decoder.blocks[0].register_forward_hook(ablate):
        after = model(**batch, **options)
    assert len(seen) == 1 and seen[0].equal(before.hidden_states[1]) and not after.hidden_states[1][:, -2].any()
    tokens, coords = run.encode(SHORT)
    with run.model.blocks[0].register_forward_hook(ablate):
        close(after.logits[1, -len(tokens) :], run.model(tokens[None], coords[None])[0])
        close(after.attentions[1][1, :, -len(tokens) :, -len(tokens) :], run.attention(tokens, coords)[1])
    assert (after.attentions[1] - before.attentions[1]).abs().max() > 0.01


@torch.no_grad()
def test_auto_model_and_plain_positions(pair):
    run, model, tokenizer = pair
    batch = left_padded(tokenizer)
    expected = model(**batch, output_attentions=True)
    base = AutoModel.from_pretrained(model.name_or_path, trust_remote_code=True, output_attentions=True)(**batch)
    close(base.last_hidden_state @ run.model.head.T, expected.logits)
    close(base.attentions, expected.attentions)
    counted = (batch.attention_mask.cumsum(1) - 1).masked_fill(batch.attention_mask == 0, 1)
    for positions in (counted, torch.arange(counted.shape[1])[None]):
        assert model(**batch, position_ids=positions).logits.equal(expected.logits)
    with pytest.raises(HropeError, match="pass coords"):
        model(**batch, position_ids=counted + 3)


class Counting(hrope.Encoding):
    """Every part counts the window's tokens, so any padding that reaches it shows."""

    def embed(self, coords):
        return torch.arange(coords["token"].shape[1]).sin()[None, :, None] * torch.arange(self.shape.width).cos()

    def bias(self, coords):
        index = torch.arange(coords["token"].shape[1])
        return (index[:, None] * index).sin()[None, None]

    def mask(self, coords):
        index = torch.arange(coords["token"].shape[1])
        return ((index % 3 > 0) | (index[:, None] == index))[None]


@pytest.mark.parametrize("choice", [*MODELS, f"encoding={__name__}.Counting", "model.mask_documents=true"])
@torch.no_grad()
def test_padding_anywhere_and_a_cache_change_no_logit_under_any_encoding(pair, choice, monkeypatch):
    _, model, _ = pair
    settings = settings_of("scale=tiny", choice).model
    torch.manual_seed(0)
    decoder = Transformer(settings, 100).eval()
    for weight in decoder.parameters():
        weight += 0.15 * torch.randn_like(weight)
    monkeypatch.setitem(model._modules, "decoder", decoder)
    monkeypatch.setattr(model, "settings", settings)
    tokens, real = torch.randint(100, (3, 20)), torch.ones(3, 20, dtype=torch.bool)
    real[1, :7] = real[2, 9:13] = real[2, -2:] = False
    sizes = torch.tensor([{"token": 1, "sentence": 3}.get(axis, 7) for axis in settings.axes])
    coords = ((real.cumsum(1) - 1)[..., None] // sizes).where(real[..., None], -5)

    first = model(tokens[:, :11], real[:, :11], coords=coords[:, :11], use_cache=True)
    parts, lengths = [first.logits], []
    decoder.embedding.register_forward_hook(lambda _, given, __: lengths.append(given[0].shape[1]))
    for start, stop in pairwise([11, 12, 15, 20]):
        step = model(tokens[:, start:stop], real[:, :stop], coords=coords[:, :stop], past_key_values=first[1])
        parts.append(step.logits)
    assert lengths == ([1, 3, 5] if decoder.allows_cache else [12, 15, 20])
    for found in (model(tokens, real, coords=coords).logits, torch.cat(parts, dim=1)):
        for row, own in enumerate(real):
            close(found[row, own], decoder(tokens[None, row, own], coords[None, row, own])[0])


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
def test_generation_runs_each_token_once_and_writes_what_whole_passes_do(pair, options):
    _, model, tokenizer = pair
    options, lengths = options | {"max_new_tokens": 12, "min_new_tokens": 12}, []
    expected = model.generate(**left_padded(tokenizer), **options, use_cache=False)
    with model.decoder.embedding.register_forward_hook(lambda _, given, __: lengths.append(given[0].shape[1])):
        assert model.generate(**left_padded(tokenizer), **options).equal(expected)
    assert lengths[1:] == [1] * 11
    if "num_beams" not in options:  # a second call goes on from the first one's cache
        batch = left_padded(tokenizer)
        begun = model.generate(**batch, max_new_tokens=5, min_new_tokens=5, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(batch.attention_mask, (0, 5), value=1)
        rest = {"attention_mask": mask, "max_new_tokens": 7, "min_new_tokens": 7}
        assert model.generate(begun.sequences, cache=begun[1], **rest).equal(expected)
    right_padded = tokenizer([TEXT, SHORT], padding=True, return_tensors="pt")
    assert model.generate(**right_padded, **options)[:, -12:].equal(expected[:, -12:])


def test_greedy_text_from_nothing_and_beyond_the_context(tmp_path):
    run = sharpened(next(ROOT.glob("tests/formats/3/finished/*")))
    model, tokenizer = exported(run, tmp_path / "model")
    assert tokenizer.decode(model.generate(max_new_tokens=9)[0, 1:]) == run.generate("", 9, temperature=0)
    prompt = as_text(made_up_documents(1)[0][:4])
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    assert tokens.shape[1] > run.context
    assert tokenizer.decode(model.generate(tokens, max_new_tokens=9)[0]) == run.generate(prompt, 9, temperature=0)
    start = tokens[:, : run.context - 4]  # the window begins to slide on the way
    assert model.generate(start, max_new_tokens=9).equal(model.generate(start, max_new_tokens=9, use_cache=False))


def test_packed_documents_get_the_coordinates_of_training(pair):
    run, model, _ = pair
    stream = run.corpus.split("validation").stream
    stop = int(stream.document_starts[2]) + 50
    assert np.array_equal(model.coords_of(stream.tokens[:stop]), run.labeller(stream, 0, stop, ()))


@torch.no_grad()
def test_no_logit_depends_on_a_later_token(pair):
    _, model, tokenizer = pair
    # An ideographic space takes three tokens, and only the last shows that no paragraph has begun.
    tokens = tokenizer(f"Bane.\n\n\u3000Tiso. “Ku.”\n\n{tokenizer.eos_token}Ra. Ne", return_tensors="pt").input_ids
    whole = model(tokens).logits
    for stop in range(1, tokens.shape[1]):
        close(model(tokens[:, :stop]).logits, whole[:, :stop])


@pytest.mark.parametrize("layout", get_args(Layout))
def test_boundaries_are_those_that_each_prefix_shows(layout):
    tokenizer, rng = train_bpe(random_texts(60), 300), random.Random(0)
    for rules in (3, 2):
        encoder = encoder_of(tokenizer, rules)
        tokens = tokenizer.encode("\n\n".join(rng.sample(random_texts(60), 3)) + "\nA\n```\nb\n```\n\nC. D").ids
        paragraphs, sentences = [0], [0]
        for at in range(1, len(tokens)):  # the quadratic way
            seen = encoder.structure_of(tokens[: at + 1], "".join(token_texts(tokenizer, tokens[: at + 1])), layout)
            paragraphs += [at] * int(seen.paragraph_starts[-1] > paragraphs[-1])
            sentences += [at] * int(paragraphs[-1] == at or seen.sentence_starts[-1] > sentences[-1])
        found = token_by_token(encoder, layout, [], tokens)
        assert (found.paragraph_starts.tolist(), found.sentence_starts.tolist()) == (paragraphs, sentences)


def test_sections_are_counted_and_a_longer_text_is_not_reread(monkeypatch):
    text = "# A\n\n## B\n\nOne. Two.\n\nC\n---\n\nThree.\n\n- a\n- b\n\n# D\n\nFour.\n\n"
    encoder, read, work = encoder_of(train_bpe([text] * 3, 270)), [], []
    segment = encoder.structure_of
    monkeypatch.setattr(encoder, "structure_of", lambda ids, *rest: read.append(len(ids)) or segment(ids, *rest))
    for numbers in (range(10, 12), range(20, 28)):
        whole = encoder.encode_text("".join(text.replace("\n\n", f"\n\nN{n}.\n\n", 1) for n in numbers), "markdown")
        assert np.array_equal(
            table(token_by_token(encoder, "markdown", ["section"], whole.tokens.tolist())), table(whole)
        )
        work.append(max(read))
    assert whole.labels["section"][-1] > 8 and work[1] < 1.5 * work[0] < len(whole) / 4


def test_a_graft_needs_neither_its_base_nor_its_path(trained, tmp_path):
    base = save_model(tmp_path / "private/base", "llama", llama2_tokenizer(), eos_token_id=2, tie_word_embeddings=True)
    run = sharpened(trained(f"graft={base}", f"corpus.path={write_prose(tmp_path / 'few.jsonl', count=20)}"))
    export(run, tmp_path / "model")
    shutil.rmtree(base)
    assert run.model.start_token is not None and len(run.model.head) > run.model.vocab_size
    load(tmp_path / "model").save_pretrained(tmp_path / "copy")
    model, tokenizer = (
        load(tmp_path / "copy"),
        AutoTokenizer.from_pretrained(tmp_path / "model", trust_remote_code=True),
    )
    assert_same(run, model, tokenizer)
    assert_gradients(model(**left_padded(tokenizer), output_attentions=True, output_hidden_states=True))
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in tmp_path.glob("[mc]*/*"))


def test_a_users_code_needs_consent_and_travels_with_the_model(trained, tmp_path, monkeypatch):
    (source := tmp_path / "export_ideas.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    rule = "model.axes.{}.rule={{_target_:export_ideas.{}}}".format
    folder = trained("encoding=export_ideas.Tilted", "+model.encoding.scale=3", rule("paragraph", "halved"))
    with pytest.raises(HropeError, match="allow_code=true"):
        folders.export.__wrapped__([str(folder), str(tmp_path / "model")])
    folders.export.__wrapped__([str(folder), str(tmp_path / "model"), "allow_code=true"])
    run = hrope.load_run(folder, allow_code=True)
    peeking, _ = exported(hrope.load_run(trained(rule("paragraph", "from_the_end")), allow_code=True), tmp_path / "p")
    with pytest.raises(HropeError, match="looks ahead"):
        peeking(run.encode(TEXT)[0][None])
    source.unlink()
    del sys.modules["export_ideas"]
    load(tmp_path / "model").save_pretrained(tmp_path / "copy")
    assert_same(run, load(tmp_path / "copy"), AutoTokenizer.from_pretrained(tmp_path / "model", trust_remote_code=True))


def test_the_folder_holds_no_text_or_path_and_the_card_has_the_loss(pair, prose, tmp_path):
    run, model, _ = pair
    content = b"".join(file.read_bytes() for file in Path(model.name_or_path).iterdir())
    assert not any(str(path).encode() in content for path in (prose.parent, run.folder.parent, prose.name))
    card = Path(model.name_or_path, "README.md").read_text()
    assert f"{manifest(run.folder)['last_validation_loss']:.4f} nats" in card and "optim.lr: 0.005" in card

    old = hrope.load_run(next(ROOT.glob("tests/formats/2/finished/*")))
    words = json.loads((old.folder / "corpus/punkt.json").read_text())["orthography"].keys()
    words -= {token.lstrip("Ġ") for token in old.tokenizer.get_vocab()}
    assert_same(old, *exported(old, tmp_path / "old"))
    content = "".join(file.read_text() for file in (tmp_path / "old").glob("*.json"))
    assert len(words) > 50 and not [word for word in words if len(word) > 5 and word in content]


def test_only_an_unchanged_export_is_replaced_and_a_failure_leaves_it(pair, tmp_path, monkeypatch):
    run, out = pair[0], tmp_path / "model"
    out.mkdir()
    export(run, out)
    export(run.at(0), out)
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    assert b"0 of 4 steps" in before["README.md"]
    with monkeypatch.context() as patch, pytest.raises(HropeError, match="disk space"):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        export(run, out)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before and list(tmp_path.iterdir()) == [out]
    for name in ("notes.txt", "README.md"):
        (out / name).write_text("mine")
        with pytest.raises(HropeError, match=name):
            export(run, out)
        assert (out / name).read_text() == "mine"


def test_what_cannot_be_exported_or_derived_says_why(trained, tmp_path, monkeypatch):
    with pytest.raises(HropeError, match="task=count"):
        folders.export.__wrapped__([str(next(ROOT.glob("tests/formats/3/task/*"))), str(tmp_path / "task")])
    few = write_prose(tmp_path / "few.jsonl", count=20)
    run = hrope.load_run(trained("corpus.separators=drop", f"corpus.path={few}"))
    (model, _), (tokens, coords) = exported(run, tmp_path / "dropped"), run.encode(TEXT)
    close(model(tokens[None], coords=coords).logits, run.model(tokens[None], coords[None]))
    with pytest.raises(HropeError, match="separators=drop"):
        model(tokens[None])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(HropeError, match="`pretrained` extra"):
        folders.export.__wrapped__([str(run.folder), str(tmp_path / "none")])


def test_the_evaluation_harness_gets_our_log_likelihoods(pair, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    run, model, _ = pair
    rows = [{"text": text, "endings": [" kura.\n\nBane", " tiso. Ne"], "label": 0} for text in (TEXT, SHORT)]
    data = {"data_files": {"test": str(write_lines(tmp_path / "rows.jsonl", rows))}, "cache_dir": str(tmp_path)}
    task = {"task": "endings", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": "endings"}
    task |= {"doc_to_target": "label", "target_delimiter": "", "metric_list": [{"metric": "acc"}]}
    writing = task | {
        "task": "writing",
        "output_type": "generate_until",
        "doc_to_choice": None,
        "doc_to_target": "text",
    }
    writing |= {"generation_kwargs": {"until": ["never"]}, "metric_list": [{"metric": "exact_match"}]}
    assert "--gen_kwargs max_gen_toks=64" in Path(model.name_or_path, "README.md").read_text()
    results = lm_eval.simple_evaluate(
        "hf",
        {"pretrained": model.name_or_path, "trust_remote_code": True},
        tasks=[task, writing],
        gen_kwargs="max_gen_toks=5",
        task_manager=TaskManager(include_defaults=False),
        batch_size=4,
        device="cpu",
        bootstrap_iters=0,
    )
    for sample in results["samples"]["writing"]:
        text = sample["doc"]["text"]
        assert text + sample["filtered_resps"][0] == run.generate(text, 5, temperature=0)
    samples = results["samples"]["endings"]
    assert len(samples) == 2
    for sample in samples:
        for (text, ending), (found, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            losses = run.token_losses(*run.encode(text + ending))[len(run.encode(text)[0]) - 1 :]
            assert found == pytest.approx(-losses.sum().item(), abs=1e-3)


def token_by_token(encoder, layout, axes, tokens):
    text = GrowingText(encoder, layout, axes, end_of_text=0)
    for token in tokens:
        text.append(token)
    return text.stream


class Phases(hrope.Encoding):
    def __init__(self, shape):
        super().__init__(shape)
        self.register_buffer("turn", torch.polar(torch.ones(512), 0.3 * torch.arange(512.0)), persistent=False)

    def bias(self, coords):
        turn = self.turn[coords["token"]][:, None]
        return 3 * (turn[..., :, None] * turn[..., None, :].conj()).real


def test_a_complex_buffer_keeps_its_imaginary_part(cli, tiny, tmp_path):
    (tmp_path / "phases.py").write_text("import hrope, torch\n" + inspect.getsource(Phases))
    cli("train", *tiny, "encoding=phases.Phases").succeeded()
    run = sharpened(cli.runs()[0], allow_code=True)  # from its own copy, since this process cannot import the file
    assert_same(run, *exported(run, tmp_path / "out"))
    assert load(tmp_path / "out", dtype=torch.bfloat16).decoder.encoding().turn.is_complex()


def test_with_label_smoothing_transformers_trainer_scores_the_next_token(pair, tmp_path):
    _, model, tokenizer = pair
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    trainer = Trainer(model, TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to=[]))
    expected = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], label_smoothing=0.1)
    close(trainer.compute_loss(model, {"input_ids": tokens, "labels": tokens}), expected)


def test_an_export_of_a_released_version_gives_its_runs_logits():
    expected = json.loads((ROOT / "tests/formats/3/expected.json").read_text())
    tokens, coords = (torch.tensor([expected[key]]) for key in ("tokens", "coords"))
    close(
        load(ROOT / "tests/formats/3/export")(tokens, coords=coords).logits[0, -1, :8], torch.tensor(expected["logits"])
    )
