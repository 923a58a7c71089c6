"""The web page's Talk card, in headless Chromium, with two recorded turns as the microphone."""

import re

import numpy as np
from playwright.sync_api import expect

from tests.support import browser as chromium
from tests.support.browser import GARDEN, WEATHER, button
from tests.support.models import CLIPS

browser, page = chromium.browser, chromium.page

MICROPHONE = np.concatenate([np.pad(CLIPS[name].samples, (16000, 80000)) for name in ("weather", "garden")])


def test_two_turns_are_heard_and_answered(page):
    button(page, "Talk").click()
    expect(page.locator(".asked")).to_contain_text([WEATHER, GARDEN])
    expect(page.locator(".answered .delay")).to_have_text([re.compile(r"^\d+ ms$")] * 2)
    expect(page.locator(".answered").last).to_contain_text(re.compile("[a-z]{3}"))
    button(page, "Hang up").click()
    expect(page.locator("#talk-problem")).to_be_empty()
