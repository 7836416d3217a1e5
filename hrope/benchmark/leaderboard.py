"""The built-in encodings: the setting that a trial searches for each, and their published results.

`leaderboard.csv` has a line for each encoding and score of a trial at the default settings: the mean, the lowest and
the highest score of the seeds, and the values that the search chose. docs/study/publish.py writes that file.
"""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

LEADERBOARD_FILE = Path(__file__).with_name("leaderboard.csv")
_BASES = [100, 10_000]
# By model, the one setting to which it is sensitive. RoPE is everyone's baseline, and so gets the finest search.
SEARCHED: dict[str, dict[str, list[Any]]] = {
    "rope": {"model.axes.token.base": [10, 100, 1000, 10_000]},
    "rope_2d": {"model.encoding.base": [100, 1000, 10_000]},
    "fox": {"model.encoding.gate_bias": [0.0, 5.0]},
    "t5": {"model.encoding.scale": [1, 8]},
    **{name: {"model.axes.token.base": _BASES} for name in ("hierarchical", "hierarchical_nested", "partial_rope")},
    **{name: {"model.encoding.base": _BASES} for name in ("p_rope", "pope", "hope", "rnope", "bipe", "auto_2d")},
}
# A control is searched as its model is, also where it is named by itself.
SEARCHED["random_axial"] = SEARCHED["hierarchical"]
SEARCHED["random_rope_2d"] = SEARCHED["rope_2d"]
SEARCHED["random_bipe"] = SEARCHED["bipe"]


@cache
def leaderboard() -> pd.DataFrame:
    return pd.read_csv(LEADERBOARD_FILE)
