"""Debian's Chromium, without a screen."""

import os
import shutil

import pytest
from selenium import webdriver

_QUIET = "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update", "disable-sync"


def chromium(profile, *flags):
    """A context manager. Skips the test where there is none."""
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    ours = "headless", "disable-gpu", "window-size=1300,1000", f"user-data-dir={profile}"
    for flag in *ours, *_QUIET, *["no-sandbox"] * (os.geteuid() == 0), *flags:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
