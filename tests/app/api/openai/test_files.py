"""`/v1/audio/transcriptions`, through OpenAI's own client."""

import asyncio
import os
import re
import socket
import tempfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import openai
import pytest
import soxr

from parley.bench.recordings import word_error_rate
from parley.bench.speech import END, stream
from tests.support.audio import Track, film, packed
from tests.support.models import CLIPS

HARBOUR, TRAIN = CLIPS["harbour"], CLIPS["train"]
KINDS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "mp4": "aac", "ogg": "libopus", "webm": "libopus"}
KINDS |= {"aiff": "pcm_s16be"}


@contextmanager
def transcriber(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda data, **options: client.audio.transcriptions.create(
            file=("misleading.txt", data), **{"model": "asr"} | options
        )


@pytest.fixture
def transcribe(server):
    with transcriber(server) as transcribe:
        yield transcribe


@pytest.fixture
def tiny_transcribe(tiny_server):
    with transcriber(tiny_server) as transcribe:
        yield transcribe


def test_every_format_of_reply_has_the_websockets_words_and_times(tiny_server, tiny_transcribe):
    low = soxr.resample(HARBOUR.samples, 16000, 11025)
    stereo = np.stack([low, low // 2], 1)
    heard = asyncio.run(stream(tiny_server.url, [stereo.tobytes(), END], sample_rate=11025, channels=2, recording=True))
    wav, finals = packed(stereo, "wav", "pcm_s16le", 11025), heard.of("final")
    assert tiny_transcribe(wav, language="en", prompt="Boats.", temperature=0).text == heard.text
    assert tiny_transcribe(wav, response_format="text") == heard.text + "\n"

    verbose = tiny_transcribe(wav, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    type(verbose).model_validate(verbose.model_dump())
    assert [(each.start, each.text) for each in verbose.segments] == [(each["start"], each["text"]) for each in finals]
    assert [word.end for word in verbose.words] == [word["end"] for final in finals for word in final["words"]]
    assert verbose.duration == heard.ending["duration"]

    srt, vtt = (tiny_transcribe(wav, response_format=kind) for kind in ("srt", "vtt"))
    cues = re.findall(r"(\d+)\n00:00:(\d\d,\d{3}) --> 00:00:\d\d,\d{3}\n(.+)\n\n", srt)
    assert " ".join(text for _, _, text in cues) == heard.text and cues[0][:2] == (
        "1",
        f"{finals[0]['start']:06.3f}".replace(".", ","),
    )
    assert vtt == "WEBVTT\n\n" + re.sub(r"(?m)^\d+\n", "", srt).replace(",", ".")

    *deltas, done = tiny_transcribe(wav, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == heard.text and len(deltas) == len(finals)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_known_by_its_content_and_half_of_one_is_refused(transcribe, kind):
    data = packed(TRAIN.samples, kind, KINDS[kind])
    assert word_error_rate([TRAIN.text], [transcribe(data).text]) < 15  # one word, which a lossy codec costs this model
    for length in (len(data) // 2, 30):
        with pytest.raises(openai.BadRequestError, match="cut short"):
            transcribe(data[:length], stream=True)


def test_files_as_other_programs_write_them(transcribe):
    folder = Path(os.environ.get("PARLEY_SPEECH", "/nowhere")).with_name("audio-formats")
    if not folder.is_dir():
        pytest.skip("there is no folder audio-formats beside PARLEY_SPEECH")
    rows = [line.split(" | ") for line in (folder / "SOURCES.md").read_text().splitlines() if "github.com" in line]
    rows = [row for row in rows if len(row) > 6]
    assert len(rows) >= 20
    for name, *_, seconds in (row[:6] for row in rows):
        reply = transcribe((folder / name[2:]).read_bytes(), response_format="verbose_json")
        assert reply.duration == pytest.approx(float(seconds), abs=0.06), name
        assert "speech" not in name or reply.text.endswith(" TWO THREE")


def test_a_late_inverted_and_joined_recording_is_heard_whole_and_on_time(transcribe):
    def segments(data):
        return [(each.start, each.text) for each in transcribe(data, response_format="verbose_json").segments]

    ((start, text),) = segments(packed(TRAIN.samples, "wav", "pcm_s16le"))
    late = film("matroska", "flac", Track(TRAIN.samples, gap=(0, 5)), video_seconds=9)
    assert segments(late) == [(pytest.approx(start + 5, abs=0.05), text)]
    both = np.pad(np.stack([TRAIN.samples, -TRAIN.samples], 1), [(0, 16000), (0, 0)])
    later = pytest.approx(start + len(both) / 16000, abs=0.05)
    assert segments(2 * packed(both, "wav", "pcm_s16le")) == [(pytest.approx(start, abs=0.05), text), (later, text)]


def test_damage_is_refused_with_its_place_before_any_word(tiny_transcribe):
    data = packed(HARBOUR.samples, "flac", "flac")
    with pytest.raises(openai.BadRequestError, match=r"damaged at [5-7]\.\d s"):
        tiny_transcribe(data[: 2 * len(data) // 3] + data[5 * len(data) // 6 :], stream=True)


@pytest.mark.parametrize("rate", [1, 200_000_001])
def test_an_absurd_sample_rate_is_refused_before_it_is_resampled(tiny_transcribe, rate):
    data = packed(np.zeros(100, np.int16), "wav", "pcm_s16le")
    with pytest.raises(openai.BadRequestError, match="sample rate"):
        tiny_transcribe(data[:24] + rate.to_bytes(4, "little") + data[28:])


def test_a_form_cannot_fill_the_memory_and_a_full_disk_is_an_overload(tiny_transcribe, monkeypatch):
    wav = packed(np.zeros(9000, np.int16), "wav", "pcm_s16le")
    with pytest.raises(openai.BadRequestError, match="characters in all"):
        tiny_transcribe(wav, extra_body={f"field{number}": "x" * 30000 for number in range(100)})

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "write", full)
    with pytest.raises(openai.RateLimitError, match="disk"):
        tiny_transcribe(wav)


def test_silence_is_an_empty_result(tiny_transcribe):
    assert tiny_transcribe(packed(np.zeros(9000, np.int16), "wav", "pcm_s16le"), response_format="srt") == ""


def test_what_is_no_audio_is_refused_and_nothing_in_it_is_followed(tiny_transcribe, tmp_path):
    (tmp_path / "real.wav").write_bytes(packed(TRAIN.samples, "wav", "pcm_s16le"))
    with socket.create_server(("127.0.0.1", 0)) as own:
        address = f"http://127.0.0.1:{own.getsockname()[1]}/a.wav"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\n{address}\n#EXT-X-ENDLIST\n"
        listing = f"ffconcat version 1.0\nfile {tmp_path / 'real.wav'}\n"
        for data in (b"", b"Dear diary", np.random.default_rng(0).bytes(5000), playlist.encode(), listing.encode()):
            with pytest.raises(openai.BadRequestError, match=r"empty file|not in a format"):
                tiny_transcribe(data)
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"model": "llm"}, 400, "does not transcribe"),
        ({"model": "as"}, 404, "Did you mean"),
        ({"language": "de"}, 400, "does not know 'de'"),
        ({"response_format": "srts"}, 400, "Did you mean 'srt'"),
        ({"response_format": "srt", "stream": True}, 400, "stream"),
        ({"extra_body": {"hotword": "x"}}, 400, "Did you mean 'hotwords'"),
    ],
)
def test_a_bad_request_names_its_cause(transcribe, options, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        transcribe(packed(TRAIN.samples, "wav", "pcm_s16le"), **options)
    assert caught.value.status_code == status


def test_limits_and_broken_forms(tiny_server):
    route, wav = "/v1/audio/transcriptions", {"file": packed(TRAIN.samples, "wav", "pcm_s16le")}
    for limits in ({"file_mb": 0.01}, {"file_hours": 0.0001}):
        with tiny_server.ingress(limits=limits) as url:
            assert tiny_server.http.post(url + route, files=wav, data={"model": "asr"}).status_code == 413
    for kind, body in [
        ("application/json", b"{}"),
        ("multipart/form-data", b""),
        ("multipart/form-data; boundary=a", b"b"),
    ]:
        assert tiny_server.http.post(route, content=body, headers={"content-type": kind}).status_code == 400


@pytest.mark.thorough
def test_an_hour_takes_little_memory_and_its_times_do_not_drift(transcribe, tmp_path):
    clip = soxr.resample(TRAIN.samples, 16000, 11025)
    hour = packed(np.concatenate([clip, np.zeros(3600 * 11025 - len(clip), np.int16), clip]), "flac", "flac", 11025)
    tracemalloc.start()
    first, last = transcribe(hour, response_format="verbose_json").segments
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (last.start - 3600, last.text) == (pytest.approx(first.start, abs=0.04), first.text) and peak < 60e6
