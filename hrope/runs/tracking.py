"""A wandb run that never prompts, never waits long and never ends the job."""

import logging
import netrc
import os
import secrets
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from data_modules.waiting import within_deadline
from hrope.config import LoggerSettings

log = logging.getLogger("hrope")

_START_SECONDS, _FINISH_SECONDS = 30, 120


def logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


class Tracker:
    """With `logger=none`, and after any failure of wandb, it does nothing."""

    def __init__(self, settings: LoggerSettings, folder: Path, **description: Any) -> None:
        self._run: Any = None
        mode = os.environ.get("WANDB_MODE", "auto") if settings.mode == "auto" else settings.mode
        if settings.name == "none" or mode == "disabled":
            return
        if mode == "online" and not logged_in():
            log.warning("wandb stays offline because you are not logged in. Run `wandb login` first.")
        modes = ["online", "offline"] if mode in ("auto", "online") and logged_in() else ["offline"]
        for attempt in modes:
            try:
                self._start(settings, folder, attempt, description)
                return
            except Exception as error:
                log.warning("Could not start wandb %s (%s). The files on disk have every number.", attempt, error)
                _tear_down()

    def _start(self, settings: LoggerSettings, folder: Path, mode: Any, description: dict[str, Any]) -> None:
        if mode == "offline":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        tags = [tag[:64] for tag in (*description.get("tags", ()), *settings.tags) if tag]
        description = description | {"tags": tags}
        self._run = wandb.init(
            **description,
            project=settings.project,
            entity=settings.entity,
            dir=folder,
            mode=mode,
            # Segments of a resumed run that shared an id would overwrite each other on sync.
            id=os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else secrets.token_hex(6),
            settings=wandb.Settings(init_timeout=_START_SECONDS, silent=True, console="off"),
        )
        self._run.define_metric("*", step_metric="step")
        if mode == "offline":
            log.info("wandb is offline. To upload: wandb sync %s", shlex.quote(str(Path(self._run.dir).parent)))
        else:
            log.info("wandb: %s", self._run.url)

    def log(self, values: Mapping[str, Any] | Callable[[], Mapping[str, Any]]) -> None:
        """`values` may be a function, where making them needs wandb too."""
        if self._run is None:
            return
        try:
            self._run.log(dict(values() if callable(values) else values))
        except Exception as error:
            log.warning("wandb failed (%s) and is now off. The files on disk have every number.", error)
            self.finish(1)

    def finish(self, exit_code: int) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        try:
            within_deadline(lambda: run.finish(exit_code=exit_code), _FINISH_SECONDS)
        except Exception as error:
            log.warning("wandb did not finish (%s). `wandb sync` uploads the rest.", error)
        _tear_down()


def _tear_down() -> None:
    """End wandb's helper process. If even that fails there is nothing left to try."""
    try:
        import wandb

        within_deadline(wandb.teardown)
    except Exception as error:
        log.debug("wandb.teardown failed: %s", error)
