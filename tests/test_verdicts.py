"""Random measurements go through the real statistics and the real report, and all outputs must agree."""

import html
import json
import re
import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest

from helpers import analyze, manifest
from hrope import HropeError
from hrope.analyses import choose_analyses
from hrope.config import EvaluateSettings
from hrope.evaluation.engine import evaluate
from hrope.evaluation.measurement import Request
from hrope.evaluation.verdicts import Question, judge
from hrope.report.outputs import print_report, write_report
from hrope.report.sections import Section
from hrope.stats.within import REACH, SIZE

DOCUMENTS, CASES = 12, 6
YES_ABOVE = {"merge", "merge_true_gap"}


def random_data(rng):
    """In place of `Request.result`. Effects are near the size of their noise, and some cells are empty."""
    effect = cache(lambda *_: rng.choice([-0.6, -0.12, -0.06, 0, 0.1], p=[0.3, 0.3, 0.2, 0.1, 0.1]))
    share = cache(lambda _: rng.choice([0.1, 0.7, 1], p=[0.15, 0.45, 0.4]))

    def data(request):
        kind = type(request.measurement).__name__
        model = request.subject.description
        size = effect(kind, model.model, model.settings["model.indexing"])
        values = size + rng.normal(0, 0.004) + rng.normal(0, 0.1, DOCUMENTS)
        present = 1.0 * (rng.random(DOCUMENTS) < share(kind))
        if kind == "HeldOutLoss":
            return {"nats": (3 + values) * 50, "tokens": np.full(DOCUMENTS, 50), "bytes": np.full(DOCUMENTS, 99)}
        if kind == "WellCells":
            k, counts = np.arange(18), np.ones((DOCUMENTS, 4, 18), int) * 30 * present[:, None, None].astype(int)
            return {"sums": counts * values[:, None, None] * np.sin(k * np.pi / 6), "counts": counts}
        if kind == "WithinProducts":
            products = np.tile(np.eye(SIZE), (DOCUMENTS, 2, 2, 1, 1))
            products[..., -1] = values[:, None, None, None]
            return {"products": (products.T * present).T, "pairs": (np.ones((REACH, 2, 2, 1)) * present).T}
        splits = present * (rng.random(DOCUMENTS) < 0.7)
        merge, split = (np.outer(values * counts, [1, 1, 1]) for counts in (present, splits))
        return {"merge": merge, "merge_count": present, "split": split, "split_count": splits}

    return data


def page_tables(source):
    """Each table's header, its lines of cells, and its notes."""
    for table, notes in re.findall(r'<table>(.*?)</table>\s*<p class="notes">(.*?)</p>', source, re.S):
        rows = (re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row) for row in table.split("</tr>"))
        header, *lines = ([" ".join(html.unescape(re.sub("<.*?>", "", c)).split()) for c in row] for row in rows)
        yield header, [line for line in lines if len(line) == len(header)], html.unescape(notes)


def check_verdicts(table):
    repeats = table[table["note"].str.contains("tested once", na=False)]
    joined = {*repeats["question"], *repeats["note"].str.extract("tested once, under '(.*?\\?)'")[0]}
    for question, rows in table.groupby("question"):
        if question in joined:  # their family is tested in `test_a_difference_is_tested_once`
            continue
        tested = sorted(rows["p_value"].dropna())
        for row in rows.itertuples():
            if row.verdict == "not comparable":
                assert row.status != "ok" and "they differ in" in row.note
            elif row.verdict == "too little data":
                assert "seed=0,1,2" in row.note if row.n_seeds == 1 else np.isnan(row.ci_low) and "set " in row.note
            elif row.verdict == "equivalent":
                assert "loss" in row.quantity and abs(row.value) < 0.02 and "within 0.02 either way" in row.note
            else:
                holm = max((len(tested) - rank) * p for rank, p in enumerate(tested) if p <= row.p_value)
                excludes = row.ci_low > 0 or row.ci_high < 0
                assert row.n_seeds > 1 and row.p_holm == pytest.approx(min(1, holm))
                assert excludes == (row.p_value < 0.05) and (row.verdict == "not significant") == (holm >= 0.05)
                assert ("not corrected" in str(row.note)) == (excludes and holm >= 0.05)
                if row.verdict != "not significant":
                    right_side = (row.value > 0) == (row.quantity in YES_ABOVE)
                    assert (row.verdict == "yes") == (right_side or " change the " in question)
    wells = table.query("quantity == 'u_star'").set_index("model")["status"]
    for gap in table.query("quantity == 'gap' and status != 'unsupported'").itertuples():
        assert (gap.status != "no_well") == (wells[gap.model] == wells[gap.control] == "ok")


