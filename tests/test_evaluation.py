import math
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import hrope
from data_modules.heldout import HeldOutDocument
from data_modules.store import Split
from data_modules.store.stream import join_paragraphs
from helpers import FEW, analyze, values, write_prose
from hrope.analyses import choose_analyses
from hrope.analyses.well.fits import WellCells
from hrope.config import EvaluateSettings
from hrope.evaluation import attention
from hrope.evaluation.engine import evaluate
from hrope.model.transformer import Block
from hrope.runs.run import Run


def test_attention_analyses_run_no_head_and_a_second_evaluation_no_model(sharp, monkeypatch):
    folder, names = sharp(), ["well", "shuffle", "interventions", "dose", "heads"]
    with torch.profiler.profile(record_shapes=True) as profile:
        first = analyze(folder, names, min_documents=2, max_documents=3)
    products = [event.input_shapes for event in profile.events() if re.search("mm|linear", event.name)]
    assert products and not [
        shapes for shapes in products if 512 in {n for shape in shapes for n in shape}
    ]  # the vocabulary
    monkeypatch.setattr(Block, "project", None)
    second = analyze(
        folder, names, max_documents=3, min_documents=3, min_pairs=50, fit_range=3, estimator="linear", seed=1
    )
    assert values(first, "merge") == values(second, "merge") and values(first, "u") != values(second, "u")
    with pytest.raises(TypeError):
        analyze(folder, "well", split="validation")


@pytest.mark.parametrize("model", ["random_axial", "alibi"])
def test_a_shared_pass_over_padded_batches_gives_what_each_analysis_gives_alone(sharp, monkeypatch, model):
    folder, names = sharp(f"model={model}"), ["loss", "well", "interventions", "dose", "substitution", "heads"]
    sample = {"max_documents": 4, "max_windows": 4}
    alone = pd.concat([hrope.analyze(folder, name, **FEW | sample) for name in names], ignore_index=True)
    shutil.rmtree(folder / "measurements")
    passes, whole = [], Run.log_attention_by_layer
    monkeypatch.setattr(Run, "log_attention_by_layer", lambda *given: passes.append(given[2:4]) or whole(*given))
    monkeypatch.setattr(attention, "windows_at_once", lambda subject: 64)
    shared = hrope.analyze(folder, names, **FEW | sample)
    np.testing.assert_allclose(shared["value"], alone["value"], atol=1e-4)
    batches = [coords for coords, first_query in passes if len(coords) > 1 and not first_query]
    assert len(batches) == (2 if model == "random_axial" else 1)  # the second is fed the true labels
    assert len(batches[0]) > 4 and (batches[0][:, -1] == batches[0][:, -2]).all(dim=1).any()  # some window was padded


def test_every_layer_is_written_to_the_same_tensor(trained):
    run = hrope.load_run(trained())
    window = next(run.windows())
    assert (
        len({layer.data_ptr() for layer in list(run.log_attention_by_layer(window.tokens, window.coords[None]))}) == 1
    )


def test_an_interrupted_measurement_continues_and_a_damaged_part_is_measured_again(sharp, monkeypatch):
    folder, measured, measure = sharp(), [], WellCells.measure_with

    def counting(self, others, subject, documents):
        for document, arrays in zip(documents, measure(self, others, subject, documents), strict=True):
            if len(measured) == 20 and "interrupted" not in measured:
                measured.append("interrupted")
                raise KeyboardInterrupt
            measured.append(document.name)
            yield arrays

    monkeypatch.setattr(WellCells, "measure_with", counting)
    with pytest.raises(KeyboardInterrupt):
        analyze(folder, "well", max_documents=24)
    table = analyze(folder, "well", max_documents=24)
    assert len(measured) == 21 + 8
    min(folder.glob("measurements/*/*.npz")).write_bytes(b"PK")
    assert analyze(folder, "well", max_documents=24).equals(table) and len(measured) == 21 + 8 + 16


