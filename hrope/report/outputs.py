"""Write an evaluation's folder: results.csv, the figures, the LaTeX tables and report.html."""

import base64
import io
import json
import re
import tempfile
import warnings
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd

from data_modules.disk import atomic_write, safe_name, write_error
from hrope.analyses.evaluate import Results
from hrope.report import figures, position_figures
from hrope.report.answers import questions
from hrope.report.panels import log_evaluation
from hrope.report.style import RC, Palette, Plate
from hrope.report.tables import latex, main_tables, published_table
from hrope.runs.manifest import installed_versions

_INDEX_FILE = ".written.json"
_FORMULA = re.compile(r"^(?=[=+\-@\t\r])")


def check_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise write_error(out, error) from error


def draw(results: Results) -> list[Plate]:
    palette = Palette(results.models["model"])
    with matplotlib.rc_context(RC):
        return [plate for make in (*figures.FIGURES, *position_figures.FIGURES) for plate in make(results, palette)]


def csv_text(table: pd.DataFrame) -> str:
    """A name that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = [column for column in table if not pd.api.types.is_numeric_dtype(table[column])]
    safe = {column: table[column].map(lambda text: _FORMULA.sub("'", text), na_action="ignore") for column in texts}
    return table.assign(**safe).to_csv(index=False)


def write_report(results: Results, out: Path) -> Path:
    _write(out / "results.csv", csv_text(results.table).encode())  # first: a fault in a figure must not cost it
    files: dict[str, bytes] = {}
    plates = draw(results)
    with matplotlib.rc_context(RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for plate in plates:
            for kind in ("png", "pdf"):
                buffer = io.BytesIO()
                plate.figure.savefig(buffer, format=kind, dpi=150)
                plate.figure.set_layout_engine("none")  # the layout is done; the second format reuses it
                files[f"figures/{plate.name}.{kind}"] = buffer.getvalue()
    tables = [table for table in (published_table(results), *main_tables(results)) if table.rows]
    files |= {f"tables/{safe_name(table.name)}.tex": latex(table).encode() for table in tables}

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hrope.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("report.html.jinja").render(
        results=results,
        questions=questions(results.table),
        plates=[(plate, base64.b64encode(files[f"figures/{plate.name}.png"]).decode()) for plate in plates],
        passage=next(
            (exhibit.data["text"].tolist() for exhibit in results.exhibits if exhibit.kind == "passage"), None
        ),
        tables=tables,
        runs=results.models.astype(object).fillna("").to_dict("records"),
        settings=json.dumps(results.settings.model_dump(mode="json"), indent=1, ensure_ascii=False),
        versions=installed_versions(),
    )
    files["report.html"] = page.encode(errors="replace")
    _replace_files(out, files)
    log_evaluation(results, out, {plate.name: out / f"figures/{plate.name}.png" for plate in plates})
    return out / "report.html"


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _replace_files(out: Path, files: dict[str, bytes]) -> None:
    """Also removes what an earlier evaluation wrote here and this one did not, lest it pass for current."""
    try:
        earlier = set(json.loads((out / _INDEX_FILE).read_bytes()))
    except (OSError, ValueError):
        earlier = set()
    for name, content in files.items():
        _write(out / name, content)
    for path in (*out.glob("figures/*"), *out.glob("tables/*")):
        if path.relative_to(out).as_posix() in earlier - files.keys():
            path.unlink()
    _write(out / _INDEX_FILE, json.dumps(sorted(files)).encode())
