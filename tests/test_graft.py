"""New planes on a pretrained model, against transformers' own model."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import transformers
from huggingface_hub import constants as hub
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import hrope
from benchmarks.gpu_check import largest_difference
from helpers import FEW, build, callbacks, manifest, metrics, settings_of, stop_at, values, weights, write_prose
from hrope.core.errors import HropeError
from hrope.evaluation.cost import base_weights, flops_per_token, parameter_count
from hrope.explorer.views import ForwardPass
from hrope.model.base_models import fetch_weights, with_base
from hrope.model.capture import KVCache, after_prefix
from hrope.training.job import train
from mock_gpu import mock_gpu
from tiny_models import ROPE, START, llama2_tokenizer, plain_model, save_model

FAMILIES = {
    "llama": {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "rope_parameters": ROPE | {"rope_type": "linear", "factor": 4.0},
    },
    "qwen2": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "gpt_neox": {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}, "hidden_dropout": 0.5},
}
ANALYSES = {name: {} for name in ("loss", "interventions", "substitution", "heads")} | {
    "well": {"min_pairs": 5, "min_documents": 2},
    "dose": {"displacements": 3},
    "shuffle": {"permutations": 1},
}


@pytest.fixture(scope="session")
def base(prose, tmp_path_factory):
    """The folder of a small model of that family, with random weights."""
    root = tmp_path_factory.mktemp("bases")

    def make(family="qwen2", name=None, **changes):
        folder = root / (name or family)
        if not folder.exists():
            save_model(folder, family, build(prose).encoder.tokenizer, **FAMILIES.get(family, {}) | changes)
        return folder

    return make


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    """A short corpus, for the tests that build a store with a tokenizer of their own."""
    return write_prose(tmp_path_factory.mktemp("few") / "few.jsonl", count=20)


def first_window(run):
    window = next(window for window in run.windows() if window.coords[:, 0].max() > 1)
    return window.tokens[None], window.coords[None]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_it_starts_as_the_base_and_after_training_is_relative_and_causal(family, base, trained):
    with torch.enable_grad():
        folder = trained(f"graft={base(family)}", "model.graft.planes.sentence=2", "optim.lr=0.05")
    start, run = hrope.load_run(folder, checkpoint=0), hrope.load_run(folder)
    tokens, coords = first_window(run)
    expected = plain_model(base(family))(tokens).logits.log_softmax(-1)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        torch.testing.assert_close(start.model.train()(tokens, coords).log_softmax(-1), expected, atol=2e-5, rtol=0)

    logits = run.model(tokens, coords)
    torch.testing.assert_close(run.model(tokens, coords + torch.tensor([1000, 0, 0])), logits, atol=1e-4, rtol=0)
    for column in (0, 1):
        edited = coords.clone()
        edited[:, 40:, column] += 2
        change = (run.model(tokens, edited) - logits).abs().amax(dim=(0, 2))
        assert change[:40].max() == 0 and change[40:].max() > 0.01
    other = torch.cat((tokens[:, :40], tokens[:, 40:].flip(1)), dim=1)
    assert torch.equal(run.model(other, coords)[:, :40], logits[:, :40])

    assert set(weights(folder)) == {
        f"blocks.{n}.{part}.{kind}" for n in (0, 1) for part in ("queries", "keys") for kind in ("weight", "bias")
    }
    assert manifest(folder)["parameters"] == parameter_count(run.settings.model, 0)
    assert torch.load(folder / "resume.pt")["state_dict"].keys() == {f"model.{name}" for name in weights(folder)}


@torch.no_grad()
def test_the_new_planes_add_a_rotated_term_to_the_bases_own_score(base, trained):
    with torch.enable_grad():
        run = hrope.load_run(trained(f"graft={base('llama')}", "model.graft.planes.sentence=2", "optim.lr=0.05"))
    (tokens,), (coords,) = first_window(run)
    plain, layer = plain_model(base("llama")), run.model.blocks[0]
    plain.set_attn_implementation("eager")
    x = plain.model.layers[0].input_layernorm(plain.model.embed_tokens(tokens))
    q, k = (torch.view_as_complex(part(x).view(-1, 4, 10, 2)) for part in (layer.queries, layer.keys))
    angles = torch.cat([coords[:, [axis]] * 100.0 ** (-torch.arange(n) / n) for axis, n in ((0, 8), (1, 2))], dim=1)
    turn = (1j * (angles[:, None] - angles)).exp()
    added = torch.einsum("ihp,jhp,ijp->hij", q, k.conj(), turn).real / 16**0.5
    expected = (plain(tokens[None], output_attentions=True).attentions[0][0].log() + added).softmax(-1)
    parts = run.scores(tokens, coords)
    assert added.abs().max() > 0.5
    torch.testing.assert_close(run.attention(tokens, coords)[0], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close((parts["paragraph"] + parts["sentence"])[0], added, atol=1e-4, rtol=0)
    # The explorer's pass forms the weights itself, where training leaves that to the fused kernel.
    losses = functional.cross_entropy(run.model(tokens[None], coords[None])[0, :-1], tokens[1:], reduction="none")
    torch.testing.assert_close(ForwardPass(run, tokens, coords, coords[:, 0], True).losses, losses, atol=1e-4, rtol=0)
    assert run.generate("Bane tiso.", max_tokens=3).startswith("Bane tiso.")


def test_a_graft_reads_its_bases_start_token_in_every_path(trained, few, tmp_path):
    folder = save_model(tmp_path, "llama", llama2_tokenizer(), eos_token_id=2)
    graft = f"graft={folder}", f"corpus.path={few}", "optim.lr=0.05"
    run, without = hrope.load_run(trained(*graft)), hrope.load_run(trained(*graft, "model.graft.start_token=null"), 0)
    assert manifest(run.folder)["config"]["model"]["graft"]["start_token"] == START and without.folder != run.folder
    tokens, coords = run.encode("Snow fell.\n\nThe road was shut.\n\nWe stayed in.")
    plain, close = (
        plain_model(folder, attn_implementation="eager"),
        partial(torch.testing.assert_close, atol=1e-4, rtol=0),
    )
    with torch.no_grad():
        theirs = plain(functional.pad(tokens, (1, 0), value=START)[None], output_attentions=True)
        close(run.at(0).model(tokens[None], coords[None]), theirs.logits[:, 1:])
        close(run.at(0).attention(tokens, coords), torch.cat(theirs.attentions)[:, :, 1:, 1:])
        close(without.model(tokens[None], coords[None]), plain(tokens[None]).logits)
        hidden = run.model.hidden(tokens[None], coords[None])[0]

    # After training, the paths that form the weights or use the KV cache agree with the fused one.
    losses = functional.cross_entropy(hidden[:-1] @ run.model.head.T, tokens[1:], reduction="none")
    explored, attention = ForwardPass(run, tokens, coords, coords[:, 0], False), run.attention(tokens, coords)
    close(explored.losses, losses)
    close(explored.log_rows(range(20, 21), (1, 2))[0].exp(), attention[1, 2, 20, :21])
    list(run.log_attention_by_layer(tokens, coords[None], 0, cache := KVCache()))
    at = int((coords[:, 0] == 0).sum())
    merged = run.merge(coords, at)
    edited = torch.cat([layer.exp() for layer in run.log_attention_by_layer(tokens, merged[None], at, cache)])
    close(edited, run.attention(tokens, merged)[:, :, at:])
    assert (edited - attention[:, :, at:]).abs().max() > 0.01
    for length in (0, 5):
        *_, state = after_prefix(run.transformer, tokens[:length], coords[:length])(
            tokens[None, length:], coords[None, length:]
        )
        close(run.model.final_norm(state[0]), hidden[length:])


def test_a_hub_model_is_pinned_to_its_commit_and_starts_as_it_was(few):
    name = "EleutherAI/pythia-70m"
    corpus = "corpus=text", f"corpus.path={few}"
    module, data = hrope.build(f"graft={name}", *corpus, "scale=tiny", "model.context=48", "batch_size=2")
    assert len(module.model.settings.graft.revision) == 40
    assert "start_token" not in module.model.settings.graft.model_dump(exclude_defaults=True)  # nor in its identity
    tokens, coords, _ = data.training[0]
    with torch.no_grad():
        ours = module(tokens, coords).log_softmax(-1)
        plain = plain_model(name)
        theirs = plain(tokens).logits.log_softmax(-1)
        exact = plain.double()(tokens).logits.log_softmax(-1)
    # The logits of this model are huge, and get rounded.
    assert (ours - exact).abs().mean() < 2 * (theirs - exact).abs().mean() < 0.02


def test_after_fetching_a_hub_model_loads_without_a_network(services, few, tmp_path, monkeypatch):
    folder = services.repos / "maker/sharded"
    save_model(folder, "llama", llama2_tokenizer(("<unk>", "<s>", "<stop>")), shard_size="60KB")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<stop>"}')
    (folder / "pytorch_model.bin").write_text("The same weights in another format.")
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(hub, "HUGGINGFACE_CO_URL_TEMPLATE", services.url + "/{repo_id}/resolve/{revision}/{filename}")
    graft = with_base(settings_of("graft=maker/sharded")).model.graft
    fetch_weights(graft)
    assert not any(path.endswith(".bin") for path in services.hub_requests) and len(list(folder.glob("model-*"))) > 1

    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    module, data = hrope.build("graft=maker/sharded", "corpus=text", f"corpus.path={few}", "scale=tiny")
    assert (
        torch.equal(module.model.head, plain_model(folder).lm_head.weight)
        and data.store.split("train").stream.tokens[-1] == 2
    )
    next(tmp_path.glob("downloads/*/snapshots/*/model-00002*")).unlink()
    with pytest.raises(HropeError, match="not reachable, so a weights file of maker/sharded"):
        fetch_weights(graft)


def test_a_cast_keeps_every_frequency_and_the_kernel_gets_values_as_wide_as_the_keys(base, trained, monkeypatch):
    run = hrope.load_run(trained(f"graft={base('llama')}", "model.graft.planes.sentence=2", "optim.lr=0.05"))
    widths, kernel = [], functional.scaled_dot_product_attention

    def recording_kernel(*arguments, **options):
        widths.append([part.shape[-1] for part in arguments[:3]])
        return kernel(*arguments, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", recording_kernel)
    monkeypatch.setattr("hrope.model.attention._KEY_BLOCK", 0)  # as in a long window, or on a GPU
    tokens, coords = first_window(run)
    *_, continued = after_prefix(run.transformer, tokens[0, :9], coords[0, :9])(
        tokens[:, 9:], coords[:, 9:]
    )  # as in `geometry`
    hidden = run.model.hidden(tokens, coords)
    torch.testing.assert_close(run.model.final_norm(continued), hidden[:, 9:], atol=1e-4, rtol=0)
    assert widths == [[36, 36, 36]] * 2

    exact = {axis: frequencies.clone() for axis, frequencies in run.frequencies().items()}
    torch.nn.Sequential(run.model).half().bfloat16()
    torch.testing.assert_close(run.frequencies(), exact, atol=0, rtol=0)
    assert (run.model.hidden(tokens, coords) - hidden).norm() < 0.1 * hidden.norm()


def test_the_arms_are_matched_and_the_analyses_agree_on_both_gpus(base, trained, tiny, tmp_path):
    graft = f"graft={base()}", "optim.lr=0.02", "model.context=128"
    folders = [trained(*graft, f"model={name}") for name in ("hierarchical", "random_axial", "sentence_axial")]

    def analyses(device):
        copies = [
            shutil.copytree(folder, tmp_path / device / folder.name)
            for folder in folders[: 3 if device == "cpu" else 1]
        ]
        return hrope.analyze(copies, ANALYSES, device=device, **FEW | {"max_documents": 4})

    table = analyses("cpu")
    assert set(table.dropna(subset="value")["analysis"]) == set(ANALYSES)
    assert table.query("quantity == 'gap_within'")["status"].tolist() == ["not_applicable"] * 2
    assert not table["note"].str.contains("not matched").any()
    assert set(table.query("model == 'sentence_axial' and analysis == 'interventions'")["status"]) == {"not_applicable"}
    untrained = hrope.analyze(folders, "well", checkpoint=0, min_documents=2, **FEW)
    assert values(untrained, "gap_true") == pytest.approx([0, 0], abs=1e-6) != values(table, "gap_true")

    expected = table.query("model == 'hierarchical' and control == ''").reset_index(drop=True)
    for kind in ("cuda", "mps"):
        with mock_gpu(kind) as gpu:
            settings = settings_of(*tiny, *graft, "probe_documents=2", f"run_root={tmp_path}/trained on {kind}")
            folder = Path(train(settings).detail)
            assert largest_difference(analyses(kind), expected) < 1e-3 and gpu.operations
        np.testing.assert_allclose(metrics(folder)["train_loss"], metrics(folders[0])["train_loss"], atol=0.02)


@pytest.mark.parametrize("more", [[], ["model.graft.train_base=true", "activation_checkpointing=true"]])
def test_it_resumes_to_the_same_bits_and_two_processes_match_one(more, base, cli, tiny, trained, tmp_path):
    graft = f"graft={base()}", "model=periodic_axial", "model.context=64", *more
    settings = settings_of(*tiny, *graft, f"run_root={tmp_path}/stopped", callbacks(stop_at(2)))
    assert train(settings).exit_code == 143
    whole = weights(trained(*graft))
    torch.testing.assert_close(weights(Path(train(settings).detail)), whole, atol=0, rtol=0)
    if more:
        assert not torch.equal(whole["embedding.weight"], plain_model(base()).model.embed_tokens.weight)
    else:
        cli("train", *tiny, *graft, "trainer.devices=2").succeeded()
        torch.testing.assert_close(weights(*cli.runs()), whole, atol=1e-4, rtol=0)
        assert cli.runs()[0].name.startswith("periodic_axial-text-tiny-qwen2-seed0")


def test_the_layers_compile_whole_and_share_their_graph(base, prose, monkeypatch):
    deep = base("llama", "deep", num_hidden_layers=3)
    module, data = hrope.build(f"graft={deep}", "corpus=text", f"corpus.path={prose}", "scale=tiny")
    expected, counter = module.model.loss(*data.training[0]), CompileCounter()
    torch._dynamo.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    module.model.compile_training()
    hidden = module.model.hidden(*data.training[0][:2])
    loss = functional.cross_entropy((hidden @ module.model.head.T).mT, data.training[0].targets, reduction="sum")
    assert counter.frame_count == 2  # the first layer has its own: its input needs no gradient
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


def test_ones_own_trainer_and_the_count_of_flops(base, prose, tmp_path, monkeypatch):
    monkeypatch.setattr("hrope.model.kernels.PREFER_ONEDNN", False)  # torch's counter does not see those products
    monkeypatch.setattr("hrope.model.attention._KEY_BLOCK", 0)  # all attention goes through the fused kernel
    module, data = hrope.build(f"graft={base('llama')}", "corpus=text", f"corpus.path={prose}", "scale=tiny", "steps=2")
    pl.Trainer(max_epochs=1, default_root_dir=tmp_path, logger=False, enable_progress_bar=False).fit(module, data)
    loaded = hrope.LanguageModel.load_from_checkpoint(module.trainer.checkpoint_callback.best_model_path)
    batch = data.training[0]
    torch.testing.assert_close(loaded.model.loss(*batch), module.model.loss(*batch))
    with FlopCounterMode(display=False) as counter:  # it leaves out the CPU's attention
        module.model.loss(*batch).backward()
    without_attention = flops_per_token(module.model.settings.model_copy(update={"context": 0}), 0)
    assert counter.get_total_flops() / batch.tokens.numel() == pytest.approx(without_attention, rel=0.15)


def test_a_changed_or_lost_base_is_refused_and_a_moved_one_is_the_same_run(base, tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("hrope"), "propagate", True)
    first, moved = shutil.copytree(base(), tmp_path / "a/base"), shutil.copytree(base(), tmp_path / "b/base")
    folder = train(settings := settings_of(*tiny, f"graft={first}", f"run_root={tmp_path}/runs")).detail
    assert train(settings_of(*tiny, f"graft={moved}", f"run_root={tmp_path}/runs")).status == "skipped"
    changed = plain_model(first)
    changed.model.norm.weight.data += 0.01
    changed.save_pretrained(first)
    with pytest.raises(HropeError, match="has changed"):
        hrope.load_run(folder)
    assert train(settings).detail != folder
    shutil.rmtree(first)
    with pytest.raises(HropeError, match="is gone"):
        hrope.load_run(folder)


@pytest.mark.parametrize(
    ("family", "changes", "overrides", "message"),
    [
        ("gpt2", {}, [], "no rotary positions"),
        ("gpt_neox", {"name": "flat", "rope_parameters": ROPE | {"partial_rotary_factor": 0.0}}, [], "no rotary pos"),
        ("phi", {}, [], "not supported.*llama, qwen2, gpt_neox"),
        ("qwen2", {"name": "sliding", "use_sliding_window": True}, [], "sliding window"),
        ("qwen2", {"name": "small", "vocab_size": 200}, [], "200 embeddings"),
        ("qwen2", {}, ["model=rope"], "no axis to graft"),
        ("qwen2", {}, ["recipe=fast"], "recipe=standard"),
        ("qwen2", {}, ["model.graft.planes.paragraph=0"], "must give planes"),
        ("qwen2", {}, ["model.graft.start_token=320"], "no token 320"),
        ("qwen2", {}, ["model.width=64"], "no effect on a graft"),
        ("qwen2", {}, ["model.context=100000"], "Lower model.context"),
        ("qwen2", {}, ["graft=null", "model.graft.train_base=true"], "needs a model to graft onto"),
    ],
)
def test_what_cannot_be_grafted_gets_a_message(family, changes, overrides, message, base, prose):
    with pytest.raises(HropeError, match=message):
        hrope.build(f"graft={base(family, **changes)}", "corpus=text", f"corpus.path={prose}", "scale=tiny", *overrides)


def test_a_store_of_another_tokenizer_is_refused_and_no_code_of_the_model_runs(base, prose, few, tmp_path):
    with pytest.raises(HropeError, match="another tokenizer"):
        hrope.build(f"graft={base()}", f"corpus.store={build(few, vocab_size=290).folder}", "scale=tiny")
    folder = shutil.copytree(base(), tmp_path / "base")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}))
    (folder / "own.py").write_text("raise SystemExit('this must not run')")
    module, _ = hrope.build(f"graft={folder}", f"corpus.store={build(prose).folder}", "scale=tiny")
    assert type(module.model.blocks[0].base).__module__.startswith("transformers.")


def test_the_dry_run_of_a_billion_parameters_needs_only_the_config(cli, tmp_path):
    shape = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 8, "intermediate_size": 8192}
    config = transformers.AutoConfig.for_model("gpt_neox", vocab_size=50304, **shape)
    config.save_pretrained(tmp_path / "large")
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    settings = with_base(settings_of(f"graft={tmp_path}/large"), pin=False)
    assert base_weights(settings.model.graft.shape) == pytest.approx(count, rel=1e-3) and count > 1e9
    output = cli("train", "+sweep=graft", "graft=large", "scale=paper", "seed=0", "dry_run=true").succeeded()
    assert "all 3, one after another" in output and " GB" in output
