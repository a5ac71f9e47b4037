import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from support.scripted import ScriptedEngine, sums

import cuelab


@pytest.fixture
def evaluation():
    """Eight rollouts of six problems. The cue " So" changes the answers to the odd ones only."""

    def script(cue, truth, rng):
        is_right = cue == " So" or truth % 2 == 0
        return f" The answer is $\\boxed{{{truth if is_right else 11}}}$."

    engine = ScriptedEngine(script)
    return cuelab.evaluate(engine, sums(6), [" So"], template="qa", rollouts=8, out="run")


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
    context, trouble = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(20_000)

    def open_page(file):
        page = context.new_page()
        url = Path(file).resolve().as_uri()
        page.on(
            "console", lambda said: said.type in ("error", "warning") and trouble.append(said.text)
        )
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: trouble.append(dialog.message) or dialog.dismiss())
        page.on(
            "request",
            lambda r: r.url.startswith((url, "blob:", "data:")) or trouble.append(r.url),
        )
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert not trouble
