"""The web page in headless Chromium: what a user does with it."""

import io
import json
import re
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from parley.app.speech import subtitles
from tests.support import browser as chromium
from tests.support.browser import GARDEN, ONE_TURN, button, choose, going_down, send, visit
from tests.support.calls import CALL
from tests.support.local import assert_at_rest
from tests.support.models import CLIPS

browser, page = chromium.browser, chromium.page

QUESTION = re.compile("when the next train leaves", re.IGNORECASE)
MARKUP = "<img src=x onerror=alert(1)>"
KEY = 'a/b+c=="(%41)'  # no subprotocol can hold this as it stands
# What a selector has matched, however briefly.
WATCH = """selector => {
    window.seen = new Set();
    const look = () => document.querySelectorAll(selector).forEach(node => seen.add(node.textContent));
    new MutationObserver(look).observe(document.body, {childList: true, subtree: true});
}"""
# Chromium's fake device plays by the clock, whether or not a busy machine keeps up. This plays a recording inside the
# page's own audio graph, sample for sample.
STEADY_MICROPHONE = """samples => {
    window.AudioContext = class extends AudioContext {
        constructor() {
            super({sampleRate: 16000});
        }
        createMediaStreamSource() {
            const buffer = new AudioBuffer({length: samples.length, sampleRate: 16000});
            buffer.copyToChannel(Float32Array.from(samples, sample => sample / 32768), 0);
            const source = new AudioBufferSourceNode(this, {buffer});
            source.start();
            return source;
        }
    };
}"""


def chat_reply(server, *contents, tokens=8):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": each} for turn, each in enumerate(contents)]
    body = {"model": "llm", "messages": messages, "max_tokens": tokens, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]


def encoded(name, codec, samples):
    with av.open(file := io.BytesIO(), "w", format={"m4a": "ipod"}.get(name[2:], name[2:])) as container:
        stream = container.add_stream(codec, rate=16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return {"name": name, "mimeType": "", "buffer": file.getvalue()}


def saved(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.suggested_filename, download.value.path().read_text()


def test_spoken_words_appear(page):
    page.get_by_role("button", name="Record").press("Enter")
    expect(page.locator("#workers .sequences")).to_have_text("1")
    expect(page.locator(".final")).to_contain_text(GARDEN)
    page.keyboard.press("Enter")
    expect(page.locator("#speech-note")).to_contain_text("1 segment in")


def test_a_dropped_file_is_transcribed_and_a_bad_one_erases_nothing(server, browser):
    with visit(browser, server.url, refusals=["400"]) as page:
        page.uncheck("#paced")
        drop(page, CLIPS["garden"].path)
        expect(page.locator("#speech-note")).to_contain_text("1 segment in")
        choose(page, {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"no audio"})
        expect(page.locator("#speech-problem")).to_contain_text("audio")
        expect(page.locator(".final")).to_contain_text("planted roses", ignore_case=True)
        drop(page, CLIPS["train"].path)
        expect(page.locator(".final")).to_contain_text(QUESTION)
        expect(page.locator("#speech-problem")).to_be_empty()


def drop(page, path):
    dropped = page.evaluate_handle(
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.flac')); return d }",
        list(path.read_bytes()),
    )
    page.dispatch_event("#transcript", "drop", {"dataTransfer": dropped})


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "alac"), ("a.aiff", "pcm_s16be")])
def test_the_server_reads_what_the_browser_cannot(page, name, codec):
    choose(page, encoded(name, codec, CLIPS["train"].samples))
    expect(page.locator(".final")).to_contain_text(QUESTION)
    assert QUESTION.search(saved(page, "Save SRT")[1])


def test_a_call_has_its_speakers_shown_and_saved(page, server):
    page.check("#speakers")
    choose(page, {"name": "call.wav", "mimeType": "audio/wav", "buffer": CALL})
    expect(page.locator(".final b")).to_have_text(["Speaker A: ", "Speaker B: ", "Speaker A: "])
    for name, kind in (("Save SRT", "srt"), ("Save text", "text")):
        form = {"model": "asr", "response_format": kind, "diarize": True}
        assert (
            saved(page, name)[1] == server.http.post("/v1/audio/transcriptions", data=form, files={"file": CALL}).text
        )