def check_page(table, source):
    """Every estimate with an interval is a row of results.csv, and has that row's sample size, verdict and p."""
    checked = set()
    for header, lines, notes in page_tables(source):
        for line in lines:
            cells = dict(zip(header, line, strict=True))
            estimates = [cell for cell in line if re.match(r"\S+ \[\S+, \S+\]|no well|no estimate", cell)]
            for place, cell in enumerate(estimates):
                if "[" not in cell or len(estimates) < len(cells.get("documents", "").split(" / ")):
                    continue
                numbers = list(map(float, re.findall(r"[-+]?[\d.]+", cell)[:3]))
                tolerance = 0.051 if max(numbers) >= 100 else 0.00051
                rows = table[np.isclose(table[["value", "ci_low", "ci_high"]], numbers, 0, tolerance).all(axis=1)]
                for name in ("documents", "seeds"):
                    sizes = (cells.get(name) or re.search(rf"{name.capitalize()}: (\d+)", notes)[1]).split(" / ")
                    assert int(sizes[place % len(sizes)]) in set(rows[f"n_{name}"])
                if cells.get("verdict"):
                    words = {"better": "yes", "worse": "no", "undecided": "not significant"}
                    rows = rows[rows["verdict"] == words.get(cells["verdict"], cells["verdict"])]
                    checked |= set(rows.index)
                    p = float(cells.get("p", "").lstrip("<") or "nan")
                    assert np.isclose(rows["p_holm"], p, 0, 0.001, equal_nan=True).any()
    assert checked == set(table.dropna(subset=["verdict", "ci_low"]).index)


