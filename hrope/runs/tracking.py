"""Log to wandb without ever prompting, waiting long or ending the job. wandb's own settings hold."""

import csv
import os
import secrets
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hrope.config import LoggerSettings
from hrope.core.errors import log
from hrope.core.processes import within_deadline
from hrope.runs.folder import Inputs, Manifest
from hrope.runs.identity import identity, name_parts, readable_name

_START_SECONDS = 30
_FINISH_SECONDS = 120
_LONGEST_TAG = 64  # wandb's limit
_LONGEST_GROUP = 128  # wandb's limit


def logged_in() -> bool:
    """Whether wandb has credentials for its server. Neither the server nor the user is asked."""
    import wandb

    return wandb.login(prompt=False, verify=False)


def under_agent() -> bool:
    """Whether `wandb agent` started this process."""
    return "WANDB_SWEEP_ID" in os.environ


def wandb_description(manifest: Manifest, folder: Path, job_type: str = "train") -> dict[str, Any]:
    """Return the name, group, tags and config under which wandb shows a run. A group holds the seeds of one model."""
    settings = manifest.config
    tables = settings.model_dump(mode="json")
    config = tables | manifest.model_dump(include={*Inputs.model_fields, "parameters"})
    if under_agent():  # the agent replaces the tables `model` and `corpus` by the names that it chose
        config["settings"] = tables
    words = "-".join(filter(None, (readable_name(settings), settings.variant)))
    key = identity(settings, manifest, without=["seed"])  # tells apart the groups that have the same words
    return {
        "name": " ".join(filter(None, (folder.name, settings.variant))),
        "group": f"{words[: _LONGEST_GROUP - 7]}-{key[:6]}",
        "job_type": job_type,
        "tags": name_parts(settings),
        "config": config | {"folder": folder.name},
    }


class Tracker:
    """Logs to one wandb run after another. With another logger, and after a failure of wandb, it does nothing."""

    def __init__(self, settings: LoggerSettings, folder: Path) -> None:
        self.settings = settings
        self.folder = folder
        self.run: Any = None
        self._offline_folder = ""  # quoted for a shell

    @cached_property
    def _modes(self) -> list[Any]:
        """The modes of wandb that are still worth a try, the preferred one first."""
        if self.settings.name != "wandb":
            return []
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb

            chosen = {} if self.settings.mode == "auto" else {"mode": self.settings.mode}
            mode = wandb.setup(wandb.Settings(silent=True, **chosen)).settings.mode
            if mode == "disabled":
                return []
            if mode not in ("offline", "dryrun"):
                if logged_in():
                    return [mode, "offline"]
                log.info("You are not logged in to wandb. After `wandb login`, runs go online.")
        except Exception as error:
            log.warning(f"wandb stays offline ({error}).")
        return ["offline"]

    def start(
        self,
        name: str,
        group: str,
        job_type: str,
        config: dict[str, Any],
        tags: Iterable[str] = (),
        continues: str | None = None,
    ) -> None:
        """Start a run, such as one of `wandb_description`. Online, go on with the run whose id is `continues`."""
        self._finish_run(0)
        while self._modes and self.run is None:
            mode = self._modes[0]
            # Offline parts of a run that shared an id would overwrite each other on sync. An agent gives the id itself.
            if mode == "offline" or under_agent():
                continues = None
            try:
                import wandb

                own = wandb.setup(wandb.Settings(silent=True)).settings  # from the environment and the settings files
                all_tags = *tags, *self.settings.tags, *(own.run_tags or ())
                self.run = wandb.init(
                    name=own.run_name or name,
                    group=own.run_group or group,
                    job_type=own.run_job_type or job_type,
                    tags=list(dict.fromkeys(tag[:_LONGEST_TAG] for tag in all_tags if tag)),
                    config=config,
                    project=self.settings.project or own.project or "hrope",
                    entity=self.settings.entity,
                    dir=os.getenv("WANDB_DIR") or self.folder,
                    mode=mode,
                    id=None if under_agent() else continues or secrets.token_hex(6),
                    resume="allow" if continues else None,
                    settings=wandb.Settings(init_timeout=_START_SECONDS, silent=True, console="off"),
                )
                self.run.define_metric("*", step_metric="step")
                if mode == "offline":
                    self._offline_folder = shlex.quote(str(Path(self.run.dir).parents[1]))
                elif job_type != "results":
                    log.info(f"wandb: {self.run.url}")
            except Exception as error:
                log.warning(f"Could not start wandb {mode} ({error}). The files on disk have every number.")
                self._modes.pop(0)
                _tear_down()

    def log(self, values: Mapping[str, Any] | Callable[[], Mapping[str, Any]]) -> None:
        """`values` may be a function, for values whose making needs wandb too."""
        if self.run is None:
            return
        try:
            self.run.log(dict(values() if callable(values) else values))
        except Exception as error:
            log.warning(f"wandb failed ({error}) and is now off. The files on disk have every number.")
            self.finish(1)

    def log_past(self, metrics_file: Path) -> None:
        """Send the rows of a run's metrics.csv to a wandb run that has not seen them."""
        with suppress(FileNotFoundError), metrics_file.open(newline="", encoding="utf-8") as file:
            for row in csv.DictReader(file):
                self.log({key: int(text) if text.isdigit() else float(text) for key, text in row.items() if text})

    def finish(self, exit_code: int) -> None:
        """End the run, and wandb's helper process."""
        if self.settings.name != "wandb":
            return
        self._finish_run(exit_code)
        self._modes = []
        _tear_down()
        if place := self._offline_folder:
            log.info(f"wandb is offline. To view: wandb leet {place}  To upload: wandb sync {place}/offline-run-*")
            self._offline_folder = ""

    def _finish_run(self, exit_code: int) -> None:
        try:
            if run := self.run:
                self.run = None
                within_deadline(lambda: run.finish(exit_code), _FINISH_SECONDS)
        except Exception as error:
            log.warning(f"wandb did not finish ({error}). `wandb sync` uploads the rest.")
            self._modes = []


def _tear_down() -> None:
    """End wandb's helper process. If even that fails, there is nothing left to try."""
    with suppress(Exception):
        import wandb

        within_deadline(wandb.teardown)