def test_channels_that_cancel_each_other_are_heard(page):
    samples = CLIPS["train"].samples // 2
    soundfile.write(file := io.BytesIO(), np.stack([samples, -samples], axis=1), 16000, format="WAV")
    choose(page, {"name": "a.wav", "mimeType": "audio/wav", "buffer": file.getvalue()})
    expect(page.locator(".final")).to_contain_text(QUESTION)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.ogg", "libopus")])
def test_files_joined_end_to_end_are_all_heard(page, name, codec):
    joined = b"".join(encoded(name, codec, CLIPS[clip].samples)["buffer"] for clip in ("garden", "train"))
    choose(page, {"name": name, "mimeType": "", "buffer": joined})
    expect(page.locator("#speech-note")).to_contain_text("s of audio")
    assert QUESTION.search(page.inner_text("#transcript"))


def test_a_transcript_is_copied_and_saved_as_the_server_would_write_it(page):
    words = [{"word": f"<w{number}>", "start": 3599 + number / 4, "end": 3599.2 + number / 4} for number in range(20)]
    slow = [{"word": "slow", "start": 4000 + 3 * number, "end": 4001 + 3 * number} for number in range(4)]
    finals = [{"text": " ".join(word["word"] for word in each), "words": each} for each in (words, slow)]

    def speak(socket):
        for message in (*({"type": "final", "start": 0} | final for final in finals), {"type": "done", "duration": 1}):
            socket.send(json.dumps(message))

    page.route_web_socket("**/stream?*", speak)
    page.reload()
    expect(button(page, "Copy")).to_be_disabled()
    choose(page, CLIPS["train"].path)
    expect(page.locator("#speech-note")).to_contain_text("2 segments")
    text = "".join(f"{final['text']}\n" for final in finals)
    assert saved(page, "Save text") == ("train.txt", text)
    timed = [
        SimpleNamespace(text=final["text"], speaker=None, words=[SimpleNamespace(**word) for word in final["words"]])
        for final in finals
    ]
    assert saved(page, "Save SRT") == ("train.srt", subtitles.srt(timed))
    button(page, "Copy").click()
    page.press("#prompt", "Control+V")
    expect(page.locator("#prompt")).to_have_value(text)


def test_stop_stops_a_file_that_has_all_been_sent(page):
    """The recogniser is scripted, as one that is far behind."""
    received, closed = [], []

    def lag(socket):
        socket.on_message(received.append)
        socket.on_close(lambda *_: closed.append(True))

    page.route_web_socket("**/stream?*", lag)
    page.reload()
    choose(page, CLIPS["train"].path)
    while '{"type":"end"}' not in received:
        page.wait_for_timeout(20)
    button(page, "Stop").click()
    expect(page.locator("#speech-note")).to_have_text("Stopped")
    expect(button(page, "Record")).to_be_visible()
    assert closed


def test_a_question_asked_aloud_gets_the_chat_routes_answer_and_leaves_the_draft(server, page):
    page.evaluate(STEADY_MICROPHONE, ONE_TURN.tolist())
    page.fill("#tokens", "8")
    page.fill("#prompt", "A draft")
    page.get_by_label("Continue").check()
    button(page, "Ask aloud").click()
    expect(page.locator("#text-note")).to_contain_text("8 tokens")
    question = page.text_content(".asked")
    assert GARDEN.search(question) and page.input_value("#prompt") == "A draft"
    assert page.text_content(".answer") == chat_reply(server, question)


def test_a_cancelled_question_is_not_asked(page):
    page.route_web_socket("**/stream?*", lambda socket: socket.send('{"type": "partial", "text": "never mind"}'))
    page.reload()
    button(page, "Ask aloud").dblclick()
    expect(page.locator(".asked")).to_have_text("never mind")
    button(page, "Cancel").click()
    expect(page.locator("#text-note")).to_have_text("Stopped")
    expect(page.locator("#reply")).to_be_empty()


def test_a_chat_remembers_its_turns_until_a_new_one(server, page):
    page.fill("#tokens", "8")
    for turn, prompt in enumerate(["My name is Ada.", "What is my name?"], 1):
        page.fill("#prompt", prompt)
        button(page, "Send").dblclick()
        expect(page.locator("#text-note")).to_contain_text("first after")
        expect(page.locator(".answer")).to_have_count(turn)
        expect(page.locator("#prompt")).to_have_value("")
    first, second = page.locator(".said").all_text_contents()
    assert second == chat_reply(server, "My name is Ada.", first, "What is my name?")
    button(page, "New chat").click()
    send(page, "What is my name?")
    expect(page.locator("#text-note")).to_contain_text("first after")
    assert page.text_content(".answer") == chat_reply(server, "What is my name?") != second


