"""`/v1/listen`, through Deepgram's own client and the frameworks' plugins."""

import json
from types import SimpleNamespace

import pytest
from deepgram import AsyncDeepgramClient, DeepgramClientEnvironment
from starlette.datastructures import QueryParams
from websockets.asyncio.client import connect

from app.channels import Channels
from app.deepgram import _Dialect
from engines.speech.types import Final, Reached, Saved, Started, Word
from parley.bench.recordings import word_error_rate
from parley.bench.speech import END, stream
from tests.support import agents
from tests.support.audio import packed
from tests.support.models import CLIPS

HARBOUR, TRAIN = CLIPS["harbour"], CLIPS["train"]


def listening(server, **options):
    address = server.url.replace("http", "ws")
    environment = DeepgramClientEnvironment(base=server.url, production=address, agent=address, agent_rest=server.url)
    return AsyncDeepgramClient(api_key="none", environment=environment).listen.v1.connect(model="asr", **options)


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


async def test_without_endpointing_finals_still_come_at_pauses_and_end_no_turn(server):
    async with listening(server, encoding="linear16", endpointing="false") as socket:
        await socket.send_media(HARBOUR.samples.tobytes() + bytes(32000))
        await socket.send_close_stream()
        *results, _ = [message async for message in socket]
    assert [(each.is_final, each.speech_final) for each in results] == [(True, False)] * 2


def test_a_noise_after_the_last_word_only_delays_the_end_of_the_utterance(server):
    websocket = SimpleNamespace(query_params=QueryParams("utterance_end_ms=1000"), scope={"parley.tenant": ""})
    dialect = _Dialect(server.settings, websocket)
    dialect.greet(Channels([SimpleNamespace(request=dialect.opening().request)], [None]))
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


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("redact=pci", "redact"),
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
