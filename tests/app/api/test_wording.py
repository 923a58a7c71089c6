"""Written forms and redaction on every speech route, with a number that a pause divides."""

import json
import logging
import re

import numpy as np
import pytest
import soxr
import tritonclient.grpc as grpc
from websockets.asyncio.client import connect

from load_tests.triton import chunks, output
from parley.bench.recordings import cut
from parley.bench.speech import END, stream
from tests.app.api.triton.support import Stream, read_lattice, symbol_table
from tests.support.audio import packed
from tests.support.realtime import TRANSCRIBED, calling, dial, heard_by

SECRET = re.compile(r"\d|\b(seven|nine|five|six|three)\b", re.IGNORECASE)


@pytest.fixture(scope="module")
def samples(running):
    def say(text):
        body = {"model": "tts", "input": text, "response_format": "pcm", "sample_rate": 16000}
        return np.pad(np.frombuffer(running.http.post("/v1/audio/speech", json=body).content, "<i2"), 8000)

    return np.concatenate([say("The number is seven nine."), say("Five six three, thank you.")])


def as_file(server, samples, url="", **fields):
    files = {"file": packed(samples, "wav", "pcm_s16le")}
    return server.http.post(f"{url}/v1/audio/transcriptions", data={"model": "asr"} | fields, files=files).json()


def is_clean(texts):
    return any("[REDACTED]" in text for text in texts) and not any(map(SECRET.search, texts))


@pytest.mark.parametrize("option", ["smart_format", "numerals"])
async def test_a_recordings_number_is_one_word_with_its_times(server, samples, option):
    verbose = {"response_format": "verbose_json", "timestamp_granularities": "word"}
    spoken, written = (as_file(server, samples, **verbose, **{option: on})["words"] for on in (False, True))
    assert written == [
        *spoken[:3],
        {"word": "79563", "start": spoken[3]["start"], "end": spoken[7]["end"]},
        *spoken[8:],
    ]
    reply = server.http.post(f"/v1/listen?{option}=true&encoding=linear16", content=samples.tobytes()).json()
    assert "79563" in reply["results"]["channels"][0]["alternatives"][0]["transcript"]
    recording, live = [
        await stream(server.url, [samples.tobytes(), END], recording=on, **{option: True}) for on in (1, 0)
    ]
    assert [(final["segment"], final["text"]) for final in recording.of("final")] == [
        (0, "THE NUMBER IS 79563 THANK YOU")
    ]
    assert live.of("final")[1]["text"] == "563 THANK YOU"


@pytest.mark.parametrize("kind", ["numbers", "pci", "ssn"])
def test_a_file_has_no_secret(server, samples, kind):
    assert is_clean([as_file(server, samples, redact=kind, numerals=True)["text"]])
    assert is_clean([as_file(server, samples, **{"redact[0]": kind})["text"]])


async def test_no_message_of_a_websocket_has_a_secret_and_nor_has_the_log(server, samples, caplog):
    caplog.set_level(logging.DEBUG, "parley")
    frames = cut(samples.tobytes(), 8000)
    heard = await stream(server.url, [*frames, END], every=0.15, redact=["pci", "false"])
    words = [word["word"] for final in heard.of("final") for word in final["words"]]
    assert heard.of("partial") and is_clean(words + [message.get("text", "") for message in heard.messages])

    query = "encoding=linear16&punctuate=true&redact=ssn&redact=false"
    async with connect(f"{server.url.replace('http', 'ws')}/v1/listen?{query}", proxy=None) as socket:
        await socket.send(samples.tobytes())
        await socket.send(b"")
        results = "".join([message async for message in socket])
    assert is_clean(re.findall(r'"(?:transcript|word|punctuated_word)": ?"(.*?)"', results))
    assert not re.search("seven|nine|79563", caplog.text, re.IGNORECASE)


def test_tritons_text_and_lattice_have_no_secret(server, samples):
    with Stream(server.grpc) as call:
        call.send(*chunks(grpc, samples, 1, finally_=("TEXT", "CTM", "RAW_LATTICE")), parameters={"redact": "numbers"})
        responses = call.finish()
    symbols = symbol_table(server)
    lattice = [symbols[arc[0]] for arcs in read_lattice(output(responses[-1], "RAW_LATTICE")) for arc in arcs]
    assert is_clean(lattice) and is_clean([output(each, "TEXT").decode() for each in responses])
    assert is_clean([line.split()[4] for line in output(responses[-1], "CTM").decode().splitlines()])


def test_a_conversations_transcript_has_no_secret(server, samples):
    audio = heard_by(None, transcription={"redact": "numbers"})
    with calling(server.url, "?intent=transcription", audio=audio) as caller:
        caller.play(soxr.resample(samples, 16000, 24000).tobytes())
        caller.send("input_audio_buffer.commit")
        assert is_clean([caller.until(TRANSCRIBED)["transcript"]])
    with dial(server.url, "?redact=pci") as socket:
        assert "redact" in json.loads(socket.recv(30))["error"]["message"]


def test_a_request_cannot_switch_off_what_the_model_redacts(server, samples):
    models = server.args["models"]
    with server.ingress(models=models | {"asr": models["asr"] | {"redact": ["pci"]}}) as url:
        assert is_clean([as_file(server, samples, url, redact="false")["text"]])
        assert "redact" in as_file(server, samples, url, language="de")["error"]["message"]