def test_with_the_server_down_each_action_says_so_until_it_is_back(page):
    expect(page.locator("#health")).to_have_text("1 worker ready")
    going_down(page)
    expect(page.locator("#health")).to_have_text("The server cannot be reached.")
    for name, card in (("Record", "speech"), ("Ask aloud", "text"), ("Send", "text")):
        page.fill("#prompt", f"Before {name}")
        expect(page.locator(f"#{card}-problem")).to_be_empty()
        button(page, name).click()
        expect(page.locator(f"#{card}-problem")).to_have_text("The server cannot be reached.")
    page.unroute_all()
    expect(page.locator(".problem")).to_have_text([""] * 5)


@pytest.mark.thorough
def test_a_hung_server_does_not_look_healthy(page):
    expect(page.locator("#health")).to_have_text("1 worker ready")
    page.route("**/*", lambda route: None)
    button(page, "Record").click()
    for where in ("#health", "#speech-problem"):
        expect(page.locator(where)).to_have_text("The server does not answer.")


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

    button(page, "New chat").click()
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
    while len(reached) < 30 and "speed" not in reached:
        page.keyboard.press("Tab")
        reached.append(page.evaluate("document.activeElement.id"))
        if typed := {"prompt": "Hello", "tokens": "2"}.get(reached[-1]):
            page.keyboard.type(typed)
    controls = page.locator("main :is(button, select, textarea, input:not([type=radio])):enabled:visible")
    assert {*controls.evaluate_all("nodes => nodes.map(node => node.id)"), "chat", "transcript"} <= set(reached)
    page.focus("#new-chat")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#text-note")).to_contain_text("2 tokens")


def test_a_refusal_is_shown_and_loses_neither_the_last_reply_nor_the_prompt(server, browser):
    with visit(browser, server.url, refusals=["400"]) as page:
        send(page, "Hello", tokens=2)
        expect(page.locator("#text-note")).to_contain_text("2 tokens")
        before = page.text_content("#reply")
        send(page, "Again", tokens=1_000_000)
        expect(page.locator("#text-problem")).to_contain_text("context")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        assert (page.text_content("#reply"), page.input_value("#prompt")) == (before, "Again")


def test_the_key_dialog_can_be_cancelled_and_a_key_forgotten(tiny_server, browser):
    with tiny_server.ingress(api_keys=[KEY]) as url, visit(browser, url, refusals=["401", "401"]) as page:
        button(page, "Cancel").click()
        expect(page.locator("#health")).to_have_text("This server needs an API key.")
        button(page, "API key").click()
        page.keyboard.type(f"{KEY}\n")
        expect(page.locator("#health")).to_have_text("1 worker ready")
        button(page, "API key").click()
        button(page, "Forget the key").click()
        expect(page.locator("#health")).to_have_text("This server needs an API key.")
        assert page.evaluate("sessionStorage.length") == 0 and page.is_hidden("#key-dialog")
        send(page, "Hello")
        button(page, "Cancel").click()
        expect(page.locator("#text-problem")).to_have_text("This server needs an API key.")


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
def test_a_server_with_one_task_shows_one_card_on_a_phone(tiny_server, browser, name, shown, absent):
    with (
        tiny_server.ingress(models={"org/any-name": tiny_server.args["models"][name]}) as url,
        visit(browser, url) as page,
    ):
        page.set_viewport_size({"width": 340, "height": 700})
        expect(page.locator("#workers li")).to_have_count(1)
        assert page.locator(f"#{shown}-model option").all_text_contents() == ["org/any-name"]
        assert page.is_visible(f"#{shown}") and page.is_hidden(f"#{absent}") and page.is_hidden("#ask")
        assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_swaggers_page_loads_nothing_from_elsewhere(tiny_server, browser):
    with visit(browser, tiny_server.url, path="/docs") as page:
        expect(page.get_by_text("/v1/chat/completions")).to_be_visible()


def test_the_page_is_sent_with_a_strict_policy(tiny_server):
    for path in ("/", "/web/main.js"):
        headers = tiny_server.http.get(path).headers
        assert headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
        assert "require-trusted-types-for 'script'" in headers["content-security-policy"]
        assert headers["x-content-type-options"] == "nosniff"
