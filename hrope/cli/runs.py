"""hrope-runs: list the runs below some folders, and free what the finished ones no longer need."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from pydantic import Field
from rich.filesize import decimal

from hrope.cli.arguments import command
from hrope.core.console import print_table, printable
from hrope.core.errors import HropeError
from hrope.core.settings import Settings, parse_settings
from hrope.runs.identity import in_short, readable_name
from hrope.runs.listing import NAMED, VERIFIED_BYTES, Listed, list_runs
from hrope.runs.storage import clean, files_below, peers_by_run

log = logging.getLogger("hrope")

_HELP = f"""List the runs below some folders, with what differs between them, their status, validation loss and size.

  hrope-runs runs/ [more folders or globs] [json=false] [clean=false] [verify=false]

json=true    prints a list of objects, for scripts.
clean=true   removes resume.pt from finished runs, and lets them share one copy of their held-out text.
             It never touches weights, measurements or an unfinished run.
verify=true  checks the checksums of runs above {decimal(VERIFIED_BYTES)} too."""


class RunsSettings(Settings):
    as_json: bool = Field(default=False, alias="json")
    clean: bool = False
    verify: bool = False


@command
def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    words = [word.removeprefix("runs=") for word in argv]
    if odd := [word for word in words if word.startswith("-") or not word]:
        raise HropeError(f"Cannot read '{odd[0]}'. Give folders, and settings such as json=true. See --help.")
    options = [word for word in words if re.fullmatch(r"\w+=[^/]*", word) and not Path(word).exists()]
    places = [word for word in words if word not in options] or ["runs"]
    settings = parse_settings(RunsSettings, dict(option.split("=", 1) for option in options))
    runs = list_runs(places, settings.verify)
    removed = _clean([run.folder for run in runs if run.status == "finished"]) if settings.clean else {}
    records = [_record(run) | {"removed": removed.get(run.folder, {})} for run in runs]
    if settings.as_json:
        print(json.dumps(records, indent=1))
    elif runs:
        _print(runs, records)
    else:
        print(printable(f"No run under {', '.join(places)}."))
    return 0


def _clean(folders: list[Path]) -> dict[Path, dict[str, int]]:
    peers, removed = peers_by_run(folders), {}
    for folder in folders:
        removed[folder], why_kept = clean(folder, peers.get(folder, []))
        for what, size in removed[folder].items():
            log.info("%s", printable(f"Removed from {folder}: {what} ({decimal(size)})"))
        if why_kept:
            log.warning("%s", printable(f"{folder} keeps its checkpoint. {why_kept}"))
    log.info("Freed %s.", decimal(sum(size for sizes in removed.values() for size in sizes.values())))
    return removed


def _record(run: Listed) -> dict[str, Any]:
    manifest, stats = run.manifest, [stat for _, stat in files_below(run.folder)]
    return {
        **{"folder": str(run.folder), **run.names, "differences": run.differences, "status": run.status},
        "step": manifest and manifest.step,
        "steps": manifest and manifest.config.steps,
        "validation_loss": manifest and manifest.last_validation_loss,
        "own_bytes": sum(stat.st_size for stat in stats if stat.st_nlink == 1),
        "shared_bytes": sum(stat.st_size for stat in stats if stat.st_nlink > 1),
        **{"verified": run.verified, "note": run.note},
    }


def _print(runs: list[Listed], records: list[dict[str, Any]]) -> None:
    names = [name for name in NAMED if len({run.names[name] for run in runs if run.manifest}) > 1]
    rows = []
    for run, record in zip(runs, records, strict=True):
        config, loss = run.manifest and run.manifest.config, record["validation_loss"]
        is_named = not config or run.folder.name.startswith(readable_name(config, f"seed{config.seed}") + "-")
        differences = {name: run.names[name] for name in names if not is_named} | run.differences
        rows.append(
            [
                run.folder,
                " ".join(f"{key}={in_short(value)}" for key, value in differences.items()),
                run.status,
                f"{record['step']}/{record['steps']}" if config else "",
                "" if loss is None else f"{loss:.4f}",
                *(decimal(record[key]) if record[key] else "" for key in ("own_bytes", "shared_bytes")),
            ]
        )
    sizes = {(stat.st_dev, stat.st_ino): stat.st_size for run in runs for _, stat in files_below(run.folder)}
    title = f"{len(runs)} run{'s' * (len(runs) > 1)}, {decimal(sum(sizes.values()))} with each shared file counted once"
    print_table(title, ["run", "differs in", "status", "step", "validation loss", "own size", "shared"], rows)
    for run in (run for run in runs if run.note):
        print(printable(f"{run.folder}: {run.note}"))
    if unverified := sum(run.status == "finished" and not run.verified for run in runs):
        print(f"Of {unverified} large run(s), only the files' sizes were checked. verify=true checks their checksums.")
