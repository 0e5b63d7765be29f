import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

from espnet2_aac.decode.hypothesis import Hypothesis
from espnet2_aac.fileio.datadir import Clip
from espnet2_aac.scoring.report import write_report
from test.support.tiny import write_noise

MARKUP = "</script><script>document.title = 'run'</script><img src=x onerror=\"document.title = 'run'\">"


@pytest.fixture
def page(tmp_path):
    """As many clips as Clotho's evaluation split, with 50 candidates each."""
    audio = write_noise(tmp_path / "my audio" / " <b>#1 & 100%?.wav", 3)
    clips = [Clip(f"c{i}", audio, f"{i}.wav" if i else audio.name, (MARKUP, "rain")) for i in range(1045)]
    lists = [
        [Hypothesis(MARKUP, -0.125, 0.25, similarity=0.5), *(Hypothesis(f"sound {j}", -1, -1) for j in range(49))]
    ] * 1045
    per_clip = {clip.name: {"cider_d": (i * 7 + 500) % 1045 / 1000} for i, clip in enumerate(clips)}
    scores = {"cider_d": 0.5, "confidence_intervals": {"cider_d": (0.4, 0.6)}, "per_clip": per_clip}
    write_report(tmp_path / "exp/report.html", MARKUP, clips, lists, scores, [MARKUP], tmp_path / "curves.png")
    return tmp_path / "exp/report.html"


def test_the_page_holds_no_markup_of_users_and_needs_no_network(page):
    text = page.read_text()
    assert text.count("<script") == 2 and "<img" not in text and "http" not in text and 'href="./../curves.png"' in text


@pytest.mark.slow
def test_in_a_browser_audio_plays_rows_sort_and_markup_stays_text(page, tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = [
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ]
    for flag in [
        "headless",
        "disable-gpu",
        f"user-data-dir={tmp_path}/profile",
        *quiet,
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(page.as_uri())

        def find(selector):
            return browser.find_element("css selector", selector)

        find(".play").click()
        WebDriverWait(browser, 20).until(lambda _: find("audio").get_property("currentTime") > 0.1)
        find(".more").click()
        assert find(".opened").text.count(MARKUP) == 2 and "-0.125 0.500" in " ".join(find(".opened").text.split())
        assert find("tbody td:nth-child(2)").get_property("textContent") == " <b>#1 & 100%?.wav"
        for first in "0.0", "104.4":
            find("th.number button").click()
            assert find("tbody td.number").text == first
        assert browser.title == MARKUP
