"""`/v1/listen`, through Deepgram's own client and the frameworks' plugins."""

import asyncio
import io
import json
from types import SimpleNamespace

import pytest
import soundfile
import soxr
from deepgram import AsyncDeepgramClient, DeepgramClientEnvironment
from deepgram.listen.v1.types import ListenV1Configure
from starlette.datastructures import QueryParams
from websockets.asyncio.client import connect

from parley.app.api.deepgram.websocket import DeepgramDialect
from parley.app.speech.channels import Channels
from parley.bench.recordings import word_error_rate
from parley.bench.speech import END, stream
from parley.engines.speech.types import Final, Reached, Saved, Started, Word
from tests.support import agents
from tests.support.audio import packed
from tests.support.models import CLIPS

HARBOUR, TRAIN = CLIPS["harbour"], CLIPS["train"]


def listening(server, **options):
    address = server.url.replace("http", "ws")
    environment = DeepgramClientEnvironment(base=server.url, production=address, agent=address, agent_rest=server.url)
    return AsyncDeepgramClient(api_key="none", environment=environment).listen.v1.connect(model="asr", **options)


async def everything(socket):
    return [message async for message in socket]


def greeted(server, query):
    dialect = DeepgramDialect(
        server.settings, SimpleNamespace(query_params=QueryParams(query), scope={"parley.tenant": ""})
    )
    dialect.greet(Channels([SimpleNamespace(request=dialect.opening().request)], [None]))
    return dialect


async def test_the_sdk_gets_the_websockets_words_and_every_kind_of_message(server):
    audio = HARBOUR.samples.tobytes() + bytes(64000)
    expected = (await stream(server.url, [audio, END])).of("final")
    options = {"encoding": "linear16", "sample_rate": 16000, "vad_events": "true", "utterance_end_ms": 1500}
    async with listening(server, **options, interim_results="true", punctuate="true", tag="a") as socket:
        await socket.send_media(audio[:60000])
        messages = [await socket.recv(), await socket.recv()]
        await socket.send_keep_alive()
        await socket.send_media(audio[60000:])
        await socket.send_finalize()
        await socket.send_close_stream()
        messages += [message async for message in socket]
    for message in messages:
        type(message).model_validate(message.model_dump())
    interim = [each for each in messages if each.type == "Results" and not each.is_final]
    kinds = [each.type for each in messages if each not in interim]
    assert kinds[:4] == ["SpeechStarted", "Results"] * 2 and sorted(kinds[4:]) == [
        "Metadata",
        "Results",
        "UtteranceEnd",
    ]
    *finals, flushed = (each for each in messages if each.type == "Results" and each.is_final)
    said = [[(w.punctuated_word, w.start) for w in each.channel.alternatives[0].words] for each in finals]
    assert said == [[(word["word"], word["start"]) for word in final["words"]] for final in expected]
    assert interim[0].channel.alternatives[0].transcript and all(each.speech_final for each in finals)
    assert flushed.from_finalize and messages[-1].duration == len(audio) / 32000


async def test_without_endpointing_finals_still_come_at_pauses_and_end_no_turn(tiny_server):
    async with listening(tiny_server, encoding="linear16", endpointing="false") as socket:
        await socket.send_media(HARBOUR.samples.tobytes() + bytes(32000))
        await socket.send_close_stream()
        *results, _ = [message async for message in socket]
    assert [(each.is_final, each.speech_final) for each in results] == [(True, False)] * 2


async def test_a_finalize_before_any_audio_is_answered(tiny_server):
    async with listening(tiny_server) as socket:
        await socket.send_finalize()
        answer = await asyncio.wait_for(socket.recv(), 30)
        await socket.send_media(packed(TRAIN.samples, "wav", "pcm_s16le", to_rate=48000))
        await socket.send_close_stream()
        results, _ = await everything(socket)
    assert answer.from_finalize and answer.channel.alternatives[0].transcript == ""
    assert results.channel.alternatives[0].transcript


def test_a_noise_after_the_last_word_only_delays_the_end_of_the_utterance(server):
    dialect = greeted(server, "utterance_end_ms=1000")
    spoken = [Started(0), Final(0, [Word("Yes", 0, 0.4, 1)], "pause", None)]
    noise = [Started(1), Reached(48000), Saved(None, "pause", wordless=True)]
    told = [[each["type"] for each in dialect.tell(0, event)] for event in (*spoken, *noise, *[Reached(64000)] * 2)]
    assert told == [[], ["Results"], [], [], [], ["UtteranceEnd"], []]


