import math
import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.nn import functional

import hrope
from data_modules.store.encoder import Encoder
from helpers import FEW, analyze, values, write_lines, write_prose
from hrope.analyses import choose_analyses
from hrope.analyses.shuffle import reorder
from hrope.config import EvaluateSettings
from hrope.evaluation.attention import choose_sites
from hrope.evaluation.engine import evaluate
from hrope.evaluation.measurement import Sample
from hrope.runs.run import Run


def first_windows(run, count=8):
    names = [document.name for document in Sample("test", 1, count).documents(run)]
    run.defaults = run.defaults.model_copy(update={"max_documents": None})
    return [window for window in run.windows("test") if window.document in names and window.start == 0]


def log_attention(run, window, coords=None):
    return (
        run.attention(window.tokens, window.coords if coords is None else coords)
        .double()
        .mean(dim=(0, 1))
        .log()
        .numpy()
    )


@pytest.mark.parametrize("model", ["hierarchical", "random_axial", "rope"])
def test_the_well_equals_a_loop_over_pairs(sharp, model):
    folder = sharp(f"model={model}")
    run, cells, documents = hrope.load_run(folder), defaultdict(list), defaultdict(set)
    for window in first_windows(run):
        a, labels = (
            log_attention(run, window).tolist(),
            (window.true_coords if model == "rope" else window.coords)[:, 0].tolist(),
        )
        for i in range(len(a)):
            for j in range(i):
                cells[i - j, labels[i] - labels[j]].append(a[i][j])
                documents[i - j, labels[i] - labels[j]].add(window.document)
    good = {cell for cell in cells if len(cells[cell]) >= 15 and len(documents[cell]) >= 3}
    curve = {}
    for k in range(1, 13):
        if distances := [d for d in range(256) if (d, k) in good and (d, 0) in good]:
            differences = [np.mean(cells[d, k]) - np.mean(cells[d, 0]) for d in distances]
            curve[k] = np.average(differences, weights=[len(cells[d, k]) for d in distances])
    table = analyze(folder, "well", min_pairs=15, min_documents=3)
    assert len(curve) >= 3 and values(table, "u") == pytest.approx(list(curve.values()), abs=1e-5)
    assert values(table, "u_min") == pytest.approx([min(u for k, u in curve.items() if k <= 5)], abs=1e-5)

    d, k, a = np.array([(d, k, a) for (d, k), found in cells.items() for a in found]).T
    residuals = a - np.polyval(np.polyfit(d, a, 1), d)
    assert values(table, "u_linear")[:3] == pytest.approx([residuals[k == n].mean() for n in (1, 2, 3)], abs=1e-5)


def with_attention(monkeypatch, function):
    """Replace the model by a known a(d, k)."""

    def log_attention_by_layer(self, tokens, coords, first_query=0, prefix=None):
        position, labels = torch.arange(tokens.shape[-1]), coords[..., 0]
        a = function((position[:, None] - position).abs().float(), (labels[:, :, None] - labels[:, None]).float())
        yield a.masked_fill(position[:, None] < position, -torch.inf)[:, None, first_query:]

    monkeypatch.setattr(Run, "log_attention_by_layer", log_attention_by_layer)


def test_a_hand_built_well_and_its_dose_curve_are_recovered(sharp, monkeypatch):
    def well(k):
        return (k > 0) * (0.06 * (k - 2.5) ** 2 - 0.5)

    with_attention(monkeypatch, lambda d, k: -d.log1p() + well(k.clamp(max=8)))
    table = analyze(
        sharp(), ["well", "dose", "interventions", "shuffle"], max_documents=24, min_documents=3, permutations=1
    )
    assert values(table, "u_star") + values(table, "location") == pytest.approx([-0.5, 2.5], abs=1e-3)
    assert values(table, "dose")[:6] == pytest.approx([well(k) for k in range(6)], abs=1e-5)
    assert values(table, "dose_depth") == pytest.approx([(well(1) + well(2) + well(3)) / 3], abs=1e-5)
    assert values(table, "merge") + values(table, "split") == pytest.approx([-well(1), well(1)], abs=1e-5)
    assert values(table, "u_star_change") == pytest.approx([0], abs=1e-4)


def test_a_curved_function_of_distance_has_no_well_under_the_exact_estimator(sharp, monkeypatch):
    with_attention(monkeypatch, lambda d, k: -2 * d.log1p() + (d / 9).sin() + 0 * k)
    table = analyze(sharp(), "well", max_documents=24, min_documents=3)
    assert np.abs(values(table, "u")).max() < 1e-5 < 0.1 < np.abs(values(table, "u_linear")).max()
    assert table[table["quantity"] == "u_star"]["status"].tolist() == ["no_well"]


