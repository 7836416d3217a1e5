"""Write an evaluation's folder: results.csv, the figures, the LaTeX tables and report.html."""

import base64
import io
import json
import re
import warnings
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd

from hrope.core.files import safe_name
from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC
from hrope.report import contrasts, prose
from hrope.report.figures import draw
from hrope.report.folder import replace_files
from hrope.report.panels import log_evaluation
from hrope.report.tables import all_tables, latex
from hrope.runs.manifest import installed_versions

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


def _render(results: Results) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    drawn = draw(results)
    with matplotlib.rc_context(RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for shown in drawn:
            for kind in ("png", "pdf"):
                buffer = io.BytesIO()
                shown.figure.savefig(buffer, format=kind, dpi=150)
                shown.figure.set_layout_engine("none")  # the layout is done; the second format reuses it
                files[f"figures/{shown.name}.{kind}"] = buffer.getvalue()
    tables = all_tables(results)
    files |= {f"tables/{safe_name(table.name)}.tex": latex(table).encode() for table in tables}
    if len(numbers := contrasts.numbers(results)):
        files["tables/contrasts.csv"] = csv_text(numbers).encode()

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hrope.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("report.html.jinja").render(
        results=results,
        summary=prose.summary(results),
        questions=prose.questions(results),
        terms=prose.terms(results),
        drawn=[(shown, base64.b64encode(files[f"figures/{shown.name}.png"]).decode()) for shown in drawn],
        tables=tables,
        runs=results.models.astype(object).fillna("").to_dict("records"),
        settings=json.dumps(results.settings.model_dump(mode="json"), indent=1, ensure_ascii=False),
        versions=installed_versions(),
    )
    return files | {"report.html": page.encode(errors="replace")}
