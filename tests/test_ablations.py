"""`compare=`, several checkpoints, and the planted corpus."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import hrope
from data_modules import planted
from data_modules.build.cache import open_store
from data_modules.settings import CorpusSettings
from helpers import FEW, analyze, settings_of, values, write_prose
from hrope.analyses.loss import HeldOutLoss
from hrope.cli import commands
from hrope.evaluation.measurement import Request, Sample
from hrope.stats.intervals import Sampling, Term, difference, estimate_terms

MODELS = ("hierarchical", "random_axial")


@pytest.fixture(scope="module")
def indexings(trained):
    return [
        trained(f"model={model}", f"seed={seed}", *indexing)
        for model in MODELS
        for indexing in (["model.indexing=nested"], [])
        for seed in (0, 1)
    ]


def test_a_contrast_is_paired_by_seed_and_document(indexings):
    table = hrope.analyze(indexings, "loss", compare="model.indexing", **FEW)
    runs = map(hrope.load_run, indexings)
    stored = [Request(run, HeldOutLoss(), Sample("test", 1, 8), run.measurements).result() for run in runs]
    nats = [arrays["nats"] for arrays in stored]
    tokens = stored[0]["tokens"]
    change = -np.diff(np.reshape(nats, (2, 2, 2, 8)), axis=1)[:, 0]  # [model, seed, document]

    def expected(sums):
        per_seed = sums.sum(axis=1) / tokens.sum()
        left_out = (sums.sum(axis=1, keepdims=True) - sums).mean(axis=0) / (tokens.sum() - tokens)
        documents, seeds = 7 * left_out.var(), per_seed.var(ddof=1) / 2
        half = (stats.t.ppf(0.975, 7) ** 2 * documents + stats.t.ppf(0.975, 1) ** 2 * seeds) ** 0.5
        return pytest.approx([per_seed.mean() - half, per_seed.mean(), per_seed.mean() + half], rel=1e-6)

    rows = table[table["quantity"].isin(["loss_contrast", "loss_gap_contrast"])].sort_values(["quantity", "model"])
    assert rows[["ci_low", "value", "ci_high"]].to_numpy().tolist() == list(
        map(expected, [*change, change[0] - change[1]])
    )
    assert set(zip(rows["variant"], rows["baseline"], strict=True)) == {("nested", "global")}
    assert rows["control"].tolist()[0::2] == ["hierarchical [indexing=global]", "random_axial [indexing=nested]"]


def test_estimates_on_partly_the_same_documents_and_seeds_are_paired_there():
    rng, sampling = np.random.default_rng(0), Sampling(np.arange(30) // 2, draws=0)
    a, b = ([Term(rng.normal(size=30) * count, count) for _ in range(3)] for count in (rng.random((2, 30)) < 0.6) * 1.0)
    together = estimate_terms([[a[1], -b[0]], [a[2], -b[2]]], sampling)
    of_a, of_b = (estimate_terms([[term] for term in terms], sampling) for terms in (a, b))
    found = difference(of_a, of_b, [False, True, True], [True, False, True])
    assert (found.low, found.high, found.n_documents) == pytest.approx(
        (together.low, together.high, together.n_documents)
    )


def test_labels_rename_models_and_corpora_without_a_comparison(trained):
    table = analyze(
        [trained(), trained("model=random_axial")], "loss", labels={"random_axial": "Ctrl", "text": "Prose"}
    )
    assert table.query("quantity == 'loss_gap'")[["corpus", "model", "control"]].to_numpy().tolist() == [
        ["Prose", "hierarchical", "Ctrl"]
    ]


def test_one_command_gives_the_ablations_table_figure_and_verdicts(indexings, tmp_path, capsys):
    runs = f"runs=[{','.join(map(str, indexings))}]"
    options = "analysis=[loss,well]", "analysis.well.min_documents=3", "logger=none", f"out={tmp_path}/out"
    options += "bootstrap_draws=0", "workers=1", "max_documents=8", "max_windows=1"
    choice = "compare=model.indexing", "baseline=global", "labels={nested:'In <paragraphs>',hierarchical:Ours}"
    assert commands.evaluate.__wrapped__([runs, *options, *choice]) == 0
    output = capsys.readouterr().out
    assert "Does model.indexing change the gap in depth?" in output
    assert "Ours, In <paragraphs> against global" in output
    assert "In &lt;paragraphs&gt; against global" in (tmp_path / "out/report.html").read_text()
    assert "Ours, In \\textless{}paragraphs" in (tmp_path / "out/tables/contrasts.tex").read_text()
    for file in (*tmp_path.glob("out/tables/*"), tmp_path / "out/results.csv"):
        assert not re.search("hierarchical[^-]|indexing=nested", file.read_text())  # but in a run's name
    assert (tmp_path / "out/figures/contrasts.pdf").exists()
    short = pd.read_csv(tmp_path / "out/tables/contrasts.csv").set_index(["quantity", "model"])
    whole = pd.read_csv(tmp_path / "out/results.csv").query("run.isna()")
    at_nested, at_global = values(whole.sort_values("model"), "gap_true")
    line = short.loc["gap_true_contrast", "Ours less random_axial"]
    assert [line["baseline_value"], line["value"]] == pytest.approx([at_global, at_nested - at_global])
    assert len(values(whole, "u_min_contrast")) == 2 and len(values(whole, "gap_u_min_contrast")) == 1


def test_variants_that_differ_in_more_are_not_comparable_and_other_texts_are_named(trained, tmp_path, capsys):
    table = analyze([trained(), trained("optim.lr=0.001", "model.indexing=nested")], "loss", compare="optim.lr")
    row = table.set_index("quantity").loc["loss_contrast"]
    assert (row["status"], row["verdict"]) == ("not_comparable", "not comparable") and "model.indexing" in row["note"]
    other = trained(f"corpus.path={write_prose(tmp_path / 'b.jsonl', count=60, seed=5)}", "corpus.name=other")
    table = analyze([trained(), other], ["loss", "well"], compare="corpus", labels={"other": "B"})
    rows = table.set_index("quantity")
    assert rows.loc["loss_contrast", "value"] == pytest.approx(-np.diff(values(table, "loss")).item())
    assert "different texts" in rows.loc["loss_contrast", "note"] and rows.loc["loss_contrast", "n_documents"] == 16
    assert rows.loc["u_min_contrast", ["status", "variant"]].tolist() == ["not_applicable", "B"]
    runs = f"runs=[{trained()},{other}]"
    options = [f"{key}={value}" for key, value in FEW.items()] + [f"out={tmp_path / 'out'}", "logger=none"]
    assert commands.evaluate.__wrapped__([runs, *options, "analysis=well", "compare=corpus"]) == 0
    assert "Not applicable to other against text. U* is compared" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compare": "optim.lr"}, r"do not differ in that\. They differ in: .*model\.indexing"),
        ({"compare": "model.indexing", "baseline": "globl"}, "Did you mean 'global'"),
        ({"compare": "model.indexing", "labels": {"nestd": "N"}}, "Did you mean 'nested'"),
        ({"compare": "model.indexing", "labels": {"random_axial": "hierarchical"}}, "the same name"),
        ({"baseline": "global"}, "Add compare="),
        ({"checkpoint": [0, 3, 4]}, "no checkpoint '3'"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(indexings, settings, message):
    with pytest.raises(hrope.HropeError, match=message):
        analyze(indexings, "loss", **settings)


def test_step_0_is_rebuilt_from_the_seed(trained):
    rebuilt, kept = (hrope.load_run(trained("seed=1", *more), 0) for more in ([], ["snapshots=[0]", "tag=kept"]))
    torch.testing.assert_close(rebuilt.model.state_dict(), kept.model.state_dict(), atol=0, rtol=0)
    with pytest.raises(hrope.HropeError, match="no checkpoint '0'"):
        hrope.load_run(trained(f"init_from={trained()}"), 0)


def test_several_checkpoints_give_what_each_gives_alone(trained):
    runs = [trained("snapshots=[0,2]", "tag=snapshots"), trained("model=random_axial", "tag=snapshots")]
    table = analyze(runs, "loss", checkpoint="all").query("quantity in ('loss', 'loss_gap')")
    assert sorted(table["step"]) == [0, 0, 0, 2, 4, 4, 4]
    for step in (0, 4):
        alone = analyze(runs, "loss", checkpoint=step).query("quantity in ('loss', 'loss_gap')")
        assert table[table["step"] == step]["value"].tolist() == alone["value"].tolist()
    assert set(analyze(runs, "loss", checkpoint=[0, "last"])["step"]) == {0, 4}
    figure = hrope.figures(runs, "loss", checkpoint="all", **FEW)["steps"]
    own = table.query("quantity == 'loss' and model == 'hierarchical'").sort_values("step")
    assert own[["step", "value"]].to_numpy().tolist() in [line.get_xydata().tolist() for line in figure.axes[0].lines]


def test_over_training_each_gap_and_contrast_has_a_line_of_its_own(indexings):
    figure = hrope.figures(indexings, "loss", checkpoint="all", compare="model.indexing", **FEW)["steps"]
    assert [ax.get_title() for ax in figure.axes][2:] == ["text", "text"]
    assert figure.axes[2].get_ylabel() == "difference in loss (nats a token)"
    styles = [(line.get_color(), line.get_linestyle(), line.get_marker()) for line in figure.legends[0].get_lines()]
    assert len(set(styles)) == len(styles) == 4 + 2 + 2


def test_the_numbers_beyond_the_training_length_sum_up_their_curves(sharp):
    runs = [sharp(f"model={model}", "model.context=64") for model in ("hierarchical", "partial_rope")]
    table = analyze(runs, ["length", "retrieval"], span=8, factor=2)
    for quantity, curve, among in (
        ("loss_beyond", "loss", "x > 64"),
        ("saved_near", "saved", "x <= 48"),
        ("saved_far", "saved", "x > 48"),
    ):
        means = table[table["quantity"] == curve].query(among).groupby("model")["value"].mean().tolist()
        assert values(table, quantity) + values(table, f"{quantity}_gap") == pytest.approx(
            [*means, means[0] - means[1]]
        )
    assert not table["note"].str.contains("not matched").any()


def test_partial_rope_turns_the_token_planes_of_hierarchical_and_no_others(trained):
    ours, flat = (hrope.load_run(trained(f"model={model}"), 0) for model in ("hierarchical", "partial_rope"))
    tokens, coords = flat.encode("Bane tiso. Kura baba.\n\nNene mel.")
    assert coords[:, 2].tolist() == list(range(len(tokens)))
    torch.testing.assert_close(
        flat.attention(tokens, coords + torch.arange(len(tokens))[:, None] * torch.tensor([1, 1, 0])),
        ours.attention(tokens, coords),
    )


@pytest.mark.parametrize(("strength", "persistence"), [(0, 0), (0.4, 0), (0.8, 0.7)])
def test_the_planted_corpus_has_what_was_planted(strength, persistence):
    topic_of = {word: topic for topic, words in enumerate(planted.TOPICS) for word in words}
    settings = CorpusSettings(source="planted", strength=strength, persistence=persistence)
    same, lengths = {False: [], True: []}, []
    for document in planted.documents(settings):
        parts = [[topic_of[word] for word in paragraph.text.split()] for paragraph in document.paragraphs]
        topics, starts = np.concatenate(parts), np.cumsum(list(map(len, parts)))
        lengths += map(len, parts)
        for across in same:
            same[across] += list((np.diff(topics) == 0)[np.isin(np.arange(1, 512), starts) == across])
    assert np.mean(lengths) == pytest.approx(512 / (1 + 511 / 24), rel=0.02)
    for across, shared in ((False, 1), (True, persistence)):
        assert np.mean(same[across]) == pytest.approx(1 / 12 + strength**2 * shared * 11 / 12, abs=0.01)


def test_a_planted_word_is_a_token_and_no_token_marks_a_boundary():
    store = open_store(settings_of("corpus=planted", "scale=planted", "corpus.strength=0.8").corpus)
    document = store.split("test").document(0)
    assert len(document) == 513 and "\n" not in store.encoder.tokenizer.decode(document.tokens.tolist())
    with pytest.raises(ValueError, match=r"no use for corpus\.strength"):
        settings_of("+corpus.strength=0.8")