@pytest.mark.parametrize("axis", ["paragraph", "sentence"])
def test_merge_split_and_dose_equal_whole_passes_over_edited_windows(sharp, axis):
    folder = sharp(*["model.indexing=nested"] * (axis == "sentence"))  # such an edit ends with its paragraph
    run, column, expected = hrope.load_run(folder), ["paragraph", "sentence"].index(axis), defaultdict(list)
    for window in first_windows(run):
        before, (i, j) = log_attention(run, window), np.tril_indices(len(window.tokens), -1)
        for kind, shift in (("merge", -1), ("split", 1), ("dose", 3)):
            for site in choose_sites(run, window, axis, "split" if kind == "split" else "merge", 1):
                coords, paragraph = window.coords.clone(), window.coords[:, 0]
                coords[
                    (torch.arange(len(coords)) >= site.at) & ((paragraph == paragraph[site.at]) | (column == 0)), column
                ] += shift
                assert len(paragraph[site.start : site.stop].unique()) == 1 or column == 0
                after = log_attention(run, window, coords)
                later = (i >= site.at) & (i < site.stop)
                across, inside = later & (j >= site.start) & (j < site.at), later & (j >= site.at)
                change = after[i, j] - before[i, j]
                residuals = [
                    (a[i, j] - np.polyval(np.polyfit(i - j, a[i, j], 1), i - j))[across].mean() for a in (after, before)
                ]
                expected[kind].append(change[across].mean())
                expected[f"{kind}_anchored"].append(change[across].mean() - change[inside].mean())
                expected[f"{kind}_residual"].append(residuals[0] - residuals[1])
    table = analyze(folder, ["interventions", "dose"], boundaries=1, axis=axis)
    for quantity in (name for name in expected if "dose" not in name):
        assert abs(np.mean(expected[quantity])) > 1e-4
        assert values(table, quantity) == pytest.approx([np.mean(expected[quantity])], abs=1e-5)
    dose = values(table, "dose")  # displacement 0 is the merge, and 1 the text as it is
    assert dose[0] - dose[1] == pytest.approx(values(table, "merge")[0], abs=1e-5)
    assert dose[4] - dose[1] == pytest.approx(np.mean(expected["dose"]), abs=1e-5)


@pytest.mark.parametrize("model", ["rope", "sentence_axial", "alibi", "nope", "learned"])
def test_edits_do_not_apply_to_a_model_without_the_coordinate_and_every_attention_analysis_runs(trained, model):
    names = ["interventions", "dose", "substitution", "well", "shuffle", "heads"]
    table = hrope.analyze(trained(f"model={model}"), names, **FEW, min_documents=2, permutations=1)
    edits = table[table["analysis"].isin(["interventions", "dose"])]
    assert (edits[["value", "ci_low", "ci_high"]] == 0).all().all() and (edits["n_documents"] > 1).all()
    assert set(edits["status"]) == {"not_applicable"}
    assert table[table["analysis"] == "substitution"]["status"].tolist() == ["not_applicable"]
    assert set(table.dropna(subset="value")["analysis"]) == set(names) - {"substitution"}


def test_at_the_same_boundaries_a_control_with_the_models_weights_has_no_gap(sharp):
    model, control = sharp(), sharp("model=random_axial")
    shutil.copy(model / "last.safetensors", control)
    table = analyze([model, control], "interventions")
    assert values(table, "merge_true_gap") == values(table, "split_true_gap") == [0] != values(table, "merge_gap")
    assert values(table, "merge_true") == values(table, "merge")[:1] * 2 != [0, 0]


def test_losses_equal_cross_entropy_of_the_logits(sharp):
    folder = sharp()
    run, totals = hrope.load_run(folder), defaultdict(float)
    windows = first_windows(run)
    for window in windows:
        for name, coords in (("loss", window.coords), ("loss_constant", window.coords * torch.tensor([0, 1, 1]))):
            logits = run.model(window.tokens[None], coords[None])[0, :-1]
            totals[name] += functional.cross_entropy(logits, window.tokens[1:], reduction="sum").item()
    tokens, size = sum(len(w.tokens) - 1 for w in windows), sum(len(run.decode(w.tokens[1:]).encode()) for w in windows)
    table = analyze(folder, ["loss", "substitution"])
    assert values(table, "loss") == values(table, "loss_real") == pytest.approx([totals["loss"] / tokens])
    assert values(table, "constant_minus_real") == pytest.approx(
        [(totals["loss_constant"] - totals["loss"]) / tokens], abs=1e-5
    )
    assert values(table, "bits_per_byte") == pytest.approx([totals["loss"] / math.log(2) / size])
    assert values(table, "perplexity") == pytest.approx([math.exp(totals["loss"] / tokens)], rel=1e-5)


