"""Write an evaluation's folder: results.csv, the figures, the LaTeX tables and report.html."""

import base64
import io
import json
import re
import warnings
from collections.abc import Mapping
from itertools import product
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from hrope.core.files import safe_name
from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC
from hrope.evaluation.tables import Table
from hrope.report import contrasts
from hrope.report.figures import by_section
from hrope.report.findings import all_blocks, findings_table
from hrope.report.folder import replace_files
from hrope.report.latex import latex
from hrope.report.opening import opening
from hrope.report.sections import sections
from hrope.report.wandb_results import log_evaluation
from hrope.runs.manifest import installed_versions

_TITLE = "How these models use position and document structure"
_FORMULA = re.compile(r"^(?=[=+\-@\t\r])")


def csv_text(table: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = [column for column in table if not pd.api.types.is_numeric_dtype(table[column])]
    safe = {column: table[column].map(lambda text: _FORMULA.sub("'", text), na_action="ignore") for column in texts}
    return table.assign(**safe).to_csv(index=False)


def write_report(results: Results, out: Path) -> Path:
    files = {"results.csv": csv_text(results.table).encode()}
    try:
        files |= _render(results)
    finally:  # a fault in a figure must not cost the numbers
        replace_files(out, files)
    log_evaluation(results, out, {Path(name).stem: out / name for name in files if name.endswith(".png")})
    return out / "report.html"


def figure_files(figures: Mapping[str, Figure]) -> dict[str, bytes]:
    """Each named figure as a PNG and as a PDF, by its place in a report's folder."""
    files = {}
    with matplotlib.rc_context(RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for (name, figure), kind in product(figures.items(), ("png", "pdf")):
            figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150)
            figure.set_layout_engine("none")  # the layout is done; the second format reuses it
            files[f"figures/{name}.{kind}"] = buffer.getvalue()
    return files


def _render(results: Results) -> dict[str, bytes]:
    figures = by_section(results)
    drawn = {shown.name: shown for own in figures.values() for shown in own}
    files = figure_files({name: shown.figure for name, shown in drawn.items()})
    findings, folded = findings_table(results, all_blocks(results, main=True)), sections(results)
    tables = findings, *(table for section in folded for table in section.tables)
    files |= {_tex_file(table): latex(table).encode() for table in tables if table.rows}
    if len(numbers := contrasts.numbers(results)):
        files["tables/contrasts.csv"] = csv_text(numbers).encode()

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hrope.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("report.html.jinja").render(
        title=f"The effect of {contrasts.setting(results)}" if results.settings.compared else _TITLE,
        results=results,
        opening=opening(results),
        main_figure=next((drawn[name] for name in ("contrasts", "within", *drawn) if name in drawn), None),
        findings=findings,
        sections=folded,
        figures=figures,
        images={name: base64.b64encode(files[f"figures/{name}.png"]).decode() for name in drawn},
        tex=_tex_file,
        terms={term: meaning for analysis, _ in results.findings for term, meaning in analysis.terms.items()},
        settings=json.dumps(results.settings.model_dump(mode="json"), indent=1, ensure_ascii=False),
        versions=installed_versions(),
    )
    return files | {"report.html": page.encode(errors="replace")}


def _tex_file(table: Table) -> str:
    return f"tables/{safe_name(table.name)}.tex"