def test_every_output_tells_the_same_story_about_random_results(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hrope.evaluation.engine.measure_all", lambda *_: None)
    # Figures take most of a report's time, and show no verdict.
    monkeypatch.setattr("hrope.report.sections.Section", lambda title, tables, *_: Section(title, tables))
    chosen = choose_analyses({"loss": {}, "well": {"min_documents": 4}, "interventions": {}})
    met = set()
    for case in range(CASES):
        rng = np.random.default_rng(case)
        monkeypatch.setattr(Request, "result", random_data(rng))
        variants = [[], ["model.indexing=nested"]][: 1 + (case == 0)]
        arms = [(f"model={model}", *variant) for model in ("hierarchical", "random_axial") for variant in variants]
        if case == 1:
            arms[1] += ("model.indexing=nested",)
        runs = tuple(str(trained(*arm, f"seed={seed}")) for arm in arms for seed in range(1 + (rng.random() < 0.85)))
        compare = "model.indexing" if len(variants) > 1 else None
        settings = EvaluateSettings(runs=runs, compare=compare, max_documents=DOCUMENTS, bootstrap_draws=0)
        results = evaluate(settings, chosen)
        source = write_report(results, tmp_path).read_text()
        print_report(results)
        printed, table = capsys.readouterr().out, pd.read_csv(tmp_path / "results.csv").query("run.isna()")

        check_verdicts(table)
        check_page(table, source)
        latex = "".join(file.read_text() for file in tmp_path.glob("tables/findings*.tex"))
        latex = latex.replace("$-$", "-").replace(r"\raggedright", "")
        for line in next(page_tables(source))[1]:
            numbers = re.match(r"[^(]*", line[1])[0].strip()
            for text in (printed, latex.replace("{[}", "[").replace("{]}", "]")):
                assert re.search(f"{re.escape(numbers)}.*{line[-1]}", text)
        for text in (printed, latex, source):
            assert not re.search(r"\b(nan|unsupported|no_well|None)\b|<NA>", text)
        met |= {*table["verdict"], *table["status"]}
        met |= {"corrected"} if table["note"].str.contains("not corrected").any() else set()
    assert met >= {
        "yes",
        "no",
        "not significant",
        "too little data",
        "not comparable",
        "no_well",
        "unsupported",
        "corrected",
    }


def by_model(run, window):
    own = run.description.model == "hierarchical"
    return {"score": 2.0 * own + 0.001 * float(window.tokens.float().mean()) + 0.01 * run.seed * own}


def test_an_evaluation_without_any_number_is_refused(trained):
    with pytest.raises(HropeError, match="no numbers"):
        analyze(trained(), [])


def test_a_users_own_analysis_gets_verdicts(trained):
    runs = [trained(f"model={model}", f"seed={seed}") for model in ("hierarchical", "random_axial") for seed in (0, 1)]
    gap = analyze(runs, {"mine": {"_target_": "test_verdicts.by_model"}}).set_index("quantity").loc["score_gap"]
    assert (gap["question"], gap["verdict"]) == ("Does score differ from the control's?", "yes")
    assert gap["p_value"] == pytest.approx(2 / np.pi * np.arctan(0.005 / 2.005), rel=1e-3)  # Student's t with 1 degree


def test_a_difference_is_tested_once_and_only_where_its_question_applies(trained):
    runs = [trained(f"model={model}", f"seed={seed}") for model in ("hierarchical", "rope", "t5") for seed in (0, 1)]
    table = analyze(runs, ["loss", "well"], compare="model", baseline="rope", min_documents=3)
    judged = table[table["verdict"] != ""].assign(size=table["value"].abs().round(10))
    tested = judged[judged["p_holm"].notna() & judged["value"].notna()]
    assert tested["size"].is_unique and len(tested) < len(judged)
    losses = judged.query("analysis == 'loss'")
    assert losses.dropna(subset="p_holm")["quantity"].tolist() == ["loss_contrast"] * 2
    assert losses.query("quantity == 'loss_gap'")["note"].str.contains("tested once, under 'Is the loss better").all()
    assert (judged["verdict"] == "not significant").groupby(judged["size"]).nunique().max() == 1
    parts = table.query("quantity == 'gap_true'").set_index("model")
    assert parts["status"].to_dict() == {"hierarchical": "ok", "t5": "not_applicable"} and parts["verdict"]["t5"] == ""


def test_questions_that_share_a_difference_are_corrected_as_one_family():
    rows = pd.DataFrame({"quantity": list("aabb"), "sides": ["x", "y", "x", "z"], "value": [1, 2, -1, 3.0]})
    rows = rows.assign(p=[0.02, 0.3, 0.02, 0.001], status="ok", stands_alone=True, flags=[()] * 4, margin=0, p_beyond=1)
    rows = rows.assign(
        **dict.fromkeys(("run", "x_title", "corpus", "model", "control", "note", "question", "verdict"), "")
    )
    rows = rows.assign(**dict.fromkeys(("x", "ci_low", "ci_high", "p_value", "p_holm"), np.nan))
    found = judge(rows.assign(is_task=False, needs_seeds=False), [Question(name, name, "above") for name in "ab"])
    assert found["p_holm"].tolist() == pytest.approx([0.04, 0.3, np.nan, 0.003], nan_ok=True)
    assert found["verdict"].tolist() == ["yes", "not significant", "no", "yes"]


def test_a_loss_within_the_margin_is_equivalent(trained):
    runs = [trained(f"model={name}", f"seed={seed}") for name in ("hierarchical", "random_axial") for seed in range(3)]

    def gap(**margin):
        return analyze(runs, "loss", margin=margin).query("quantity == 'loss_gap'").iloc[0]

    default = gap()
    reach = max(-default.ci_low, default.ci_high)
    assert default.verdict == gap(loss=reach).verdict == "equivalent" and reach < 0.02
    assert "equivalent" not in (gap(loss=abs(default.value)).verdict, gap(loss=0).verdict)


def test_if_any_run_has_overfitted_all_are_measured_at_their_best(trained, tmp_path, messages):
    for model, step in (("hierarchical", 2), ("random_axial", 4)):
        original = trained(f"model={model}", "snapshots=[2]", "tag=early")
        folder = shutil.copytree(original, tmp_path / original.name)
        if step == 2:
            shutil.copy(folder / "snapshots/step-2.safetensors", folder / "best.safetensors")
            (folder / "run.json").write_text(json.dumps(manifest(folder) | {"best_validation_loss": 1}))
    table = analyze(tmp_path, "loss").query("quantity in ('loss', 'loss_gap')")
    assert table["step"].tolist()[:2] == [2, 4] and set(table["status"]) == {"ok"} and "overfitted" in messages.text
    assert set(analyze(tmp_path, "loss", checkpoint="last")["step"]) == {4}
