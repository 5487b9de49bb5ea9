"""Headless Chromium, and a server for the example page and for models' folders."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/browser"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def browser():
    """Its WebGPU adapter is SwiftShader, which runs on the CPU and has no fp16."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "the slow tests need `chromium` on the path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--enable-unsafe-webgpu"])


@pytest.fixture
def page(browser, tmp_path):
    """The example page. Its server also serves all that is put in `tmp_path`."""
    assert (EXAMPLE / "node_modules").is_dir(), "`make test-slow` installs the page's packages"
    (tmp_path / "page").symlink_to(EXAMPLE)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with browser.new_page() as opened:
            opened.set_default_timeout(300_000)
            opened.goto(f"http://127.0.0.1:{server.server_port}/page/")
            yield opened
        server.shutdown()
