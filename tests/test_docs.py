import re
import runpy

import pandas as pd

from helpers import ROOT


def test_the_tables_of_the_results_pages_are_those_of_their_csv_files():
    script = runpy.run_path(str(ROOT / "docs/study/publish.py"))
    for page in script["PAGES"]:
        text = page.read_text(encoding="utf-8")
        assert "<!-- table:" in text and script["filled"](page) == text


def test_every_local_link_leads_to_a_file_and_a_heading():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page.name


def test_the_leaderboards_parts_are_corrected_together(tmp_path):
    script, file = runpy.run_path(str(ROOT / "docs/study/publish.py")), tmp_path / "leaderboard.csv"
    part = pd.read_csv(ROOT / "docs/study/convolution.csv").query("model in ('rope', 'fox')")
    part = part.assign(p_value=part["p_value"].mask(part["question"].notna(), 0.03), n_seeds=5)
    verdicts = []
    for corpus in ("first", "first", "second"):  # a part that is added again replaces itself
        script["_add_part"](part.assign(corpus=corpus), file)
        verdicts.append(pd.read_csv(file).dropna(subset="p_value")[["p_holm", "verdict"]].to_numpy().tolist())
    assert verdicts == [[[0.03, "yes"]], [[0.03, "yes"]], [[0.06, "not significant"]] * 2]
    table = script["_leaderboard"](script["Scores"](pd.read_csv(file).fillna({"run": "", "verdict": ""})))
    assert table.splitlines()[0] == "| Encoding | `first` | `second` | Parameters | Speed |"
    assert table.splitlines()[3].startswith("| `fox` | 0.83 | 0.83 | +130 |")