async def test_without_an_encoding_the_audio_is_any_container(server):
    async with listening(server) as socket:
        await socket.send_media(packed(TRAIN.samples, "mp3", "libmp3lame"))
        await socket.send_close_stream()
        results, _ = [message async for message in socket]
    assert results.channel.alternatives[0].transcript.startswith("please tell me when the next train")


async def test_an_empty_frame_is_the_end_and_mulaw_is_8_khz(server):
    soundfile.write(raw := io.BytesIO(), soxr.resample(TRAIN.floats, TRAIN.rate, 8000), 8000, "ULAW", format="RAW")
    async with listening(server, encoding="mulaw", language_hint=["en-US", "en-GB"], extra="call:7") as socket:
        await socket.send_media(raw.getvalue())
        await socket.send_media(b"")
        results, metadata = await asyncio.wait_for(everything(socket), 30)
    assert results.channel.alternatives[0].transcript == "please tell me when the next train leaves"
    assert (metadata.duration, metadata.extra) == (len(raw.getvalue()) / 8000, {"call": "7"})


async def test_configure_is_answered_and_the_call_goes_on(server):
    many = ["next trane", *(f"product number {number}" for number in range(700))]  # too many for a URL
    strong = {"additional_query_parameters": {"hotword_strength": 3}}
    async with listening(server, encoding="linear16", keyterm="Oslo", request_options=strong) as socket:

        async def configure(**changes):
            await socket.send_configure(ListenV1Configure(**changes))
            answer = await socket.recv()
            return type(answer).model_validate(answer.model_dump())

        assert (await configure(keyterms=many)).keyterms == many
        assert (await configure(keyterms=["x"] * 1001)).code == "CONFIGURE_KEYTERM_LIMIT_EXCEEDED"
        await socket.send_media(TRAIN.samples[:100].tobytes())
        assert (await configure(keyterms=[])).code == "CONFIGURE_KEYTERMS_NOT_SUPPORTED"
        assert "dictation" in (await configure(features={"dictation": True})).description
        assert "language_hints" in (await configure(language_hints=["es"])).description
        assert (await configure(keyterms=many, features={"punctuate": True})).type == "ConfigureSuccess"
        await socket.send_media(TRAIN.samples[100:].tobytes())
        await socket.send_close_stream()
        results, _ = await everything(socket)
    assert "NEXT TRANE" in results.channel.alternatives[0].transcript


@pytest.mark.parametrize(
    ("query", "transcript"),
    [
        ("", "um this bullshit class is -5 %"),
        ("profanity_filter=true&punctuate=true", "Um, this ****, class, is -5 %"),
        ("profanity_filter=true&filler_words=false&language=en", "this **** class is -5 %"),
        ("filler_words=false&language=de", "um this bullshit class is -5 %"),
    ],
)
def test_words_are_written_as_asked(server, query, transcript):
    words = [Word(text, 0, 1, 1) for text in ("Um,", "this", "bullshit,", "class,", "is", "-5", "%")]
    (results,) = greeted(server, query).tell(0, Final(0, words, "pause", None))
    assert results["channel"]["alternatives"][0]["transcript"] == transcript


def test_a_keywords_weight_scales_its_strength(server):
    request = greeted(server, "keywords=a&keywords=b:0.5&keywords=c:10&keywords=d:99&keywords=e:0").opening().request
    assert dict(request.hotwords) == {"a": 1, "b": 0.5, "c": 2, "d": 2}


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("redact=pii", "redact 'pii'"),
        ("redact=phi&redact=false", "redact 'phi'"),
        ("redact=pci&language=de", "redact"),
        ("numerals=true&language=de", "numerals"),
        *[
            (f"{name}=true", name)
            for name in ("utterances", "dictation", "detect_entities", "detect_language", "diarize")
        ],
        ("alternatives=3", "alternatives"),
        ("keywords=kansas:-10", "keywords"),
        ("language_hint=de", "does not know 'de'"),
        ("language_hint=en&language_hint=es", "language_hint"),
        ("language=en&language_hint=es", "language_hint"),
        ("language=de&profanity_filter=true", "profanity_filter"),
        ("model=nova-9", "unknown model"),
        ("encoding=speex", "encoding"),
        ("chanels=2", "channels"),
    ],
)
async def test_a_refusal_names_its_cause(server, query, cause):
    async with connect(f"{server.url.replace('http', 'ws')}/v1/listen?{query}", proxy=None) as socket:
        assert cause in json.loads(await socket.recv())["description"]
        await socket.wait_closed()
        assert socket.close_code == 1008


@pytest.mark.parametrize("through", [agents.through_livekit, agents.through_pipecat])
async def test_voice_agents_on_their_default_settings(server, through):
    assert word_error_rate([HARBOUR.text], [await through(server.url, HARBOUR)]) < 10
