"""Read the CSV files in this folder, and write rows as Markdown."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from hrope.evaluation.tables import estimate

HERE = Path(__file__).parent
REAL, RANDOM, PERIODIC, UNROTATED = "hierarchical", "random_axial", "periodic_axial", "sentence_axial"
PICTURED = "python_stdlib"
AGREEMENT = {
    "default": "nothing",
    "code_prefix": "a line of Python as the prefix",
    "short_prefix": "a prefix of one token",
    "same_ending": "phrases that all end in the same token",
    "mean_pooling": "the mean over a phrase's tokens",
    "one_template": "phrases that differ in one early word",
}

_UNSIGNED = re.compile(r"loss_[a-z]+$|loss$|saved_near$")


class Rows:
    rows: pd.DataFrame

    def where(self, **values: object) -> pd.DataFrame:
        return self.rows[(self.rows[list(values)] == pd.Series(values)).all(axis=1)]


class Results(Rows):
    """The pooled rows of one of the CSV files here."""

    def __init__(self, name: str) -> None:
        table = pd.read_csv(HERE / f"{name}.csv", dtype={"model": str, "control": str})
        self.rows = table[table["run"].isna()].fillna({"model": "", "control": ""})

    def cell(self, quantity: str, signed: bool = True, **values: object) -> str:
        (row,) = self.where(quantity=quantity, **values).itertuples()
        return estimate(row, signed and (quantity == "loss_gap" or not _UNSIGNED.match(quantity)))

    def along(self, setting: str, model: str) -> dict[int, str]:
        """The model's label at each value of a trend's setting, from the smallest up."""
        found = (re.match(rf"{model} \[.*\b{setting}=(\d+).*", label) for label in self.rows["model"])
        return dict(sorted({int(match[1]): match[0] for match in found if match}.items()))

    def trend(self, setting: str, quantity: str, model: str) -> list[str]:
        """A cell for each value of the setting, and then the slope, which is empty if the quantity has none."""
        cells = (self.cell(quantity, model=label) for label in self.along(setting, model).values())
        slopes = self.where(quantity=f"{quantity}_slope", model=model, status="ok").itertuples()
        return [*cells, "".join(map(estimate, slopes))]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "".join("| " + " | ".join(line).replace("*", r"\*") + " |\n" for line in lines)
