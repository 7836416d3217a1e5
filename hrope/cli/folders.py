"""The commands that take run folders: hrope-runs, hrope-explore and hrope-export.

hrope-runs and --help need no torch, so the other two commands import it inside their functions.
"""

import json
import secrets
import shutil
from contextlib import suppress
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from rich.filesize import decimal

from hrope.cli.arguments import command, parse_folders
from hrope.config import Checkpoint
from hrope.core.console import print_table, printable
from hrope.core.errors import HropeError, log, unknown_choice
from hrope.core.files import atomic_write
from hrope.core.settings import Settings, parse_settings
from hrope.runs.differences import as_written, in_short, sort_key, varying
from hrope.runs.identity import readable_name
from hrope.runs.listing import VERIFIED_BYTES, Listed, clean, files_below, list_runs, peers_by_run

_RUNS_USAGE = f"""\
List the runs below some folders, with what differs between them, their status, validation loss, date and size.

  hrope-runs runs/ [more folders or globs] [filters] [sort=key] [plot=file] [json=false] [clean=false] [verify=false]

filters      keep the runs with one of the listed values: model=rope,cope status=finished optim.lr=0.001
sort=key     orders by such a key, or by validation_loss, step, date or own_bytes. sort=-date puts the newest first.
plot=file    draws the learning curves, also of unfinished runs, into a .png, .pdf or .svg file.
json=true    prints a list of objects, for scripts.
clean=true   removes resume.pt from finished runs, and lets them share one copy of their held-out text.
             It never touches weights, measurements or an unfinished run.
verify=true  checks the checksums of runs above {decimal(VERIFIED_BYTES)} too."""


_RUNS_OPTIONS = "json", "clean", "verify", "sort", "plot"


class RunsSettings(Settings):
    as_json: bool = Field(default=False, alias="json")
    clean: bool = False
    verify: bool = False
    sort: str = "folder"
    plot: Annotated[str, Field(pattern=r"\.(png|pdf|svg)$")] | None = None


@command
def runs(argv: list[str]) -> int:
    """List the runs below some folders, and free what the finished runs no longer need."""
    folders, options = parse_folders(argv, _RUNS_USAGE)
    folders = folders or ["runs"]
    settings = parse_settings(RunsSettings, {key: options.pop(key) for key in _RUNS_OPTIONS if key in options})
    listed = _chosen(list_runs(folders, settings.verify), options, settings.sort)
    removed = _clean([run.folder for run in listed if run.status == "finished"]) if settings.clean else {}
    records = [_record(run) | {"removed": removed.get(run.folder, {})} for run in listed]
    if settings.as_json:
        print(json.dumps(records, indent=1))
    elif listed:
        _print_runs(listed, records)
    else:
        print(printable(f"No run under {', '.join(folders)}{' passes the filters' if options else ''}."))
    if settings.plot:
        _plot(listed, Path(settings.plot).expanduser())
    return 0


def _chosen(listed: list[Listed], filters: dict[str, str], sort: str) -> list[Listed]:
    """Keep the runs that pass all the filters, and sort them. A run without a value to sort by comes last."""
    tables = {run: run.settings | _record(run) for run in listed}
    known = set().union(*tables.values())
    by = sort.removeprefix("-")
    for key in {*filters, by}.difference(known, ["folder"]):
        raise unknown_choice("key", key, [*_RUNS_OPTIONS, *known])
    for key, values in filters.items():
        listed = [run for run in listed if as_written(tables[run].get(key)) in map(as_written, values.split(","))]
    listed = sorted(listed, key=lambda run: sort_key(tables[run].get(by)), reverse=sort != by)
    return sorted(listed, key=lambda run: tables[run].get(by) is None)


def _plot(listed: list[Listed], path: Path) -> None:
    """Draw the learning curves. The seeds of one model share a style."""
    from hrope.evaluation.plots import Palette
    from hrope.report.curves import learning_curves

    curves = [
        (run.names["corpus"], f"{readable_name(run.manifest.config)} {_in_words(run.differences)}", run.folder)
        for run in listed
        if run.manifest
    ]
    figure = learning_curves(curves, Palette({}, [label for _, label, _ in curves]))
    if not figure:
        raise HropeError("There is no curve to plot: that needs a listed run that has logged a step.")
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=150)


