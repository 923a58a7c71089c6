import io
import json
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest
import soundfile
import soxr

from load_tests.cluster import BIN
from parley import Client
from tests.command.support import on_a_terminal
from tests.support.models import CLIPS, ROOT

TRAIN = CLIPS["train"]
GARDEN = CLIPS["garden"]
WORDS = "PLEASE TELL ME WHEN THE NEXT TRAIN LEAVES"


def cut_short(path):
    """A FLAC file that breaks off soon after the train's sentence."""
    soundfile.write(path, np.concatenate([TRAIN.samples, GARDEN.samples]), TRAIN.rate)
    path.write_bytes(path.read_bytes()[:-40000])
    return path


def test_files_are_read_by_content(parley, tmp_path):
    samples = soxr.resample(TRAIN.floats, TRAIN.rate, 44100)
    soundfile.write(path := tmp_path / "my call.dat", np.stack([samples, samples], 1), 44100, format="MP3")
    assert parley("transcribe", path) == (0, f"{WORDS}\n", "")


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_subtitles_are_the_servers_own(parley, server, tmp_path, format):
    form = {"model": "asr", "response_format": format}
    expected = server.http.post("/v1/audio/transcriptions", data=form, files={"file": TRAIN.path.read_bytes()}).text
    assert parley("transcribe", TRAIN.path, "--format", format, "--output-dir", tmp_path / "new") == (0, "", "")
    assert (tmp_path / f"new/train.{format}").read_text() == expected and WORDS in expected


def test_json_and_ctm_have_the_same_words(parley, tmp_path):
    path = shutil.copy(TRAIN.path, tmp_path / "my call.flac")
    result = json.loads(parley("transcribe", path, "--json").out)
    rows = [line.split() for line in parley("transcribe", path, "--format", "ctm").out.splitlines()]
    assert (result["text"], result["duration"]) == (WORDS, pytest.approx(TRAIN.seconds))
    for row, word in zip(rows, result["segments"][0]["words"], strict=True):
        assert (row[:2], row[4]) == (["my_call", "1"], word["word"])
        numbers = word["start"], word["end"] - word["start"], word["confidence"]
        assert [float(row[index]) for index in (2, 3, 5)] == pytest.approx(numbers, abs=0.006)


def test_a_bad_file_does_not_stop_the_others(parley):
    result = parley("transcribe", ROOT / "LICENSE", TRAIN.path)
    assert (result.status, result.out) == (1, f"{TRAIN.path}: {WORDS}\n") and "LICENSE: The audio" in result.err


@pytest.mark.parametrize("format", ["srt", "json"])
def test_a_late_failure_keeps_what_was_heard(parley, tmp_path, format):
    path = cut_short(tmp_path / "cut.flac")
    assert parley("transcribe", path, "--format", format, "--output-dir", tmp_path).fails_with("cut short")
    assert "NEXT TRAIN" in path.with_suffix(f".{format}").read_text()


def test_an_earlier_result_stays_until_there_is_a_whole_new_one(parley, tmp_path):
    (result := tmp_path / "train.txt").write_text("earlier\n")
    result.chmod(0o600)
    assert parley("transcribe", TRAIN.path, "--output-dir", tmp_path, "--model", "ars").fails_with("Did you mean")
    assert (list(tmp_path.iterdir()), result.read_text()) == ([result], "earlier\n")

    cut = cut_short(tmp_path / "train.flac")
    assert parley("transcribe", cut, "--output-dir", tmp_path).fails_with("cut short")
    assert result.read_text() == "earlier\n" and "NEXT TRAIN" in (tmp_path / "train.txt.partial").read_text()

    assert parley("transcribe", TRAIN.path, "--output-dir", tmp_path) == (0, "", "")
    assert (set(tmp_path.iterdir()), result.read_text()) == ({cut, result}, f"{WORDS}\n")
    assert result.stat().st_mode & 0o777 == 0o600


def test_alaw_with_no_rate_is_8_khz(parley):
    soundfile.write(raw := io.BytesIO(), soxr.resample(TRAIN.floats, TRAIN.rate, 8000), 8000, "ALAW", format="RAW")
    command = [BIN / "parley", "transcribe", "-", "--encoding", "alaw"]
    assert subprocess.check_output(command, input=raw.getvalue(), timeout=120).decode() == f"{WORDS}\n"
    with Client() as client:
        assert list(client.live(bytes(8000), encoding="mulaw"))[-1].duration == 1


def test_a_terminal_gets_a_progress_bar(parley):
    assert re.search(rf"train.flac +[1-9]\d+%\|.*{WORDS}", on_a_terminal("transcribe", TRAIN.path), re.S)


def test_a_pipe_may_hold_a_container(parley):
    command = [BIN / "parley", "transcribe", "-"]
    assert subprocess.check_output(command, input=TRAIN.path.read_bytes(), timeout=120).decode() == f"{WORDS}\n"


def test_a_pipe_is_heard_as_it_comes_and_ctrl_c_ends_it_in_good_order(parley):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([BIN / "parley", "transcribe", "-", "--live"], **pipes) as process:
        process.stdin.write(TRAIN.samples[:24000].tobytes())
        process.stdin.flush()
        assert process.stderr.readline().decode().startswith("… PLEASE")
        process.stdin.write(TRAIN.samples[24000:].tobytes() + bytes(32000))
        process.stdin.flush()
        assert process.stdout.readline().decode() == f"{WORDS}\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0 and not process.stdout.read()  # with the pipe still open


def test_errors_are_one_sentence(parley, server, tmp_path):
    (tmp_path / "empty.wav").touch()
    for arguments, cause in [
        ((tmp_path / "missing.wav",), "missing.wav: No such file"),
        ((tmp_path / "empty.wav",), "is an empty file"),
        ((TRAIN.path, "--model", "ars"), "Did you mean 'asr'?"),
        ((TRAIN.path, "--url", f"{server.url}/elsewhere"), "No Parley server answers"),
        ((TRAIN.path, GARDEN.path, "--format", "srt"), "give --output-dir"),
        ((TRAIN.path, "train.wav", "--output-dir", tmp_path), "both be written to"),
    ]:
        assert (result := parley("transcribe", *arguments)).fails_with(cause), result
