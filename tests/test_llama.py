"""The Llama block, grouped queries and QK-norm: against transformers, and through everything that uses a run."""

import pytest
import torch
import transformers

import hrope
from helpers import FEW, analyze, manifest, settings_of
from hrope.analyses import NAMES
from hrope.evaluation.cost import parameter_count
from hrope.explorer.views import Explorer, Query, Source
from hrope.export.folder import export
from hrope.model.transformer import Transformer

MODERN = "block=llama", "model.heads=4", "model.width=64", "model.kv_heads=2", "model.qk_norm=true"


def as_transformers(model, family):
    """The same weights in transformers' model, which pairs channel c with c + head_dim / 2."""
    shape = model.settings
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=model.vocab_size,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_dim,
        tie_word_embeddings=True,
    )
    order = torch.cat((torch.arange(0, shape.head_dim, 2), torch.arange(1, shape.head_dim, 2)))
    state = {"embed_tokens.weight": model.embedding.weight, "norm.weight": model.final_norm.weight}
    for number, block in enumerate(model.blocks):
        q, k, v = block.qkv.weight.view(-1, shape.head_dim, shape.width).split(block.head_counts)
        gate, up = block.mlp_in.weight.chunk(2)
        layer = {
            "input_layernorm": block.attention_norm.weight,
            "self_attn.q_proj": q[:, order].flatten(0, 1),
            "self_attn.k_proj": k[:, order].flatten(0, 1),
            "self_attn.v_proj": v.flatten(0, 1),
            "self_attn.o_proj": block.attention_out.weight,
            "post_attention_layernorm": block.mlp_norm.weight,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": block.mlp_out.weight,
        }
        if shape.qk_norm:
            layer |= {"self_attn.q_norm": block.q_norm.weight[order], "self_attn.k_norm": block.k_norm.weight[order]}
        state |= {f"layers.{number}.{name}.weight": weight for name, weight in layer.items()}
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.model.load_state_dict(state)
    return theirs


@pytest.mark.parametrize(("family", "kv_heads"), [("llama", 4), ("llama", 2), ("qwen3", 1), ("qwen3", 2)])
def test_the_logits_are_those_of_transformers(family, kv_heads):
    choices = *MODERN, f"model.kv_heads={kv_heads}", f"model.qk_norm={family == 'qwen3'}"
    model = Transformer(settings_of("scale=tiny", "model=rope", *choices).model, 100).eval().requires_grad_(False)
    torch.manual_seed(0)
    for weight in model.parameters():
        weight += (0.06 if weight.ndim == 2 else 0.3) * torch.randn_like(weight)
    tokens = torch.randint(100, (2, 150))
    coords = torch.arange(150)[None, :, None].expand(2, -1, 3)
    ours = model(tokens, coords)
    torch.testing.assert_close(ours, as_transformers(model, family)(tokens).logits, atol=1e-5, rtol=0)
    assert (ours - model(tokens, 0 * coords)).abs().max() > 0.01  # so the rotation was put to the test


@pytest.mark.parametrize("choices", [MODERN, (*MODERN, "block=gpt"), ("block=llama", "model=cope")])
def test_the_dry_run_counts_the_parameters_that_are_built(choices):
    settings = settings_of("scale=tiny", *choices).model
    assert parameter_count(settings, 100) == sum(p.numel() for p in Transformer(settings, 100).parameters())


def test_every_analysis_the_explorer_generation_and_the_export_work(trained, tmp_path):
    folder = trained(*MODERN, "recipe=fast", "model.mask_documents=true", "model.context=128")
    assert "-llama-fast-" in folder.name and manifest(folder)["config"]["model"]["activation"] == "swiglu"
    analyses = {name: {} for name in NAMES if name not in ("task", "embeddings")}
    analyses |= {"geometry": {"points": 12}, "shuffle": {"permutations": 1}, "dose": {"displacements": 3}}
    analyses |= {"well": {"min_pairs": 5, "min_documents": 2}, "length": {"factor": 2}, "retrieval": {"span": 8}}
    table = hrope.analyze(folder, analyses, **FEW)
    assert set(table.dropna(subset="value")["analysis"]) == set(analyses)

    run = hrope.load_run(folder)
    (row,) = Explorer([run], {}).point(Query(source=Source(run=0), token=30, head=(1, 3)))["models"]
    assert sum(row["attention"]) == pytest.approx(1, abs=1e-5)
    export(run, tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    prompt = "Bane tiso kura.\n\nSoku rane"
    tokens, coords = run.encode(prompt)
    torch.testing.assert_close(exported(tokens[None]).logits, run.model(tokens[None], coords[None]))
    greedy = exported.generate(tokens[None], max_new_tokens=5, do_sample=False)[0]
    assert run.generate(prompt, 5, temperature=0) == run.decode(greedy)


@pytest.mark.parametrize(
    ("key", "choice"), [("block", "block=llama"), ("model.mask_documents", "model.mask_documents=true")]
)
def test_a_comparison_of_that_setting_alone_is_matched(trained, key, choice):
    table = analyze([trained(), trained(choice)], "loss", compare=key)
    assert table.query("quantity == 'loss_contrast'")["status"].tolist() == ["ok"]


@pytest.mark.parametrize(
    ("choices", "said"),
    [
        (["model.heads=4", "model.width=64", "model.kv_heads=3"], "must divide model.heads=4"),
        (["block=llama", "model.activation=relu2"], "no effect with block=llama"),
        (["block=mamba"], "'gpt' or 'llama'"),
        (["graft=anything", "model.qk_norm=true"], "a graft keeps the blocks"),
    ],
)
def test_an_impossible_shape_is_refused(choices, said):
    with pytest.raises(hrope.HropeError, match=said):
        hrope.build("scale=tiny", *choices)