def _in_words(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={in_short(value)}" for key, value in settings.items())


def _clean(folders: list[Path]) -> dict[Path, dict[str, int]]:
    """Clean some finished runs. Return for each run what was removed, with its bytes."""
    peers = peers_by_run(folders)
    removed = {}
    for folder in folders:
        removed[folder], why_kept = clean(folder, peers.get(folder, []))
        for what, size in removed[folder].items():
            log.info("%s", printable(f"Removed from {folder}: {what} ({decimal(size)})"))
        if why_kept:
            log.warning("%s", printable(f"{folder} keeps its checkpoint. {why_kept}"))
    log.info("Freed %s.", decimal(sum(size for sizes in removed.values() for size in sizes.values())))
    return removed


def _record(run: Listed) -> dict[str, Any]:
    """What json=true prints of a run."""
    manifest = run.manifest
    stats = [stat for _, stat in files_below(run.folder)]
    saved = manifest and datetime.fromtimestamp((run.folder / "run.json").stat().st_mtime)
    return {
        "folder": str(run.folder),
        **run.names,
        "differences": run.differences,
        "status": run.status,
        "step": manifest and manifest.step,
        "steps": manifest and manifest.config.steps,
        "validation_loss": manifest and manifest.last_validation_loss,
        "date": saved and f"{saved:%Y-%m-%d %H:%M:%S}",
        "command": manifest and manifest.command,
        "own_bytes": sum(stat.st_size for stat in stats if stat.st_nlink == 1),
        "shared_bytes": sum(stat.st_size for stat in stats if stat.st_nlink > 1),
        "verified": run.verified,
        "note": run.note,
    }


def _print_runs(listed: list[Listed], records: list[dict[str, Any]]) -> None:
    varying_names = varying([run.names for run in listed if run.manifest])
    width = shutil.get_terminal_size((120, 0)).columns
    rows = []
    for run, record in zip(listed, records, strict=True):
        config = run.manifest and run.manifest.config
        differences = run.differences
        # A folder that the user has renamed no longer shows the run's model, corpus and seed.
        if config and not run.folder.name.startswith(readable_name(config, f"seed{config.seed}") + "-"):
            differences = {name: run.names[name] for name in varying_names} | differences
        loss = record["validation_loss"]
        rows.append(
            [
                f"{run.folder}\n{_in_words(differences)}".strip(),
                run.status,
                f"{record['step']}/{record['steps']}" if config else "",
                "" if loss is None else f"{loss:.4f}",
                (record["date"] or "")[:-3],
                decimal(record["own_bytes"]),
            ]
        )
    sizes = {(stat.st_dev, stat.st_ino): stat.st_size for run in listed for _, stat in files_below(run.folder)}
    count = f"{len(listed)} runs" if len(listed) > 1 else "1 run"
    title = f"{count}, {decimal(sum(sizes.values()))} with each shared file counted once"
    print_table(title, ["run", "status", "step", "val loss", "saved", "own size"], rows, width)
    for run in listed:
        if run.note:
            print(printable(f"{run.folder}: {run.note}"))  # on one line, so that its paths can be copied
    if unverified := sum(run.status == "finished" and not run.verified for run in listed):
        print(f"Of {unverified} large run(s), only the files' sizes were checked. verify=true checks their checksums.")


class ExportSettings(Settings):
    checkpoint: Checkpoint = "last"
    allow_code: bool = False  # whether a run may import the outside encoding or label rule that it names


class ExploreSettings(ExportSettings):
    port: int = Field(default=8000, ge=0, le=65535)  # 0: any free one
    device: str = "cpu"


_EXPLORE_USAGE = """\
Look at the attention of trained runs in a browser, and edit their paragraph boundaries.

  hrope-explore runs/ [more folders] [port=8000] [checkpoint=last] [device=cpu] [allow_code=false]

Open the URL that it prints, whose access token keeps other users of this machine out. port=0 takes any free port.
From another machine, tunnel to it: ssh -L 8000:127.0.0.1:8000 <host>"""


@command
def explore(argv: list[str]) -> int:
    """Serve a page that shows the attention of some runs."""
    folders, options = parse_folders(argv, _EXPLORE_USAGE)
    settings = parse_settings(ExploreSettings, options)

    from hrope.core.devices import choose_device
    from hrope.explorer.server import listen, serve
    from hrope.explorer.views import Explorer
    from hrope.runs.run import find_runs

    with listen(settings.port) as listener, suppress(KeyboardInterrupt):
        usable, left_out = find_runs(folders or ["runs"], settings.checkpoint, settings.allow_code)
        for run in usable:
            run.device = choose_device(settings.device, "device")
        explorer = Explorer(usable, left_out)
        for notice in explorer.notices:
            log.warning("%s", notice)
        port = listener.getsockname()[1]
        access_token = secrets.token_hex(24)
        print(f"Open http://127.0.0.1:{port}/?token={access_token} in a browser. Ctrl-C stops it.", flush=True)
        serve(explorer, listener, access_token)
    return 0


_EXPORT_USAGE = """\
Write a run as a folder that transformers and lm-evaluation-harness load with trust_remote_code=True.

  hrope-export runs/<run> exported/ [checkpoint=last] [allow_code=false]

checkpoint is last, best or a step. A run with your own encoding or label rule needs allow_code=true, and the file
that holds that code is copied into the folder."""


@command
def export(argv: list[str]) -> int:
    """Write a run as a folder that transformers loads."""
    folders, options = parse_folders(argv, _EXPORT_USAGE)
    settings = parse_settings(ExportSettings, options)
    if len(folders) != 2:
        raise HropeError(
            f"Name one run's folder and then the folder to write. Settings are key=value.\n\n{_EXPORT_USAGE}"
        )
    if not find_spec("transformers"):
        raise HropeError("Exporting needs transformers. Install hrope with its `pretrained` extra.")

    from hrope.export.folder import export, limits
    from hrope.runs.run import load_run

    run = load_run(folders[0], **settings.model_dump())
    needed_modules = export(run, Path(folders[1]))
    if run.manifest.status != "finished":
        log.warning("This run is unfinished: %s at step %d.", run.manifest.status, run.manifest.step)
    if needed_modules:
        log.warning("A machine that loads it also needs these Python modules: %s.", ", ".join(needed_modules))
    print(printable(" ".join([f"Exported {run.name} at step {run.step} to {folders[1]}.", *limits(run)])))
    return 0
