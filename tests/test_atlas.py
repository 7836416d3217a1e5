"""The repeat well, `corpora=`, and the statistics over many corpora."""

import json
import math
from itertools import islice, permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from data_modules import planted
from data_modules.heldout import held_out_documents
from data_modules.settings import CorpusSettings
from data_modules.store.stream import TokenStream
from helpers import FEW, analyze, build, manifest, values, write_lines, write_prose
from hrope.analyses import choose_analyses
from hrope.config import EvaluateSettings
from hrope.evaluation.engine import evaluate
from hrope.stats.corpora import left_out_errors, rank_test, repeat_sums, repeat_well
from hrope.stats.intervals import Sampling


def well_of(texts):
    sums = repeat_sums(texts, 128)
    resampling = Sampling(np.arange(len(sums)), draws=0).resample(sums.any(axis=1))
    return resampling.estimate(repeat_well(sums, resampling.weights)[:, None])


def one_token_a_word(document):
    paragraphs = ["".join(paragraph.sentences).split() for paragraph in document.paragraphs]
    tokens = np.searchsorted(planted.TOPICS.ravel(), np.concatenate(paragraphs))
    starts = np.cumsum([0, *map(len, paragraphs[:-1])])
    return TokenStream(tokens, starts[:1], starts, starts, labels={}, sizes=np.ones_like(tokens))


@pytest.mark.parametrize(("strength", "words"), [(0, 24), (0.4, 24), (0.4, 12), (0.8, 24)])
def test_the_repeat_well_of_a_planted_corpus_is_that_of_its_probabilities(strength, words, monkeypatch):
    """Two words of one paragraph are equal 1 + 11 s^2 times as often as any two, whatever its length."""
    monkeypatch.setattr("hrope.stats.corpora._COMMON_SHARE", 0)  # here all words are about as common
    settings = CorpusSettings(source="planted", strength=strength, paragraph_words=words)
    found = well_of(map(one_token_a_word, islice(planted.documents(settings), 120)))
    assert found.value == pytest.approx(-math.log(1 + 11 * strength**2), abs=0.15) and found.high - found.low < 0.4


