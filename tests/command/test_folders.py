"""`parley transcribe` on a folder, and with speakers."""

import re
import shutil

import numpy as np

from tests.command.test_transcribe import GARDEN, TRAIN, WORDS, cut_short
from tests.support.audio import packed
from tests.support.calls import CALL, has_the_turns


def results(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.txt"))


def test_a_folder_is_walked_and_a_second_run_does_only_what_failed(parley, tmp_path):
    (tmp_path / "may").mkdir()
    for name in ("a.flac", "a.WAV", "may/b.c.flac", "._a.flac"):
        shutil.copy(TRAIN.path, tmp_path / name)
    (tmp_path / "notes.md").write_text("no recording")
    cut_short(tmp_path / "broken.flac")
    status, out, err = parley("transcribe", tmp_path, "--jobs", 2)
    assert (
        (status, out) == (1, "") and "broken.flac" in err and err.endswith("3 transcribed, 0 already done, 1 failed.\n")
    )
    assert results(tmp_path) == ["a.WAV.txt", "a.flac.txt", "may/b.c.txt"]
    assert (tmp_path / "may/b.c.txt").read_text() == f"{WORDS}\n"

    shutil.copy(GARDEN.path, tmp_path / "broken.flac")
    (tmp_path / "a.flac.txt").write_text("corrected")
    assert parley("transcribe", tmp_path) == (0, "", "1 transcribed, 3 already done, 0 failed.\n")
    assert (tmp_path / "a.flac.txt").read_text() == "corrected" and not list(tmp_path.glob("*.partial"))


def test_results_go_under_a_chosen_folder(parley, tmp_path):
    (tmp_path / "in/may").mkdir(parents=True)
    assert parley("transcribe", tmp_path / "in").fails_with("has no recordings")
    (tmp_path / "in/may/call.wav").write_bytes(CALL)
    shutil.copy(TRAIN.path, tmp_path / "in")
    status, _, err = parley("transcribe", tmp_path / "in", "--output-dir", tmp_path / "out", "--speakers")
    assert status == 1 and re.search(r"train.flac.*--speakers.*within one channel", err)
    assert results(tmp_path) == ["out/may/call.txt"]
    assert has_the_turns(re.findall("Speaker (.): (.*)", (tmp_path / "out/may/call.txt").read_text()))


def test_a_folder_waits_for_room_on_the_server(parley, server, tmp_path):
    for name in "abc":
        shutil.copy(TRAIN.path, tmp_path / f"{name}.flac")
    key = "k" * 16
    with server.ingress(api_keys=[{"name": "one", "key": key, "max_concurrent": 1}]) as url:
        assert parley("transcribe", tmp_path, "--url", url, "--api-key", key).status == 0


def test_an_option_that_no_file_can_have_stops_the_folder(parley, tmp_path):
    shutil.copy(TRAIN.path, tmp_path)
    status, _, err = parley("transcribe", tmp_path, "--redact", "pii")
    assert status and "cannot redact 'pii'" in err and not results(tmp_path)
    assert parley("transcribe", tmp_path, TRAIN.path).fails_with("by itself")
    assert parley("transcribe", TRAIN.path, "--jobs", 2).fails_with("--jobs")


def test_copies_of_one_signal_are_one_speaker(parley, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(packed(np.stack([TRAIN.samples] * 2, 1), "wav", "pcm_s16le"))
    assert parley("transcribe", path, "--speakers") == (0, f"Speaker A: {WORDS}\n", "")
