"""A wandb run that never prompts, never waits long and never ends the job. wandb's own settings hold."""

import csv
import logging
import os
import secrets
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hrope.config import LoggerSettings
from hrope.core.processes import within_deadline
from hrope.runs.identity import group_name, name_parts
from hrope.runs.manifest import METRICS_FILE, Inputs, Manifest

log = logging.getLogger("hrope")

_START_SECONDS, _FINISH_SECONDS = 30, 120
_LONGEST_TAG = 64


def logged_in() -> bool:
    """Whether wandb has credentials for its server. It does not ask that server, nor the user."""
    import wandb

    return wandb.login(prompt=False, verify=False)


def under_agent() -> bool:
    """Whether `wandb agent` started this process."""
    return "WANDB_SWEEP_ID" in os.environ


class Tracker:
    """Logs to one wandb run after another. With another logger, and after a failure of wandb, it does nothing."""

    def __init__(self, settings: LoggerSettings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self.run: Any = None
        self._modes: list[str] | None = None if settings.name == "wandb" else []  # those that are worth a try
        self._offline_folder: Path | None = None

    def start(self, continues: str | None = None, **description: Any) -> None:
        """Start a run with these arguments of `wandb.init`. Online, it goes on with the run `continues`."""
        self._finish_run(0)
        if self._modes is None:
            self._modes = self._ask_for_modes()
        while self._modes and self.run is None:
            try:
                self._start(self._modes[0], continues, description)
            except Exception as error:
                log.warning(
                    "Could not start wandb %s (%s). The files on disk have every number.", self._modes[0], error
                )
                self._modes.pop(0)
                _tear_down()

    def _ask_for_modes(self) -> list[str]:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb

            chosen = {} if self.settings.mode == "auto" else {"mode": self.settings.mode}
            mode = wandb.setup(wandb.Settings(silent=True, **chosen)).settings.mode
            if mode in ("disabled", "offline", "dryrun"):
                return [] if mode == "disabled" else ["offline"]
            if logged_in():
                return [mode, "offline"]
            log.info("You are not logged in to wandb. After `wandb login`, runs go online.")
        except Exception as error:
            log.warning("wandb stays offline (%s).", error)
        return ["offline"]

    def _start(self, mode: Any, continues: str | None, description: dict[str, Any]) -> None:
        import wandb

        own = wandb.setup(wandb.Settings(silent=True)).settings  # from the environment and wandb's settings files
        tags = (*description.get("tags", ()), *self.settings.tags, *(own.run_tags or ()))
        # Offline segments of a run that shared an id would overwrite each other on sync. An agent gives the id.
        continues = None if mode == "offline" or under_agent() else continues
        self.run = wandb.init(
            name=own.run_name or description["name"],
            group=own.run_group or description["group"],
            job_type=own.run_job_type or description["job_type"],
            tags=list(dict.fromkeys(tag[:_LONGEST_TAG] for tag in tags if tag)),
            config=description["config"],
            project=self.settings.project or own.project or "hrope",
            entity=self.settings.entity,
            dir=os.environ.get("WANDB_DIR") or self.folder,
            mode=mode,
            id=None if under_agent() else continues or secrets.token_hex(6),
            resume="allow" if continues else None,
            settings=wandb.Settings(init_timeout=_START_SECONDS, silent=True, console="off"),
        )
        self.run.define_metric("*", step_metric="step")
        if mode == "offline":
            self._offline_folder = Path(self.run.dir).parents[1]
        elif description["job_type"] != "results":
            log.info("wandb: %s", self.run.url)

    @property
    def online_id(self) -> str | None:
        return self.run.id if self.run is not None and not self.run.offline else None

    def log(self, values: Mapping[str, Any] | Callable[[], Mapping[str, Any]]) -> None:
        """`values` may be a function, where making them needs wandb too."""
        if self.run is None:
            return
        try:
            self.run.log(dict(values() if callable(values) else values))
        except Exception as error:
            log.warning("wandb failed (%s) and is now off. The files on disk have every number.", error)
            self.finish(1)

    def log_past(self, folder: Path) -> None:
        """Send the rows of a run's metrics.csv to a wandb run that has not seen them."""
        if (folder / METRICS_FILE).is_file():
            with (folder / METRICS_FILE).open(newline="", encoding="utf-8") as file:
                for row in csv.DictReader(file):
                    self.log({key: int(text) if text.isdigit() else float(text) for key, text in row.items() if text})

    def finish(self, exit_code: int) -> None:
        """End the run, and wandb's helper process."""
        if self._modes is None or self.settings.name != "wandb":
            return
        self._finish_run(exit_code)
        self._modes = []
        _tear_down()
        if folder := self._offline_folder:
            self._offline_folder, place = None, shlex.quote(str(folder))
            log.info("wandb is offline. To view: wandb leet %s  To upload: wandb sync %s/offline-run-*", place, place)

    def _finish_run(self, exit_code: int) -> None:
        run, self.run = self.run, None
        try:
            if run is not None:
                within_deadline(lambda: run.finish(exit_code=exit_code), _FINISH_SECONDS)
        except Exception as error:
            log.warning("wandb did not finish (%s). `wandb sync` uploads the rest.", error)
            self._modes = []


def wandb_description(manifest: Manifest, folder: Path, job_type: str = "train") -> dict[str, Any]:
    """The name, group, tags and config under which wandb shows a run."""
    settings = manifest.config
    config = settings.model_dump(mode="json") | manifest.model_dump(include={*Inputs.model_fields, "parameters"})
    if under_agent():  # it replaces our tables `model` and `corpus` by the names that it chose
        config["settings"] = settings.model_dump(mode="json")
    return {
        "name": " ".join(filter(None, (folder.name, settings.variant))),
        "group": group_name(settings, manifest),
        "job_type": job_type,
        "tags": name_parts(settings),
        "config": config | {"folder": folder.name},
    }


def _tear_down() -> None:
    """End wandb's helper process. If even that fails there is nothing left to try."""
    try:
        import wandb

        within_deadline(wandb.teardown)
    except Exception as error:
        log.debug("wandb.teardown failed: %s", error)
