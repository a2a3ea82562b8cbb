"""Drives Chromium, which must be on PATH or named by the CHROMIUM variable, against pages on this machine."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

VIEWPORT = {"width": 1440, "height": 900}
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium():
    executable = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not executable:
        raise RuntimeError("found no chromium on PATH; install it, or set CHROMIUM to a browser's executable")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=_FLAGS) as browser,
    ):
        yield browser


def wait_for_charts(page):
    """Wait until every chart that is not folded away has been drawn and painted."""
    page.wait_for_function(
        "() => [...document.querySelectorAll('.plot')].every(p => p.closest('details:not([open])') || p.layout)"
    )
    page.evaluate("() => new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


@contextmanager
def serve_tensorboard(directory):
    """Yield the URL of a TensorBoard server on a free port of the loopback interface."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={directory}", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(match[0] for line in server.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+/", line)))
        finally:
            server.terminate()


def open_custom_scalars(page, url):
    """Open TensorBoard's Custom Scalars tab, and return its unsmoothed charts once they show data."""
    for _ in range(100):  # the server reads the event files in the background
        if page.request.get(url + "data/plugins_listing").json()["custom_scalars"]["enabled"]:
            break
        page.wait_for_timeout(100)
    page.goto(url + "#custom_scalars")
    cards = page.locator("tf-custom-scalar-margin-chart-card")
    for index in range(4):
        cards.nth(index).locator(".line-plot path[d^=M]").first.wait_for(state="attached")
    return cards
