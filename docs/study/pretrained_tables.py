"""The tables of docs/pretrained.md."""

import pandas as pd
from rows import AGREEMENT, RANDOM, UNROTATED, Results, markdown

from hrope.evaluation.tables import estimate

_PUBLISHED_GEOMETRY = {  # Qwen2.5-3B, layer 15; transport from layer 20 to 21
    "rank": "42",
    "agreement": "0.99",
    "vector_cosine": "0.912",
    "gram_cosine": "0.941",
    "vector_error": "0.392",
    "gram_error": "0.338",
    "perturbed_mean": "0.895",
    "perturbed_best": "0.907",
    "constant_cosine": "",
    "vector_cosine_block": "",
    "constant_cosine_block": "",
    "transport_reduced_error": "0.0040",
    "transport_full_error": "0.0343",
    "transport_projection_error": "0.0341",
}


def _geometry(models: Results) -> str:
    def cell(quantity: str, report: str, layer: int) -> str:
        return models.cell(quantity, False, report=report, **({} if quantity == "rank" else {"layer": layer}))

    rows = ([f"`{q}`", cell(q, "smollm2", 15), cell(q, "pythia", 3), x] for q, x in _PUBLISHED_GEOMETRY.items())
    return markdown(["Quantity", "SmolLM2-135M, layer 15", "pythia-70m, layer 3", "Published, Qwen2.5-3B"], rows)


def _graft(found: Results, *quantities: str) -> str:
    """A line for each control that `hierarchical` is set against."""

    def cell(quantity: str, control: str) -> str:
        return "".join(map(estimate, found.where(quantity=quantity, status="ok", control=control).itertuples()))

    lines = ([control, *(cell(quantity, control) for quantity in quantities)] for control in (RANDOM, UNROTATED))
    return markdown(["Control", *(f"`{quantity}`" for quantity in quantities)], lines)


def tables() -> dict[str, str]:
    def among(rows: pd.DataFrame, pattern: str) -> pd.DataFrame:
        return rows[rows["quantity"].str.fullmatch(pattern)]

    graft, models = Results("graft"), Results("pretrained")
    return {
        "graft": _graft(graft, "merge_true_gap", "loss_gap"),
        "geometry": _geometry(models),
        "agreement": markdown(
            ["Changed", "Agreement"],
            ([x, models.cell("agreement", False, report=f"agreement_{k}", layer=15)] for k, x in AGREEMENT.items()),
        ),
        "pythia": markdown(
            ["pythia-70m", "Value"],
            (
                [f"U({row.x:.0f})" if row.quantity == "u" else f"`{row.quantity}`", estimate(row)]
                for row in among(models.where(report="pythia"), "u|u_star|u_star_change").itertuples()
            ),
        ),
        "gpt2": markdown(
            ["GPT-2", "Value"],
            (
                [f"`{row.quantity}`" + (f" at {row.x:.0f}" if row.x > 0 else ""), estimate(row, False)]
                for row in among(models.where(report="gpt2"), "variance.*|comp.*|neigh.*|.*_error").itertuples()
                if row.x not in (2, 4, 8, 32)
            ),
        ),
    }
