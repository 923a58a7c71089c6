"""On our websocket and on files, an option works or is refused by name, whatever its length."""

import json
import socket
from contextlib import nullcontext
from urllib.parse import urlsplit

import openai
import pytest

from parley.bench.speech import END, stream
from tests.support.models import CLIPS

HARBOUR, TRAIN = CLIPS["harbour"], CLIPS["train"]


@pytest.fixture
def transcribe(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda clip, **options: client.audio.transcriptions.create(file=clip.path, model="asr", **options)


def first_message(**options):
    return json.dumps({"type": "options", **options})


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"extra_body": {"redact": ["pii", "false"]}}, "redact 'pii'"),
        ({"extra_query": {"redact": "pci,phi"}}, "redact"),
        ({"extra_body": {"diarize": True}}, "diarize"),
        ({"extra_body": {"multichannel": True}}, "multichannel"),
        ({"extra_body": {"task": "translate"}}, "task"),
        ({"known_speaker_names": ["agent"]}, "known_speaker_names"),
        ({"languages": ["en", "de"]}, "languages"),
        ({"languages": ["de"]}, "does not know 'de'"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 0.9}}, "chunking_strategy.threshold"),
        ({"extra_body": {"chunking_strategy": '{"prefix_padding_ms": 0}'}}, "chunking_strategy.prefix_padding_ms"),
        ({"include": ["logprobs"], "response_format": "srt"}, "include"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
    ],
)
def test_a_files_option_that_would_do_nothing_is_refused(transcribe, options, name):
    with pytest.raises(openai.BadRequestError, match=name):
        transcribe(TRAIN, **options)


def test_a_files_pauses_and_logprobs(transcribe):
    off = {"redact": False, "diarize": "false", "task": "transcribe", "own_key": "x"}
    whole = transcribe(TRAIN, include=["logprobs"], chunking_strategy="auto", languages=["en"], extra_body=off)
    assert "".join(each.token for each in whole.logprobs) == whole.text != ""
    *deltas, done = transcribe(HARBOUR, include=["logprobs"], stream=True)
    assert len(deltas) == 2 and all(-2 < each.logprob <= 0 for each in done.logprobs)
    assert ["".join(each.token for each in delta.logprobs) for delta in deltas] == [delta.delta for delta in deltas]
    patient = {"type": "server_vad", "silence_duration_ms": 3000}
    assert len(transcribe(HARBOUR, chunking_strategy=patient, response_format="verbose_json").segments) == 1


def test_an_unfinished_upload_holds_no_decoder(tiny_server):
    head = "POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n"
    head += "Content-Type: multipart/form-data; boundary=b\r\nExpect: 100-continue\r\n\r\n"
    with (
        tiny_server.ingress(limits={"decoders": 1}) as url,
        socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60) as slow,
    ):
        slow.sendall(head.encode())
        assert b"100 Continue" in slow.recv(100)  # so its body is being waited for
        files = {"file": TRAIN.path.read_bytes()}
        assert (
            tiny_server.http.post(f"{url}/v1/audio/transcriptions", data={"model": "asr"}, files=files).status_code
            == 200
        )


@pytest.mark.parametrize("name", ["redact_pii", "diarize", "dictation", "paragraphs", "keyterm", "language_hint"])
async def test_a_streams_option_that_would_do_nothing_is_refused(tiny_server, name):
    in_url = await stream(tiny_server.url, [END], **{name: "true"})
    in_message = await stream(tiny_server.url, [first_message(**{name: True}), END], options="message")
    for (error,) in (in_url.messages, in_message.messages):
        assert error["code"] == "unsupported" and name in error["message"]
    assert (await stream(tiny_server.url, [END], **{name: "false"})).ending["type"] == "done"


async def test_a_first_message_holds_options_at_their_limits_and_a_resume(server):
    first, *rest = (await stream(server.url, [HARBOUR.samples.tobytes(), END], correlation_id=7)).of("final")
    longest = {"hotwords": ["\U0001f686" * 16] * 1000, "prompt": "\U0001f686" * 8192}
    options = first_message(**longest, resume=first["checkpoint"], correlation_id=7, language=None)
    audio = HARBOUR.samples[first["offset"] :].tobytes()
    assert (await stream(server.url, [options, audio, END], options="message")).of("final") == rest != []


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([b"audio"], "the first frame should be"),
        ([END], "the first frame should be"),
        ([first_message(hotwords=5)], "hotwords"),
        ([first_message(correlation_id=[])], "correlation_id"),
        ([first_message(prompt="x" * 600_000)], "524,288 characters"),
        ([first_message(**{f"key{number}": 1 for number in range(65)})], "64 keys"),
        ([], "Nothing arrived"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_first_message_gets_one_error(tiny_server, frames, cause):
    with tiny_server.ingress(limits={"idle_seconds": 0.2}) if not frames else nullcontext(tiny_server.url) as url:
        (error,) = (await stream(url, frames, options="message")).messages
    assert cause in error["message"]
