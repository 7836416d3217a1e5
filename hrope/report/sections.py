"""The folded parts of the report: one for each analysis, then those that draw on them all."""

from typing import NamedTuple

from hrope.evaluation.engine import Results
from hrope.evaluation.tables import Table, TableLine, listing, sentence
from hrope.report import contrasts, published, search, steps
from hrope.report.findings import all_blocks, blocks, findings_table
from hrope.runs.differences import partition


class Section(NamedTuple):
    key: str  # under which `figures.by_section` has its figures
    title: str
    tables: list[Table]


def sections(results: Results) -> list[Section]:
    compared = findings_table(results, [b for b in all_blocks(results, True) if b[1][0].comparison], "contrasts", False)
    found = [Section("contrasts", f"What does {contrasts.setting(results)} change?", [compared])]
    found.append(Section("search", "At which value is each model taken?", [search.table(results)]))
    for analysis, own in results.findings:
        title = analysis.title or own.name
        verdicts = findings_table(results, list(blocks(own, title)), f"{own.name}_findings", brief=False)
        found.append(Section(f"of {own.name}", title, [verdicts, *analysis.tables(own)]))
    gaps = results.rows.query("model != '' and control != '' and baseline == '' and is_titled and stands_alone")
    found += [
        Section(
            "effects",
            "How large is each effect?",
            [listing("gaps", "All gaps", gaps.replace({"axis": {"paragraph": ""}}).itertuples())],
        ),
        Section("training", "What happens during training?", list(steps.tables(results))),
        Section("published", "What did the paper find?", [published.table(results)]),
        Section("skipped", "What could not be measured?", [not_applicable(results)]),
    ]
    return [section._replace(tables=[table for table in section.tables if table.rows]) for section in found]


def _reason(row: TableLine) -> str:
    return next(str(flag) for flag in reversed(row.flags) if not flag.is_caveat)


def not_applicable(results: Results) -> Table:
    skipped = results.rows.query("status == 'not_applicable' and run == ''").itertuples()
    rows: list[list[str] | str] = [
        [
            ", ".join(dict.fromkeys(" less ".join(filter(None, (row.model, row.control))) for row in same)),
            sentence(_reason(same[0])),
        ]
        for same in partition(skipped, _reason)
    ]
    return Table("not_applicable", "Not applicable", ["model", "why"], rows)
