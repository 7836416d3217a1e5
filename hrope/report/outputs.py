"""The outputs of an evaluation: the terminal's summary, and the report's folder."""

import base64
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from itertools import count, product
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd

from hrope.core.errors import log
from hrope.core.files import check_writable, has_checksum, read_checksums, safe_name, write_json, writing
from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC, ReportFigure
from hrope.evaluation.ranking import ranked_table
from hrope.evaluation.tables import Table, wrapped
from hrope.report.dashboard import MAIN_FIGURES, log_evaluation
from hrope.report.findings import Block, all_blocks, findings_table, opening
from hrope.report.sections import compared, contrast_numbers, not_applicable, rankings, search_table, sections
from hrope.runs.folder import installed_versions

_TITLE = "How these models use position and document structure"
_TERMINAL_LINES = 46
_INDEX_FILE = ".written.json"  # the SHA-256 of each file that we wrote, by name
_FORMULA = re.compile(r"^(?=[=+\-@\t\r])")


def print_report(results: Results) -> None:
    """Print all findings if there is room, and otherwise the main ones. Of two models or below a ranking, fewer."""
    every = all_blocks(results, only_main=False)
    main = all_blocks(results, only_main=True)
    fewer = [main[:count] for count in range(len(main), 0, -1)]
    if len(results.study.groups) > 2 and not any(rankings(results)):
        del fewer[1:]
    for shown in (every, *fewer):
        text = "\n".join(_summary(results, shown))
        if text.count("\n") < _TERMINAL_LINES:
            break
    print(text)
    if len(shown) < len(every):
        print("The report answers further questions.")


def _summary(results: Results, shown: list[Block]) -> Iterator[str]:
    lead, models, details = opening(results)
    yield wrapped(lead)
    for label, text in models.items():
        yield wrapped(f"{label} {text}", "  ", "    ")
    yield from map(wrapped, details)
    yield ""
    if results.study.searches:
        yield from search_table(results).lines()
        yield ""
    if ranked := list(rankings(results)):
        yield from ranked_table("ranking", ranked).lines()
        yield ""
    if shown:
        yield from findings_table(results, shown).lines()
    else:
        for analysis, findings in results.findings:
            for table in analysis.tables(findings):
                yield from table.lines()
    for row in not_applicable(results).rows:
        yield wrapped("Not applicable to {}. {}".format(*row), later="    ")


def write_report(results: Results, out: Path) -> Path:
    """Write results.csv, the figures, the LaTeX tables and report.html, and log them to wandb."""
    files = {"results.csv": csv_text(results.table).encode()}
    try:
        files |= _render(results)
    finally:  # a fault in a figure must not cost the numbers
        replace_files(out, files)
    log_evaluation(results, out, [out / name for name in files if name.endswith(".png")])
    return out / "report.html"


def replace_files(out: Path, files: dict[str, bytes]) -> None:
    """Write a report's files. A full disk leaves the earlier report whole, and two reports never mix."""
    check_writable(out)
    with writing(out), tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as staging:
        for number, (name, content) in enumerate(files.items()):
            (out / name).parent.mkdir(exist_ok=True)
            Path(staging, str(number)).write_bytes(content)
        _make_room(out, files)
        write_json(out / _INDEX_FILE, {name: hashlib.sha256(data).hexdigest() for name, data in files.items()})
        for number, name in enumerate(files):
            shutil.move(Path(staging, str(number)), out / name)


def _make_room(out: Path, names: Iterable[str]) -> None:
    """Delete our own unchanged files, and move any other file that has one of these names to a new subfolder."""
    written = read_checksums(out / _INDEX_FILE)
    for path in (*out.glob("*"), *out.glob("figures/*"), *out.glob("tables/*")):
        checksum = written.get(path.relative_to(out).as_posix())
        if checksum and not path.is_symlink() and has_checksum(path, checksum):
            path.unlink()

    # The file system decides what is in the way, since it may ignore case.
    moved = sorted(name for name in names if os.path.lexists(out / name))
    kept = next(out / f"kept-{n}" for n in count(1) if not os.path.lexists(out / f"kept-{n}"))
    for name in moved:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(out / name, kept / name)
    if moved:
        log.warning("Moved to %s, since they may be your own work: %s.", kept, ", ".join(moved))


def csv_text(table: pd.DataFrame) -> str:
    """Write a table as CSV. A text that a spreadsheet would run as a formula gets an apostrophe in front."""
    return table.replace(_FORMULA, "'").to_csv(index=False)


@matplotlib.rc_context(RC)
def _figure_files(figures: Iterable[ReportFigure]) -> dict[str, bytes]:
    """Render each figure as a PNG and as a PDF, by its place in a report's folder."""
    files = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for (name, _, figure), kind in product(figures, ("png", "pdf")):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=kind, dpi=150)
            figure.set_layout_engine("none")  # the layout is done, and the second format reuses it
            files[f"figures/{name}.{kind}"] = buffer.getvalue()
    return files


def _render(results: Results) -> dict[str, bytes]:
    findings = findings_table(results, all_blocks(results, only_main=True))
    folded = sections(results)
    figures = {shown.name: shown for section in folded for shown in section.figures}
    tables = findings, *(table for section in folded for table in section.tables)

    files = _figure_files(figures.values())
    files |= {name: page.encode() for table in tables if table.rows for name, page in _tex_files(table).items()}
    contrasts = contrast_numbers(results)
    if len(contrasts):
        files["tables/contrasts.csv"] = csv_text(contrasts.astype({"n_documents": "Int64"})).encode()

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hrope.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("report.html.jinja").render(
        title=f"A comparison by {compared(results)}" if compared(results) else _TITLE,
        results=results,
        opening=opening(results),
        main_figure=next((figures[name] for name in (*MAIN_FIGURES, *figures) if name in figures), None),
        findings=findings,
        sections=folded,
        images={name: base64.b64encode(files[f"figures/{name}.png"]).decode() for name in figures},
        tex=_tex_files,
        commands=dict.fromkeys(
            filter(None, [*(run.manifest.command for run in results.runs), os.getenv("HROPE_COMMAND")])
        ),
        terms={term: meaning for analysis, _ in results.findings for term, meaning in analysis.terms.items()},
        settings=json.dumps(results.settings.model_dump(mode="json"), indent=1, ensure_ascii=False),
        versions=installed_versions(),
    )
    return files | {"report.html": page.encode(errors="replace")}


def _tex_files(table: Table) -> dict[str, str]:
    """A file for each page of a table: findings.tex, findings-2.tex, and so on."""
    files = {}
    for number, page in enumerate(table.latex(), start=1):
        ending = f"-{number}" if number > 1 else ""
        files[f"tables/{safe_name(table.name)}{ending}.tex"] = page
    return files