def test_the_sums_equal_a_loop_over_pairs(prose):
    (document,) = held_out_documents(build(prose), "test", 300, None, 1)
    text, pairs, repeats = document.load_whole(), np.zeros((3, 300)), np.zeros((3, 300))
    counts, common = pd.Series(text.tokens).value_counts().sort_index().sort_values(ascending=False, kind="stable"), []
    while counts.iloc[: len(common) + 1].sum() <= len(text) / 2:
        common.append(counts.index[len(common)])
    paragraph = np.searchsorted(text.paragraph_starts, np.arange(len(text)), "right")
    for i in range(len(text) if len(text) % 300 >= 64 else len(text) // 300 * 300):
        for j in range(i - i % 300, i) if text.tokens[i] not in common else ():
            if (k := paragraph[i] - paragraph[j]) <= 2 and text.tokens[j] not in common:
                pairs[k, i - j] += 1
                repeats[k, i - j] += text.tokens[i] == text.tokens[j]
    both = np.maximum(pairs[0] + pairs[2], 1)
    expected = [sum(repeats[2] * pairs[0] / both), sum(repeats[0] * pairs[2] / both)]
    assert min(expected) > 0 and repeat_sums([text], 300)[0] == pytest.approx(expected)


def test_a_few_repetitive_documents_do_not_carry_the_repeat_well(tmp_path, monkeypatch):
    rng, words = np.random.default_rng(0), [a + b for a in "bcdfghjklmnpqrstvwxz" for b in "aeiou"]

    def document(repetitive):
        sizes = rng.integers(2, 40, 90 if repetitive else 12)
        drawn = ([rng.choice(words)] * size if repetitive else rng.choice(words, size) for size in sizes)
        return {"split": "test", "paragraphs": [[" " + " ".join(paragraph)] for paragraph in drawn]}

    rows = [document(number < 3) for number in range(100)] + [document(False) | {"split": "train"} for _ in range(30)]
    rows.append(document(False) | {"split": "validation"})
    store = build(write_lines(tmp_path / "a.jsonl", rows), source="segmented", separators="drop", vocab_size=500)
    texts = [document.load() for document in held_out_documents(store, "both", 128, None, None)]
    assert abs(well_of(texts).value) < 0.3
    monkeypatch.setattr("hrope.stats.corpora._HEAVIEST", 1)
    assert well_of(texts).value < -0.6


def test_the_rank_test_equals_scipy_and_a_loop_over_all_orders():
    rng = np.random.default_rng(0)
    outcome, statistics = rng.normal(size=5), np.vstack((rng.normal(size=(2, 5)), [1, 1, 2, 3, 3]))
    statistics[0] = np.exp(outcome)
    correlations, p = rank_test(statistics, outcome)
    assert correlations == pytest.approx([stats.spearmanr(each, outcome)[0] for each in statistics])
    best = [max(abs(stats.spearmanr(each, order)[0]) for each in statistics) for order in permutations(outcome)]
    assert p == pytest.approx([np.mean(np.array(best) > abs(rho) - 1e-9) for rho in correlations])
    assert rank_test(statistics[:1], outcome)[1] == pytest.approx([2 / 120]) and p[0] > 2 / 120


def test_among_unrelated_statistics_one_is_seldom_picked_and_many_corpora_get_a_p_too():
    rng = np.random.default_rng(0)
    picked = [rank_test(rng.normal(size=(6, 7)), rng.normal(size=7))[1].min() < 0.05 for _ in range(300)]
    assert 0.005 < np.mean(picked) < 0.08
    statistic, noise = rng.normal(size=(2, 20))
    outcome = statistic + 2 * noise
    assert rank_test(statistic[None], outcome)[1] == pytest.approx([stats.spearmanr(statistic, outcome)[1]], abs=0.02)


def test_a_corpus_that_is_left_out_does_not_help_to_predict_itself():
    x, y = np.arange(5.0), np.array([0, 2, 4, 6, 20.0])
    assert left_out_errors(x, y)[-1] == pytest.approx(12) and left_out_errors(None, y)[-1] == pytest.approx(17)


def test_the_atlas_of_a_folder(cli, tiny, tmp_path):
    (folder := tmp_path / "my corpora, é").mkdir()
    for size in (1, 2, 3, 4):
        write_prose(folder / f"v1.{size}.JSONL", count=70, seed=size, sentences=(1, 1, 3, 2 + size))
    (folder / "README.md").write_text("About these files.")
    (folder / "stored").symlink_to(build(write_prose(tmp_path / "e.jsonl", count=70), name="e", vocab_size=512).folder)
    sweep = "train", "+sweep=atlas", f"corpora={folder}", *(o for o in tiny if not o.startswith("corpus")), "steps=2"
    assert "all 10, one after another" in cli(*sweep, "seed=0", "dry_run=true").succeeded()
    assert "10 finished" in cli(*sweep, "seed=0").succeeded()
    configs = [manifest(run)["config"] for run in cli.runs()]
    assert sorted({config["corpus"]["name"] for config in configs}) == ["e", "v1.1", "v1.2", "v1.3", "v1.4"]
    assert {config["model"]["indexing"] for config in configs} == {"global"}

    last = next(run for run in cli.runs() if manifest(run)["config"]["corpus"]["name"] == "v1.4")
    (last / "run.json").write_text(json.dumps(manifest(last) | {"best_validation_loss": 1, "last_validation_loss": 9}))

    chosen = {"well": {"min_documents": 2}, "corpus_stats": {}}
    settings = EvaluateSettings(runs=str(tmp_path / "runs"), checkpoint="last", **FEW | {"bootstrap_draws": 0})
    results = evaluate(settings, choose_analyses(chosen))
    table = results.table.query("run == ''")
    gaps, text = values(table, "gap_within"), values(table.query("model == 'random_axial'"), "depth_true")
    assert values(table, "atlas_gap") == pytest.approx(gaps) and values(table, "atlas_text") == pytest.approx(text)
    assert values(table, "atlas_coordinate") == pytest.approx(values(table, "gap_true"))
    for name in ("repeat_well", "length_mean"):
        expected = stats.spearmanr(values(table, name), gaps)[0]
        assert values(table, f"gap_by_{name}_rho") == pytest.approx([expected])
    overfitted = table[table["note"].str.contains("overfitted", na=False)]["quantity"]
    assert "gap_by_repeat_well_p" in set(overfitted) and overfitted.str.startswith("spread").any()
    best = table.set_index("quantity").loc["gap_best_rho"]
    assert abs(best["value"]) == table[table["quantity"].str.fullmatch("gap_by_.*_rho")]["value"].abs().max()
    assert "predict the depth across corpora?" in best["question"]
    assert best["verdict"] == "too little data"  # from one seed
    analysis, findings = results.findings[1]
    (shown,) = analysis.figures(findings)
    assert shown.name == "atlas" and len(shown.figure.axes[0].texts) == 5
    assert [len(table.rows) > 0 for table in analysis.tables(findings)] == [True, True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["corpora=[.,wikitext2]"], "there is no wikitext2. For ours, use corpus=a,b"),
        (["corpora=empty"], "is empty"),
        (["corpora=.", "corpus=wikitext2"], "Give corpus=text"),
    ],
)
def test_corpora_that_cannot_be_used_are_named(cli, tmp_path, overrides, message):
    (tmp_path / "empty").mkdir()
    assert message in " ".join(cli("train", "+sweep=atlas", *overrides).failed().split())


def test_prepare_prints_the_repeat_well_that_the_analysis_gives(cli, prose, trained):
    options = "scale=tiny", "corpus=text", f"corpus.path={prose}", "evaluation.max_documents=8"
    (row,) = analyze(trained(), "corpus_stats").query("quantity == 'repeat_well'").itertuples()
    assert f"Repeat well: {row.value:+.3f} [{row.ci_low:+.3f}, " in cli("prepare", *options).succeeded()
