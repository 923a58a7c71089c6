"""`parley speak` and `Client.speak`."""

import io
import json
import subprocess
import wave

import av
import pytest

from load_tests.cluster import BIN
from parley import Client, ClientError
from parley.client.audio_files import in_whole_samples
from parley.client.portal import read_in_thread
from tests.command.support import on_a_terminal
from tests.support.voices import LJSPEECH

TEXT = "The garden has 12 trees."


def test_the_client_gives_a_whole_wav_or_a_stream_of_the_same_samples(server):
    with Client(server.url) as client:
        file = client.speak(TEXT, sample_rate=16000)
        parts = list(client.speak_stream(TEXT, sample_rate=16000))
        assert "TWELVE TREES" in client.transcribe(file).text
        with pytest.raises(ClientError, match="no voice 'nobody'"):
            client.speak(TEXT, voice="nobody")
    with wave.open(io.BytesIO(file)) as wav:
        assert (wav.getframerate(), 2 * wav.getnframes()) == (16000, len(file) - 44)
    assert len(parts) > 1 and b"".join(parts) == file[44:]


async def test_a_stream_is_never_cut_within_a_sample():
    parts = in_whole_samples(read_in_thread([b"a", b"bcd", b"e", b"f"]))
    assert [part async for part in parts] == [b"abcd", b"ef"]


def test_a_files_ending_chooses_its_format(parley, tmp_path):
    for name, kind in (("a.wav", "wav"), ("b.MP3", "mp3"), ("c.ogg", "ogg")):
        assert parley("speak", TEXT, "-o", tmp_path / name) == (0, "", "")
        with av.open(tmp_path / name) as container:
            assert container.format.name == kind
    assert parley("speak", TEXT, "-o", tmp_path / "d.txt").fails_with("give --format")


def test_a_refusal_leaves_the_file_as_it_was(parley, tmp_path):
    (file := tmp_path / "kept.wav").write_text("old")
    assert parley("speak", "Привет", "-o", file).fails_with("cannot read the script") and file.read_text() == "old"


def test_it_lists_the_voices(parley):
    assert LJSPEECH in parley("speak", "--voices").out
    assert "alloy" in json.loads(parley("speak", "--voices", "--json").out)["voices"][0]["aliases"]


def test_text_and_audio_go_through_pipes_but_audio_never_to_a_terminal(parley, server):
    command = [BIN / "parley", "speak", "-", "--format", "pcm"]
    piped = subprocess.run(command, input=f"\ufeff{TEXT}\r\n".encode(), capture_output=True, check=True)
    with Client(server.url) as client:
        assert piped.stdout == client.speak(TEXT, format="pcm")
    assert "cannot go to a terminal" in on_a_terminal("speak", TEXT)
