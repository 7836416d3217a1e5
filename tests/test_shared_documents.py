"""Models that are compared see the same held-out documents, and none that any of them was trained on."""

import shutil

import pytest

from helpers import FEW, ROOT, analyze, as_text, build, made_up_documents, write_lines
from hrope.api import _evaluate

TEXTS = [as_text(document) for document in made_up_documents(10, seed=5)]


def segmented(path, **splits):
    rows = [{"split": name, "paragraphs": [[TEXTS[n]]]} for name, numbers in splits.items() for n in numbers]
    return str(write_lines(path, rows))


def test_a_document_that_one_model_was_trained_on_is_left_out_for_all_and_counted(trained, tmp_path):
    common = "corpus=segmented", f"corpus.tokenizer={ROOT / 'tests/formats/2/store/tokenizer.json'}"
    paths = [segmented(tmp_path / f"{n}.jsonl", train=[n, 2], validation=[3], test=[2, 4]) for n in range(2)]
    runs = [trained(*common, f"corpus.path={path}") for path in paths]

    def on(numbers):
        return {"source": "segmented", "path": segmented(tmp_path / "other.jsonl", test=numbers)}

    alone = analyze(runs[0], "loss", corpus=on([0, 1, 5, 6, 7]))  # it is stored, and must not be taken for the next
    both = _evaluate(runs, "loss", FEW | {"corpus": on([0, 1, 5, 6, 7])})
    together, clean = both.table[both.table["run"] == ""], analyze(runs, "loss", corpus=on([5, 6, 7]))
    assert set(alone["n_documents"]) == {4} and set(together["n_documents"]) == {3}
    assert together["value"].tolist() == pytest.approx(clean["value"].tolist())
    assert any("Left out 2 of the 5 test documents" in notice for notice in both.warnings)
    assert any("Left out 1 of the 2 test documents" in notice for notice in _evaluate(runs[0], "loss", FEW).warnings)


def test_a_released_run_finds_its_store_in_the_cache_that_the_evaluation_names(tmp_path):
    old = shutil.copytree(ROOT / "tests/formats/2", tmp_path / "old")
    store = build(None, store=str(shutil.copytree(old / "store", tmp_path / "cache/stores/old")))
    trained_on = store.encoder.tokenizer.decode(store.split("train").document(0).tokens.tolist())
    rows = [{"split": "test", "paragraphs": [[text]]} for text in (trained_on, *TEXTS[:2])]
    corpus = {"source": "segmented", "path": str(write_lines(tmp_path / "a.jsonl", rows))}
    table = analyze(old / "finished", "loss", corpus=corpus, cache_dir=tmp_path / "cache")
    assert set(table["n_documents"]) == {2}
