"""The outputs of an evaluation: the terminal's summary, the report's folder, and the runs in wandb."""

import base64
import io
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd

from hrope.core.files import safe_name
from hrope.evaluation.engine import Results
from hrope.evaluation.plots import RC, ReportFigure
from hrope.evaluation.tables import Table, joined, wrapped
from hrope.report.findings import Block, all_blocks, findings_table, opening
from hrope.report.folder import replace_files
from hrope.report.sections import compared, contrast_numbers, not_applicable, search_table, sections
from hrope.runs.folder import installed_versions
from hrope.runs.tracking import Tracker, wandb_description

_TITLE = "How these models use position and document structure"
_TERMINAL_LINES = 46
_FORMULA = re.compile(r"^(?=[=+\-@\t\r])")


def print_report(results: Results) -> None:
    """Print all findings if there is room, and otherwise the main ones. Of two models, print only as many as fit."""
    every = all_blocks(results, only_main=False)
    main = all_blocks(results, only_main=True)
    fewer = [main[:count] for count in range(len(main), 0, -1)]
    if len(results.study.groups) > 2:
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
        yield from search_table(results).lines(notes=False)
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
    _log_to_wandb(results, out, [out / name for name in files if name.endswith(".png")])
    return out / "report.html"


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
    files |= {_tex_file(table): table.latex().encode() for table in tables if table.rows}
    contrasts = contrast_numbers(results)
    if len(contrasts):
        files["tables/contrasts.csv"] = csv_text(contrasts.astype({"n_documents": "Int64"})).encode()

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("hrope.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = pages.get_template("report.html.jinja").render(
        title=f"The effect of {compared(results)}" if compared(results) else _TITLE,
        results=results,
        opening=opening(results),
        main_figure=next((figures[name] for name in ("contrasts", "within", *figures) if name in figures), None),
        findings=findings,
        sections=sorted(folded, key=lambda section: not section.is_asked_for),
        images={name: base64.b64encode(files[f"figures/{name}.png"]).decode() for name in figures},
        tex=_tex_file,
        terms={term: meaning for analysis, _ in results.findings for term, meaning in analysis.terms.items()},
        settings=json.dumps(results.settings.model_dump(mode="json"), indent=1, ensure_ascii=False),
        versions=installed_versions(),
    )
    return files | {"report.html": page.encode(errors="replace")}


def _tex_file(table: Table) -> str:
    return f"tables/{safe_name(table.name)}.tex"


def _log_to_wandb(results: Results, out: Path, images: list[Path]) -> None:
    """Log a wandb run with the numbers of each evaluated run, then one with the figures and the whole table."""
    config = results.settings.model_dump(mode="json")
    tracker = Tracker(results.settings.logger, out)

    # A run's results stand beside its config, so that any result can be plotted against any setting.
    # They are those that are one number each, under names such as well/u_star or task/accuracy/2.
    scalars = results.rows.query("value.notna() and stands_alone and layer.isna()")
    scalars = scalars.drop_duplicates(["run", "analysis", "quantity", "x"], keep=False)  # geometry's go by axis
    for run in results.runs:
        description = wandb_description(run.manifest, run.folder, job_type="results")
        description["config"]["evaluated"] = config | {"step": run.step, "corpus": run.corpus.info.settings.name}
        rows = scalars[scalars["run"] == run.name].itertuples()
        named = {joined("/", row.analysis, row.quantity, row.at and f"{row.x:g}"): row.value for row in rows}
        tracker.start(**description)
        tracker.log({"step": run.step} | named)

    def figures_and_table() -> dict[str, Any]:
        import wandb

        cells = results.table.astype(object).where(pd.notna, None)
        logged = {f"figures/{path.stem}": wandb.Image(str(path)) for path in images}
        return logged | {"results": wandb.Table(columns=list(cells), data=cells.to_numpy().tolist())}

    tracker.start(name=f"evaluate-{out.name}", group="evaluate", job_type="evaluate", config=config)
    tracker.log(figures_and_table)
    tracker.finish(0)
