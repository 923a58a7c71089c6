"""The web page in headless Chromium, with a recording as the microphone."""

import json
import re
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from tests.support.local import assert_at_rest
from tests.support.models import CLIPS
from tests.support.programs import program

MARKUP = "<img src=x onerror=alert(1)>"
KEY = 'a/b+c=="(%41)'  # no subprotocol can hold this as it stands
QUESTION = re.compile("when the next train leaves", re.IGNORECASE)
# What a selector has matched, however briefly.
WATCH = """selector => {
    window.seen = new Set();
    const look = () => document.querySelectorAll(selector).forEach(node => seen.add(node.textContent));
    new MutationObserver(look).observe(document.body, {childList: true, subtree: true});
}"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, voice = program("chromium"), tmp_path_factory.mktemp("microphone") / "voice.wav"
    soundfile.write(voice, np.pad(CLIPS["train"].samples, (8000, 48000)), 16000)
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream", "--disable-gpu"]
    with sync_playwright() as playwright:
        flags.append(f"--use-file-for-fake-audio-capture={voice}%noloop")
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@contextmanager
def visit(browser, url, refusals=()):
    """The console must stay clean, but for the browser's own line about each refusal that the test provokes."""
    with browser.new_context() as context:
        page, console, requests = context.new_page(), [], []
        page.on("console", lambda message: console.append(message.text))
        page.on("pageerror", lambda error: console.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
    assert [re.sub(r".*status of (\d+).*", r"\1", line) for line in console] == list(refusals)
    assert all(request.startswith(url) for request in requests)


@pytest.fixture
def page(server, browser):
    with visit(browser, server.url) as page:
        yield page


def send(page, prompt, mode="Chat", **numbers):
    page.get_by_label(mode, exact=True).check()
    for name, number in numbers.items():
        page.fill(f"#{name}", str(number))
    page.fill("#prompt", prompt)
    page.press("#prompt", "Enter")


def test_spoken_words_appear(page):
    page.get_by_role("button", name="Record").press("Enter")
    expect(page.locator("#workers .sequences")).to_have_text("1")
    expect(page.locator(".final")).to_contain_text(QUESTION)
    page.keyboard.press("Enter")
    expect(page.locator("#speech-note")).to_contain_text("1 segment in")


def test_a_dropped_file_is_transcribed_and_a_bad_one_explained(page):
    expect(page.locator("#speech")).to_be_visible()
    page.set_input_files("#file", {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"no audio"})
    expect(page.locator("#speech-problem")).to_contain_text("cannot read notes.txt")
    page.uncheck("#paced")
    dropped = page.evaluate_handle(
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.flac')); return d }",
        list(CLIPS["garden"].path.read_bytes()),
    )
    page.dispatch_event("#transcript", "drop", {"dataTransfer": dropped})
    expect(page.locator(".final")).to_contain_text("planted roses", ignore_case=True)
    expect(page.locator("#speech-problem")).to_be_empty()


def test_a_question_asked_aloud_gets_the_chat_routes_answer(server, page):
    page.fill("#tokens", "8")
    page.get_by_label("Continue").check()
    page.get_by_role("button", name="Ask aloud").click()
    expect(page.locator("#text-note")).to_contain_text("8 tokens")
    question = page.input_value("#prompt")
    assert QUESTION.search(question)
    body = {"model": "llm", "messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0}
    answer = server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    assert page.text_content("#reply") == answer


def test_a_reply_streams_until_it_is_stopped(server, page):
    page.evaluate(WATCH, ".said")
    send(page, "1, 2, 3, 4, 5,", "Continue", tokens=4000)
    expect(page.locator(".said")).to_contain_text("6, 7, 8, 9, 10")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#text-note")).to_have_text("Stopped")
    assert page.evaluate("seen.size") > 2
    assert_at_rest(server.url)  # while the page is still open


def test_beams_are_ranked(server, page):
    send(page, "The capital of France is", "Continue", beams=3, tokens=4)
    expect(page.locator("#text-note")).to_contain_text("3 beams")
    body = {"text_input": "The capital of France is", "max_tokens": 4, "beam_width": 3, "distinct": True}
    beams = server.http.post("/v2/models/llm/generate", json=body | {"return_log_probs": True}).json()
    assert page.locator("li .said").all_text_contents() == beams["text_output"]
    assert page.locator(".score").all_text_contents() == [f"{score:.2f}" for score in beams["cum_log_probs"]]

    send(page, "Name a colour.", beams=2)
    expect(page.locator("#text-note")).to_contain_text("2 beams")
    assert len(set(page.locator("li .said").all_text_contents())) == 2


def test_partials_settle_and_markup_from_a_model_stays_text(page):
    """The recogniser is scripted: a real one skips partials on a busy machine, and cannot be made to say markup."""

    def speak(socket):
        final = {"type": "final", "start": 0, "text": MARKUP, "words": [{"word": MARKUP, "confidence": 1}]}
        first, second, third = ({"type": "partial", "text": text} for text in ("a", "a guess", MARKUP))
        for message in (first, second, final, third):
            socket.send(json.dumps(message))

    page.route_web_socket("**/stream?*", speak)
    page.reload()
    page.evaluate(WATCH, ".partial span")
    page.get_by_role("button", name="Record").click()
    expect(page.locator("#transcript p > span")).to_have_text([MARKUP, MARKUP])
    assert page.evaluate("[...seen]") == ["a", "a guess", MARKUP]
    send(page, f"{MARKUP}\n" * 4, "Continue", tokens=16)
    expect(page.locator(".said")).to_contain_text(MARKUP)
    assert page.locator("main img").count() == 0


def test_the_keyboard_reaches_every_control_and_sends(page):
    expect(page.locator("#cluster")).to_be_visible()
    reached = []
    while len(reached) < 20 and "reply" not in reached:
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id"))
        if typed := {"prompt": "Hello", "tokens": "2"}.get(reached[-1]):
            page.keyboard.type(typed)
    controls = page.locator("main :is(button, select, textarea, input:not([type=radio])):visible")
    assert {*controls.evaluate_all("nodes => nodes.map(node => node.id)"), "chat", "transcript"} <= set(reached)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#text-note")).to_contain_text("2 tokens")


def test_a_refusal_is_shown(server, browser):
    with visit(browser, server.url, refusals=["400"]) as page:
        send(page, "Hello", tokens=1_000_000)
        expect(page.locator("#text-problem")).to_contain_text("context")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_a_key_is_asked_for_and_then_works_everywhere(server, browser):
    with server.ingress(api_keys=[KEY]) as url, visit(browser, url, refusals=["401", "401"]) as page:
        for key, problem in (("wrong", ""), (KEY, "The server did not accept that key.")):
            expect(page.locator("#key-problem")).to_have_text(problem)
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
        expect(page.locator("#health")).to_have_text("1 worker ready")
        page.reload()
        page.uncheck("#paced")
        page.set_input_files("#file", CLIPS["train"].path)
        expect(page.locator(".final")).to_contain_text(QUESTION)
        send(page, "Hello", tokens=2)
        expect(page.locator("#text-note")).to_contain_text("2 tokens")


@pytest.mark.parametrize(("name", "shown", "absent"), [("llm", "text", "speech"), ("asr", "speech", "text")])
def test_a_server_with_one_task_shows_one_card_on_a_phone(server, browser, name, shown, absent):
    with server.ingress(models={"org/any-name": server.args["models"][name]}) as url, visit(browser, url) as page:
        page.set_viewport_size({"width": 340, "height": 700})
        expect(page.locator("#workers li")).to_have_count(1)
        assert page.locator(f"#{shown}-model option").all_text_contents() == ["org/any-name"]
        assert page.is_visible(f"#{shown}") and page.is_hidden(f"#{absent}") and page.is_hidden("#ask")
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_page_is_sent_with_a_strict_policy(server):
    for path in ("/", "/web/main.js"):
        headers = server.http.get(path).headers
        assert headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert "require-trusted-types-for 'script'" in headers["content-security-policy"]
        assert headers["x-content-type-options"] == "nosniff"
