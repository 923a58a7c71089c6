"""Two-channel calls, through the clients of OpenAI and Deepgram."""

import hashlib
import re

import numpy as np
import openai
import pytest
from deepgram import DeepgramClient, DeepgramClientEnvironment
from deepgram.core.api_error import ApiError
from deepgram.types import ListenV1Response
from openai.types.audio import TranscriptionDiarized

from parley import Client, Final
from parley.app.speech import subtitles
from parley.app.speech.speakers import InTimeOrder
from parley.client.types import Word
from tests.app.api.test_deepgram import everything, listening
from tests.support.audio import by_libsndfile, packed
from tests.support.calls import CALL, CHANNELS, has_the_turns
from tests.support.models import CLIPS

TRAIN = CLIPS["train"]


@pytest.fixture
def transcribe(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda data, **options: client.audio.transcriptions.create(file=("a", data), model="asr", **options)


@pytest.fixture
def media(server):
    environment = DeepgramClientEnvironment(base=server.url, production="", agent="", agent_rest="")
    return DeepgramClient(api_key="none", environment=environment).listen.v1.media


def test_openais_client_gets_both_speakers_whole_and_streamed(transcribe):
    whole = transcribe(CALL, response_format="diarized_json", chunking_strategy="auto")
    TranscriptionDiarized.model_validate(whole.model_dump())
    assert has_the_turns((each.speaker, each.text) for each in whole.segments) and whole.duration == 14
    assert whole.segments[1].start < whole.segments[0].end
    *events, done = transcribe(CALL, response_format="diarized_json", stream=True)
    assert [each.model_dump() for each in events[1::2]] == [each.model_dump() for each in whole.segments]
    assert "".join(each.delta for each in events[::2]) == done.text == whole.text


@pytest.mark.parametrize(
    ("kind", "line"), [("text", "Speaker (.): (.*)"), ("srt", "Speaker (.): (.*)"), ("vtt", "<v Speaker (.)>(.*)")]
)
def test_text_and_subtitles_name_the_speakers(transcribe, kind, line):
    assert has_the_turns(re.findall(line, transcribe(CALL, response_format=kind, extra_body={"diarize": True})))


def test_a_turn_does_not_wait_for_a_silent_speaker():
    in_order = InTimeOrder(2)
    first, second = (Final(0, "a", start, start + 1, []) for start in (1, 9))
    assert in_order.add(0, first) == in_order.add(0, second) == []
    assert in_order.advance(1, 5) == [first] and in_order.rest() == [second]


def test_cues_are_in_order_where_speakers_overlap():
    long = Final(0, "a b", 0, 9, [Word("a", 0, 1), Word("b", 8, 9)], "A")
    short = Final(0, "c", 2, 3, [Word("c", 2, 3)], "B")
    assert re.findall(r": (\w)", subtitles.srt([long, short])) == ["a", "c", "b"]


@pytest.mark.parametrize(("kind", "codec"), [("wav", "pcm_s16le"), ("mp3", "libmp3lame")])
def test_two_copies_of_one_signal_are_one_speaker(transcribe, media, kind, codec):
    copies = packed(np.stack([TRAIN.samples, -np.roll(TRAIN.samples, 20) // 3], 1), kind, codec)
    (only,) = transcribe(copies, response_format="diarized_json").segments
    assert only.speaker == "A" and "LEAVES" in only.text
    assert len(media.transcribe_file(request=copies, multichannel=True).results.channels) == 1


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (TRAIN.path.read_bytes(), "diarized_json.*within one channel"),
        (by_libsndfile(np.zeros((800, 9)), "WAV", "PCM_16"), "9 channels"),
        (CALL + packed(TRAIN.samples, "wav", "pcm_s16le"), "from 2 channels to 1"),
    ],
    ids=["mono", "many", "changing"],
)
def test_audio_without_a_channel_for_each_speaker_is_refused(transcribe, audio, cause):
    with pytest.raises(openai.APIStatusError, match=cause):
        transcribe(audio, response_format="diarized_json")


def test_deepgrams_client_gets_utterances_and_paragraphs(media):
    reply = media.transcribe_file(request=CALL, model="nova-3", diarize=True, utterances=True, paragraphs=True)
    ListenV1Response.model_validate(reply.model_dump())
    assert (reply.metadata.duration, reply.metadata.sha256) == (14, hashlib.sha256(CALL).hexdigest())
    utterances = reply.results.utterances
    assert has_the_turns(("AB"[each.speaker], each.transcript) for each in utterances)
    ((best,),) = (channel.alternatives for channel in reply.results.channels)
    assert [word.speaker for word in best.words] == [each.speaker for each in utterances for _ in each.words]
    assert best.paragraphs.transcript == "\n" + "\n\n".join(f"Speaker {u.speaker}: {u.transcript}" for u in utterances)
    assert [each.num_words for each in best.paragraphs.paragraphs] == [len(each.words) for each in utterances]


def test_deepgrams_multichannel_and_raw_samples(media):
    reply = media.transcribe_file(request=CALL, multichannel=True, utterances=True, utt_split=10)
    texts = [channel.alternatives[0].transcript for channel in reply.results.channels]
    assert [(each.channel, each.transcript) for each in reply.results.utterances] == list(enumerate(texts))
    assert "morning" in texts[0] and "roses" in texts[1] and reply.metadata.channels == 2
    raw = {
        "multichannel": True,
        "encoding": "linear16",
        "request_options": {"additional_query_parameters": {"channels": 2}},
    }
    for body in (iter([CHANNELS.tobytes()]), CALL):
        assert media.transcribe_file(request=body, **raw).results.channels == reply.results.channels


def test_deepgrams_refusals_name_their_cause(server, media):
    with pytest.raises(ApiError, match=r"'url'.*send the audio itself"):
        media.transcribe_url(url=f"{server.url}/a.wav")
    for body, query, cause in (
        (TRAIN.path.read_bytes(), "diarize=true", "within one channel"),
        (CALL, "summarize=v2", "summarize"),
        (CALL, "interim_results=true", "interim_results"),
        (CALL, "redact=pii", "pii"),
        (b"", "", "empty"),
        (b"no audio", "", "audio"),
    ):
        reply = server.http.post(f"/v1/listen?{query}", content=body)
        assert reply.is_client_error and cause in reply.json()["err_msg"]
    with server.ingress(limits={"file_mb": 0.1}) as url:
        assert server.http.post(f"{url}/v1/listen", content=iter([CALL])).status_code == 413


async def test_a_live_calls_words_have_their_speaker(server):
    async with listening(server, encoding="linear16", channels=2, diarize=True) as socket:
        await socket.send_media(CHANNELS.tobytes())
        await socket.send_close_stream()
        *results, _ = await everything(socket)
    heard = [each.channel.alternatives[0] for each in sorted(results, key=lambda each: each.start)]
    assert has_the_turns(("AB"[int(each.words[0].speaker)], each.transcript) for each in heard)


def test_parleys_client_has_speakers(server):
    with Client(server.url) as client:
        transcript = client.transcribe(CALL, diarize=True)
        *finals, _ = client.live(CHANNELS.tobytes(), channels=2, multichannel=True, recording=True)
    assert has_the_turns((each.speaker, each.text) for each in transcript.segments)
    assert has_the_turns((each.speaker, each.text) for each in sorted(finals, key=lambda final: final.start))
    assert {word.speaker for word in transcript.words} == {"A", "B"}
