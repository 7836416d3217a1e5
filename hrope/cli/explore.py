"""hrope-explore: serve a page that shows the attention of some runs."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field

from hrope.cli.arguments import command
from hrope.config import Checkpoint
from hrope.core.console import show_messages
from hrope.core.settings import Settings, parse_settings

_HELP = """Look at the attention of trained runs in a browser, and edit their paragraph boundaries.

  hrope-explore runs/ [more folders] [port=8000] [checkpoint=last] [device=cpu] [allow_code=false]

Open the URL that it prints, whose access token keeps other users of this machine out. port=0 takes any free port.
From another machine, tunnel to it: ssh -L 8000:127.0.0.1:8000 <host>"""


class ExploreSettings(Settings):
    port: Annotated[int, Field(ge=0, le=65535)] = 8000  # 0: any free one
    checkpoint: Checkpoint = "last"
    device: str = "cpu"
    allow_code: bool = False  # may a run import the outside label rule that it names?


@command
def main(argv: list[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    places = [
        word.removeprefix("runs=")
        for word in argv
        if word.startswith("runs=") or "=" not in word or Path(word).exists()
    ]
    options = dict(word.split("=", 1) for word in argv if word.removeprefix("runs=") not in places)
    settings = parse_settings(ExploreSettings, options)

    from hrope.core.devices import choose_device  # here, so that --help stays quick
    from hrope.explorer.server import listen, serve
    from hrope.explorer.views import Explorer
    from hrope.runs.discovery import find_runs

    with listen(settings.port) as listener, suppress(KeyboardInterrupt):
        runs, left_out = find_runs(places or ["runs"], settings.checkpoint, settings.allow_code)
        for run in runs:
            run.device = choose_device(settings.device, "device")
        explorer = Explorer(runs, left_out)
        for notice in explorer.listing()["notices"]:
            show_messages().warning("%s", notice)
        port, access_token = listener.getsockname()[1], secrets.token_hex(24)
        print(f"Open http://127.0.0.1:{port}/?token={access_token} in a browser. Ctrl-C stops it.", flush=True)
        serve(explorer, listener, access_token)
    return 0