def test_memory_does_not_grow_with_the_windows_of_a_document(trained):
    run = hrope.load_run(trained())
    split = run.corpus.split("test")

    def peak_bytes(copies):
        stream = join_paragraphs(split.document(0).paragraphs() * copies)
        document = HeldOutDocument("long", "", Split(stream, split.folder), 0, None)
        with torch.profiler.profile(profile_memory=True) as profile:
            WellCells(axis="paragraph", displacements=16).measure(run, document)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return np.cumsum([event.self_cpu_memory_usage for event in events]).max()

    assert 256 * 256 * 4 < peak_bytes(8) < 1.2 * peak_bytes(2)


def test_groups_are_labelled_by_what_differs_and_unmatched_pairs_are_flagged(trained, tmp_path):
    folders = [trained(f"model={m}", f"seed={seed}") for m in ("hierarchical", "random_axial") for seed in (0, 1)]
    folders += [
        trained("seed=2"),
        trained("model.axes.paragraph.top=2"),
        trained("model=rope"),
        trained("model=sentence_axial"),
    ]
    _, damaged, unfinished = (
        shutil.copytree(folders[0], tmp_path / name) for name in ("copy", "damaged", "unfinished")
    )
    (damaged / "last.safetensors").write_bytes(b"broken")
    (unfinished / "run.json").write_text((unfinished / "run.json").read_text().replace('"finished"', '"running"'))
    results = evaluate(
        EvaluateSettings(runs=tuple(map(str, [*folders, tmp_path])), **FEW), choose_analyses({"loss": {}})
    )
    rows = results.table[results.table["run"] == ""]
    assert {(r.model, r.n_seeds, r.interval) for r in rows[rows["quantity"] == "loss"].itertuples()} >= {
        ("hierarchical [paragraph.top=1]", 3, "documents and seeds"),
        ("hierarchical [paragraph.top=2]", 1, "documents only"),
        ("random_axial", 2, "documents and seeds"),
    }
    gaps = {
        (r.model[-2], r.control): (r.n_seeds, "not matched" in r.note)
        for r in rows[rows["quantity"] == "loss_gap"].itertuples()
    }
    assert gaps == {
        ("1", "random_axial"): (2, False),
        ("2", "random_axial"): (1, True),
        **{(top, flat): (1, False) for top in "12" for flat in ("rope", "sentence_axial")},
    }
    single = results.table[(results.table["quantity"] == "loss") & (results.table["run"] != "")].set_index("run")[
        "value"
    ]
    differences = [single[folders[seed].name] - single[folders[2 + seed].name] for seed in (0, 1)]
    assert values(rows, "loss_gap")[0] == pytest.approx(np.mean(differences))
    left_out = [warning for warning in results.warnings if warning.startswith("Left out /")]
    assert len(left_out) == 3 and all(word in " ".join(left_out) for word in ("damaged", "Unfinished", "count twice"))
    assert any("leave out the seeds [2]" in warning for warning in results.warnings)


def test_another_corpus_and_another_checkpoint(trained, tmp_path):
    folder = trained("snapshots=[0,2]", "tag=snapshots")
    last, start = (analyze(folder, "loss", checkpoint=checkpoint).iloc[0] for checkpoint in ("last", 0))
    assert (last["step"], start["step"]) == (4, 0) and last["value"] < start["value"] == pytest.approx(
        math.log(512), abs=0.05
    )
    with pytest.raises(hrope.HropeError, match="Choices: last, best, 0, 2, 4"):
        analyze(folder, "loss", checkpoint=3)
    corpus = {"name": "other", "path": str(write_prose(tmp_path / "b.jsonl", count=40, seed=5)), "separators": "drop"}
    other = analyze(folder, "loss", corpus=corpus, checkpoint=[0, "last"]).query("quantity == 'loss'").set_index("step")
    assert set(zip(other["corpus"], other["model"], strict=True)) == {("other", "hierarchical [trained on text]")}
    assert other["value"][4] != last["value"]
    assert other["note"].str.contains("trained with corpus.separators=keep").to_dict() == {0: True, 4: True}


def test_links_that_lead_in_a_circle_do_not_hang_the_search_for_runs(trained, tmp_path):
    (tmp_path / "runs/inner").mkdir(parents=True)
    for link, target in {"inner/up": "..", "inner/again": "..", "inner/run": trained()}.items():
        (tmp_path / "runs" / link).symlink_to(target)
    assert analyze(tmp_path / "runs", "loss")["n_seeds"].tolist() == [1, 1, 1]
