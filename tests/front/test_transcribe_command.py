import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr

from tests.support.models import CLIPS, ROOT

TRAIN = CLIPS["train"]


def transcribe(*arguments):
    command = [sys.executable, "-m", "parley", "transcribe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_files_are_read_by_content(server, tmp_path, format):
    samples = soxr.resample(TRAIN.floats, TRAIN.rate, 44100)
    soundfile.write(path := tmp_path / "my call.dat", np.stack([samples, samples], 1), 44100, format=format)
    result = transcribe(path, "--url", server.url)
    assert (result.returncode, result.stdout) == (0, "PLEASE TELL ME WHEN THE NEXT TRAIN LEAVES\n")


def test_live_shows_partials_apart_from_the_result(server):
    result = transcribe(TRAIN.path, "--url", server.url, "--live")
    assert result.stdout.count("\n") == 1 and "… PLEASE" in result.stderr


def test_errors_are_one_sentence(server, tmp_path):
    for arguments, cause in [
        ((tmp_path / "missing.wav",), "No such file"),
        ((ROOT / "LICENSE",), "cannot be read as WAV"),
        ((TRAIN.path, "--model", "ars"), "Did you mean 'asr'?"),
        ((TRAIN.path, "--url", f"{server.url}/elsewhere"), "no Parley server answers"),
    ]:
        result = transcribe("--url", server.url, *arguments)
        assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1


def test_the_command_starts_without_the_servers_packages():
    probe = "import sys, parley.cli, parley.commands.transcribe; print({'app', 'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"