def test_the_loss_counts_short_documents_and_short_ends_and_the_well_does_not(sharp, tmp_path):
    folder, sizes = sharp("model.context=64"), (1, 3, 9, 30, 45, 60, 75)
    rows = [{"split": "test", "paragraphs": [[f"Kuti {n}" + " bane" * n], ["So."]]} for n in sizes]
    corpus = {"name": "short", "source": "segmented", "path": str(write_lines(tmp_path / "s.jsonl", rows))}
    chosen = {"loss": {}, "substitution": {"windows": None}, "well": {"min_documents": 1}}
    settings = EvaluateSettings(runs=str(folder), corpus=corpus, **FEW | {"max_windows": "all"})
    results = evaluate(settings, choose_analyses(chosen))
    (run,), losses, lengths = results.runs, [], []
    for document in Sample("test", None, None).documents(run):
        lengths.append(len(text := document.load()))
        for window in (run.window(text, "", s, min(s + 64, len(text))) for s in range(0, len(text), 64)):
            logits = run.model(window.tokens[None], window.coords[None])[0, :-1]
            losses += functional.cross_entropy(logits, window.tokens[1:], reduction="none").tolist()
    table = results.table.query("run == ''").set_index("quantity")
    assert table.loc[["loss", "loss_real"], "value"].tolist() == pytest.approx([np.mean(losses)] * 2)
    assert table.loc["loss", "n_documents"] == 7 > sum(n >= 64 for n in lengths)
    assert table.loc["depth_within", "n_documents"] <= sum(n >= 64 for n in lengths)


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_loss_gap_has_a_caveat_only_if_its_sentences_were_cut_by_looking_ahead(trained, monkeypatch, looks_ahead):
    monkeypatch.setattr(Encoder, "looks_ahead", looks_ahead)
    table = analyze([trained(), trained("model=random_axial")], "loss").set_index("quantity")
    assert ("word ahead" in table.loc["loss_gap", "note"]) == looks_ahead


def test_the_identity_permutation_changes_nothing_and_a_shuffle_keeps_every_paragraph(trained):
    document = hrope.load_run(trained()).corpus.split("test").document(0)

    def contents(stream):
        return [(p.tokens.tolist(), p.sentence_starts.tolist()) for p in stream.paragraphs()]

    count = len(document.paragraph_starts)
    same = reorder(document, range(count))
    assert all(
        np.array_equal(getattr(same, key), getattr(document, key))
        for key in ("tokens", "paragraph_starts", "sentence_starts")
    )
    assert contents(reorder(document, range(count)[::-1])) == contents(document)[::-1]


def test_corpus_statistics_equal_direct_ones_and_separate_two_corpora(trained, tmp_path):
    longer = write_prose(tmp_path / "long.jsonl", count=100, sentences=(4, 6))
    folders = [trained(), trained(f"corpus.path={longer}", "corpus.name=long")]
    table = analyze(folders, "corpus_stats", max_documents="all", embeddings=False, min_documents=2)
    split = hrope.load_run(folders[1]).corpus.split("test")
    lengths = np.array([len(p) for index in range(len(split)) for p in split.document(index).paragraphs()])
    own = table[table["corpus"] == "long"].set_index("quantity")
    assert own.loc[["length_mean", "length_cv"], "value"].tolist() == pytest.approx(
        [lengths.mean(), lengths.std() / lengths.mean()]
    )
    assert own.loc["length_median", "value"] == pytest.approx(np.median(lengths), abs=1)
    assert own.loc["length_mean_difference", "verdict"] == "yes"
    assert (
        own.loc["lexical_excess", "ci_low"] < 0 < own.loc["lexical_excess", "ci_high"]
    )  # its words are drawn at random


def test_embedding_statistics_find_a_planted_topic_order(trained, tmp_path):
    topics = [
        "The cat sleeps.",
        "A kitten naps.",
        "Stocks fell today.",
        "Shares dropped.",
        "It rains hard.",
        "A storm is here.",
    ]
    rows = [{"split": "test", "paragraphs": [[f"{topic} {n}"] for topic in topics]} for n in range(6)]
    corpus = {"name": "topics", "source": "segmented", "path": str(write_lines(tmp_path / "t.jsonl", rows))}
    table = analyze(trained(), "corpus_stats", embeddings=True, corpus=corpus).set_index("quantity")
    assert table.loc["embedding_excess", "ci_low"] > 0.1 and 1 < table.loc["embedding_half_lag", "value"] < 2
    assert table.loc["embedding_cosine", "value"] > table.loc["embedding_excess", "value"]
