"""Chromium, driven by Playwright, for the tests and the benchmark of the explorer."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

CHROMIUM = os.environ.get("HROPE_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def open_page(**options: Any) -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No name resolves, so the browser itself cannot call home.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_context(**options).new_page()


def settle(page: Any) -> None:
    """Wait until the page has its answers."""
    page.wait_for_selector("body:not(.working) .query", timeout=120_000)
