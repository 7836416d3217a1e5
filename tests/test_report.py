import html.parser
import math
import re
from dataclasses import replace

import pandas as pd
import pytest
from matplotlib.figure import Figure

import hrope
import hrope.analyses
from helpers import FEW
from hrope.analyses import analysis_class, choose_analyses
from hrope.analyses.well.flags import LIMITED_BY
from hrope.config import EvaluateSettings
from hrope.evaluation.engine import evaluate
from hrope.evaluation.findings import Findings
from hrope.evaluation.plots import Palette
from hrope.evaluation.rows import COLUMNS, NOT_MATCHED, Flag
from hrope.evaluation.tables import Table
from hrope.report.outputs import write_report
from hrope.report.tables import latex

NAME = "=<img src=x>$\\frac_&%"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_whole_study_in_one_command(cli, trained, tmp_path):
    from helpers import as_text, made_up_documents, write_lines
    from hrope.cli.arguments import quoted

    rows = [{"text": as_text(d).replace(".", " <script>x</script>.")} for d in made_up_documents(60)]
    corpus = f"corpus.path={write_lines(tmp_path / 'a.jsonl', rows)}", "corpus.name=wikitext2"
    folders = [
        trained(*corpus, f"model={m}", f"seed={seed}") for m in ("hierarchical", "random_axial") for seed in (0, 1)
    ]
    folders.append(trained(*corpus, "model=learned", f"model.name={quoted(NAME)}"))
    arguments = (
        "evaluate",
        f"runs=[{','.join(map(str, folders))}]",
        "out=out",
        "logger=none",
        "max_windows=1",
        "bootstrap_draws=100",
    )
    output = cli(
        *arguments, "analysis.well.min_documents=3", "analysis.shuffle.permutations=1", "workers=2"
    ).succeeded()
    assert "<img" in output and "Each model less its control" in output
    assert max(len(line) for line in output.splitlines() if not line.startswith("Report: ")) <= 100

    table = pd.read_csv(tmp_path / "out/results.csv")
    promised = "analysis corpus model run step quantity x value ci_low ci_high n_documents n_seeds status"
    assert " ".join(table.columns).startswith(promised) and "'" + NAME in set(table["model"])
    assert set(table["analysis"]) == {
        "loss",
        "well",
        "interventions",
        "dose",
        "shuffle",
        "substitution",
        "corpus_stats",
        "heads",
    }
    assert {"u", "u_star", "u_min", "location", "gap"} <= set(table[table["analysis"] == "well"]["quantity"])
    assert table[table["status"].isin(["no_well", "unsupported"])]["value"].isna().all()
    assert table[table["n_seeds"] == 2]["run"].isna().all()

    page = Page((tmp_path / "out/report.html").read_text())
    assert not page.tags & {"script", "link"} and all(source.startswith("data:image/png") for source in page.sources)
    assert all(text in page.text for text in (NAME, "Is the well deeper", "-0.481", "at another scale (ours: tiny)"))
    source = (tmp_path / "out/report.html").read_text()
    verdicts = [html.unescape(verdict) for verdict in re.findall("<strong>(.*?)</strong>", source)]
    assert {"No verdict from one seed.", "Not applicable."} < set(verdicts)
    assert all(verdict in " ".join(output.split()) for verdict in verdicts)
    (two_back,) = table.query("quantity == 'u_within' and x == 2 and model == 'hierarchical' and n_seeds == 2")["value"]
    assert f"tokens two paragraphs back get {abs(math.exp(two_back) - 1):.0%}" in page.text.partition("Terms")[0]
    assert "-0.481" in page.text.partition("Appendix")[2] and "-0.481" not in output
    assert not [f for f in (tmp_path / "out").rglob("*.*") if b"script" in f.read_bytes() and f.suffix != ".pdf"]
    assert "documents only" in (tmp_path / "out/tables/curve.tex").read_text()
    assert "not applicable" in (tmp_path / "out/tables/interventions.tex").read_text()
    for name in ("within", "well", "dose", "effects", "heads_u_min", "heads_merge", "training", "passage"):
        assert (tmp_path / f"out/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"out/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert (
        r"=\textless{}img src=x\textgreater{}\$\textbackslash{}frac\_\&\%"
        in (tmp_path / "out/tables/loss.tex").read_text()
    )

    (tmp_path / "out/figures/mine.png").touch()
    assert "Measuring" not in cli(*arguments, "analysis=loss").succeeded()
    assert {file.stem for file in (tmp_path / "out/figures").iterdir()} == {"training", "mine"}


def test_the_position_figures_come_as_matplotlib_figures(trained):
    runs = [trained("model.context=64", f"model={name}") for name in ("hierarchical", "sinusoidal")]
    figures = hrope.figures(
        runs, ["geometry", "embeddings", "length", "retrieval"], points=20, span=8, max_documents=4, workers=1
    )
    steps = {
        f"geometry_{name}"
        for name in ("gram", "agreement", "spectrum", "fit", "perturbed", "layers", "transport", "angles")
    }
    assert steps | {"embeddings", "length", "retrieval"} <= figures.keys()
    for name, place in (("length", 64), ("retrieval", 64 - 2 * 8)):
        assert [(text.get_text(), text.xy[0]) for text in figures[name].axes[0].texts] == [("training length", place)]
    for figure in figures.values():
        panels = [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]
        assert isinstance(figure, Figure) and all(ax.get_xlabel() and ax.get_ylabel() for ax in panels)


def answer_to(analysis, flags=(), seeds=3, **quantities):
    rows = []
    for quantity, (low, high, *status) in quantities.items():
        row = {"analysis": analysis, "quantity": quantity, "value": (low + high) / 2, "ci_low": low, "ci_high": high}
        rows.append(
            dict.fromkeys(COLUMNS, "") | row | {"status": (*status, "ok")[0], "n_documents": 9, "n_seeds": seeds}
        )
    table = pd.DataFrame(rows).assign(x=0.05, interval_caveat="", flags=[flags] * len(rows))
    (answer,) = analysis_class(analysis)().answers(Findings(table, None, [], None))
    return answer


@pytest.mark.parametrize(
    ("analysis", "quantities", "expected"),
    [
        ("well", {"gap": (-0.3, -0.1), "gap_u_min": (0.1, 0.2)}, "Yes, deeper."),
        ("well", {"gap": (0.1, 0.3), "gap_u_min": (-0.3, -0.1)}, "No, shallower."),
        ("well", {"gap": (-0.3, 0.01), "gap_u_min": (-0.3, -0.1)}, "Unresolved."),
        ("well", {"gap": (math.nan, math.nan, "no_well"), "gap_u_min": (-0.3, -0.1)}, "Its curve goes lower."),
        ("well", {"spread_ratio": (0.9, 9)}, "Unresolved."),
        ("interventions", {"merge": (0.1, 0.2), "split": (-0.2, -0.1)}, "Yes: a merge raises"),
        ("interventions", {"merge": (-0.2, -0.1), "split": (0.1, 0.2)}, "Yes: a merge lowers"),
        ("interventions", {"merge": (0.1, 0.2), "split": (-0.2, 0.1)}, "Unresolved."),
        ("shuffle", {"u_star_change": (-0.03, 0.07), "u_min_change": (0.1, 0.2)}, "Unresolved."),
        (
            "substitution",
            {"periodic_minus_real": (1, 2), "random_minus_periodic": (-2, -1), "constant_minus_random": (1, 2)},
            "No.",
        ),
        ("loss", {"loss_gap": (0.01, 0.02)}, "No, worse."),
        ("loss", {"loss_gap": (-0.02, -0.01), "seeds": 1}, "No verdict from one seed."),
        ("loss", {"loss_gap": (-0.02, -0.01), "flags": (NOT_MATCHED("steps"),)}, "Not comparable."),
        ("well", {"gap_true": (-0.3, -0.1)}, "Yes."),
        ("well", {"gap_within": (0.1, 0.3)}, "No, less far."),
        ("interventions", {"merge": (0, 0, "not_applicable"), "split": (0, 0, "not_applicable")}, "Not applicable."),
        ("interventions", {"merge_true_gap": (0.1, 0.2)}, "Yes, more."),
        ("length", {"loss_beyond_gap": (-0.2, -0.1)}, "Yes, better."),
        ("retrieval", {"saved_far_gap": (-0.2, -0.1)}, "No, worse."),
    ],
)
def test_answers_follow_the_intervals(analysis, quantities, expected):
    assert answer_to(analysis, **quantities).verdict.startswith(expected)


def test_an_unresolved_gap_in_depth_comes_with_advice():
    flags = (LIMITED_BY("seeds"),)
    found = answer_to("well", flags, gap_true=(-0.3, 0.1), more_documents_true=(0, 0), more_seeds_true=(7, 7))
    assert found.evidence.endswith("Limited by seeds. About 7 more seeds would resolve a gap of 0.05.")


def test_a_warning_follows_its_flag_and_not_its_wording():
    reworded = replace(NOT_MATCHED, sentence="unlike in {}")("optim.lr")
    unmatched = answer_to("loss", (reworded,), loss_gap=(0.01, 0.02))
    assert unmatched.verdict == "Not comparable." and "Unlike in optim.lr" in unmatched.evidence
    lookalike = Flag("other", "not matched: they differ in {}")("nothing")
    assert answer_to("loss", (lookalike,), loss_gap=(0.01, 0.02)).verdict == "No, worse."


def test_a_new_module_among_the_analyses_brings_its_own_figure_table_and_verdict(trained, tmp_path, monkeypatch):
    (tmp_path / "count.py").write_text("""
from hrope.analyses.loss import HeldOutLoss, Loss
from hrope.evaluation.findings import answer
from hrope.evaluation.plots import ReportFigure, panels
from hrope.evaluation.rows import mean_rows
from hrope.stats.intervals import Term

class Count(Loss):
    name = "count"

    def summarise(self, study, groups, pairs):
        def terms(subject):
            return [Term(tokens := study.data(subject, HeldOutLoss())["tokens"], tokens > 0)]
        return mean_rows(study, groups, "tokens", terms)

    def answers(self, findings):
        return [answer("How long?", row, "Long enough.", "Counted") for row in findings.pooled().itertuples()]

    def tables(self, findings):
        return [findings.table("count", "Tokens a document", {"tokens": "tokens"})]

    def figures(self, findings):
        return [ReportFigure("count", "An empty panel.", panels(["tokens"])[0])]
""")
    monkeypatch.setattr("hrope.analyses.__path__", [*hrope.analyses.__path__, str(tmp_path)])
    monkeypatch.setattr("hrope.analyses.NAMES", ["count"])
    results = evaluate(
        EvaluateSettings(runs=(str(trained()), str(trained("seed=1"))), **FEW), choose_analyses({"count": {}})
    )
    page = write_report(results, tmp_path / "out").read_text()
    assert all(text in page for text in ("How long?", "Long enough.", "Tokens a document", "An empty panel."))


def test_a_model_keeps_its_colour_whatever_stands_beside_it():
    variants = dict.fromkeys(["random_axial [a=1]", "random_axial [a=2]"], "random_axial")
    few, many = Palette({"random_axial": "random_axial"}), Palette({"mine": "mine", "rope": "rope"} | variants)
    assert few["random_axial"]["color"] == many["random_axial [a=2]"]["color"] != many["mine"]["color"]
    assert many["random_axial [a=1]"] != many["random_axial [a=2]"]


def test_latex_has_true_minus_signs_and_no_accidental_options():
    assert r"{[}a{]}-b & $-$0.5 {[}$-$0.7, +0.1{]} \\" in latex(
        Table("", "", ["x", "y"], [["[a]-b", "-0.5 [-0.7, +0.1]"]])
    )
