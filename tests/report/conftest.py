import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="package")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a report. Afterwards there must have been no error, pop-up or request."""
    context, trouble = browser.new_context(viewport={"width": 1200, "height": 900}), []
    context.set_default_timeout(20_000)

    def open_page(file):
        page, url = context.new_page(), Path(file).resolve().as_uri()
        page.on(
            "console", lambda said: said.type in ("error", "warning") and trouble.append(said.text)
        )
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())
        page.on(
            "request",
            lambda r: r.url == url or r.url.startswith(("blob:", "data:")) or trouble.append(r.url),
        )
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert not trouble
