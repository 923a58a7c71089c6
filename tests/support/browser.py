"""The web page in headless Chromium, with a recording as the microphone."""

import re
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from tests.support.models import CLIPS
from tests.support.programs import program

# Chromium amplifies its microphone, and starts it at no fixed sample. The tests' recogniser then hears a few words in
# several ways, "train" among them. These are the words of two clips that it hears alike wherever they start.
WEATHER = re.compile("the weather will be .+ in the morning", re.IGNORECASE)
GARDEN = re.compile("she planted roses along .+ garden wall", re.IGNORECASE)
ONE_TURN = np.pad(CLIPS["garden"].samples, (8000, 48000))

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(request, tmp_path_factory):
    """A module may name other samples for it to hear, as `MICROPHONE`."""
    chromium, voice = program("chromium"), tmp_path_factory.mktemp("microphone") / "voice.wav"
    soundfile.write(voice, getattr(request.module, "MICROPHONE", ONE_TURN), 16000)
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--disable-gpu"]
    with sync_playwright() as playwright:
        flags.append(f"--use-file-for-fake-audio-capture={voice}%noloop")
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@contextmanager
def visit(browser, url, refusals=(), path=""):
    """The console must stay clean, but for the browser's own line about each refusal that the test provokes."""
    with browser.new_context() as context:
        page, console, requests = context.new_page(), [], []
        page.on("console", lambda message: console.append(message.text))
        page.on("pageerror", lambda error: console.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url + path)
        yield page
    lines = [line for line in console if "net::ERR_CONNECTION_REFUSED" not in line]  # see `going_down`
    assert [re.sub(r".*status of (\d+).*", r"\1", line) for line in lines] == list(refusals)
    assert all(request.removeprefix("blob:").startswith((url, "data:")) for request in requests)


@pytest.fixture
def page(server, browser):
    with visit(browser, server.url) as page:
        yield page


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, prompt, mode="Chat", **numbers):
    page.get_by_label(mode, exact=True).check()
    for name, number in numbers.items():
        page.fill(f"#{name}", str(number))
    page.fill("#prompt", prompt)
    page.press("#prompt", "Enter")


def choose(page, file):
    page.uncheck("#paced")
    page.set_input_files("#file", file)


def going_down(page):
    """Until `page.unroute_all()`, the page's requests fail as they do when nothing listens."""
    page.route("**/*", lambda route: route.abort("connectionrefused"))
