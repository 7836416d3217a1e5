"""Write the tables and figures of docs/leaderboard.md, results.md and pretrained.md from the CSV files in this folder.

Given the `reports` folder that the scripts here wrote, first take the results that it has.
"""

import re
import sys
from pathlib import Path

import leaderboard_tables
import matplotlib
import pretrained_tables
import results_tables
from collect import collect
from rows import HERE

from hrope.evaluation.plots import RC

PAGES = {
    HERE.parent / "leaderboard.md": leaderboard_tables.tables,
    HERE.parent / "results.md": results_tables.tables,
    HERE.parent / "pretrained.md": pretrained_tables.tables,
}
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)


def filled(page: Path) -> str:
    tables = PAGES[page]()
    return _TABLE.sub(lambda found: found[1] + tables[found[2]] + found[3], page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        collect(Path(sys.argv[1]))
    with matplotlib.rc_context(RC):
        results_tables.figure().savefig(HERE / "atlas.png", dpi=120)
        leaderboard_tables.figure().savefig(HERE / "leaderboard.png", dpi=120)
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
