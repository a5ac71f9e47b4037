"""A report in Firefox. Playwright drives only its own build of that, so this uses Selenium."""

import shutil
from pathlib import Path

import pytest

import cuelab

webdriver = pytest.importorskip("selenium.webdriver")
from selenium.webdriver.support.ui import Select, WebDriverWait  # noqa: E402

LAYOUT_FAULTS = Path(__file__).with_name("layout.js").read_text()


@pytest.fixture
def firefox(tmp_path):
    driver = shutil.which("geckodriver")
    if not driver or not shutil.which("firefox"):
        pytest.skip("firefox and geckodriver are not both on PATH")
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(tmp_path))
    # With the driver named, Selenium does not look for one to download.
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        browser.set_window_size(1280, 1400)
        yield browser


def test_a_report_works_in_firefox(firefox, evaluation):
    def find(selector):
        return firefox.find_elements("css selector", selector)

    def button(text):
        return firefox.find_element("xpath", f"//button[contains(., '{text}')]")

    def wait_for(condition):
        return WebDriverWait(firefox, 20, poll_frequency=0.05).until(lambda _: condition())

    def scroll_to(element):
        firefox.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        return element

    def hover_over(bar):
        """Right after a scroll the pointer may miss, so this tells what it has hit."""
        webdriver.ActionChains(firefox).move_to_element(scroll_to(bar)).perform()
        return firefox.execute_script("return document.querySelector('.hovertext')?.textContent")

    def layout_faults():
        for plot in find(".plot"):
            scroll_to(plot)
            wait_for(lambda plot=plot: plot.find_elements("css selector", ".trace"))
        return firefox.execute_script(f"return ({LAYOUT_FAULTS})()")

    page = Path(cuelab.write_report("run").file).resolve()
    firefox.get(page.as_uri())
    assert layout_faults() == []
    wait_for(lambda: "' So'" in (hover_over(find(".barlayer .point")[1]) or ""))
    webdriver.ActionChains(firefox).click().perform()
    assert len(wait_for(lambda: find("dialog[open] .card"))) == 16
    assert find("dialog math .boxed")[0].size["width"] > 0
    assert not find("menclose"), "which Firefox draws as a long division"
    webdriver.ActionChains(firefox).move_to_element(button("Next")).click().click().perform()
    webdriver.ActionChains(firefox).send_keys(*[webdriver.Keys.ARROW_RIGHT] * 2).perform()
    assert find(".position")[0].text == "Problem 5 of 6"
    Select(find("dialog select")[1]).select_by_visible_text("Where the two disagree (3)")
    assert [outcome.text for outcome in find(".outcome")] == ["8 of 8 right", "0 of 8 right"]
    button("Close").click()

    scroll_to(button("CSV")).click()
    scroll_to(button("SVG")).click()
    wait_for(lambda: any("gain low" in path.read_text() for path in Path().glob("*.csv")))
    wait_for(lambda: any("Each condition" in path.read_text() for path in Path().glob("*.svg")))
    find("input[type=search]")[0].send_keys("The answer is 11")
    assert find(".matches")[0].text == "24 rollouts"

    # A window of Firefox cannot be as narrow as a phone, but a frame can.
    Path("phone.html").write_text(f'<iframe src="{page.as_uri()}" width="390" height="800">')
    firefox.get(Path("phone.html").resolve().as_uri())
    firefox.switch_to.frame(0)
    light = find("body")[0].value_of_css_property("background-color")
    find("#theme")[0].click()
    assert find("body")[0].value_of_css_property("background-color") != light
    assert layout_faults() == []
