"""A recording's segments are heard together, and a stream keeps to its script."""

import itertools
import random

import numpy as np
import pytest

from parley.app.api.native import checkpoints
from parley.bench.recordings import cut
from parley.engines.runtime.compute import finish
from parley.engines.speech.models.joined_speech import JoinedSpeech
from parley.engines.speech.recogniser import Hints, Hypothesis
from parley.engines.speech.streaming.window import MAX_SPAN
from parley.engines.speech.types import RATE, Audio, Done, End, Final, Flush, SpeechRequest, Word
from parley.engines.types import Failure
from tests.engines.speech import test_moving
from tests.engines.speech.test_engine import HARBOUR, POISON, TRAIN, Fingerprints, Rig

PAUSE = bytes(2 * RATE)
RECORDING = (TRAIN + PAUSE + HARBOUR) * 3 + PAUSE * 70 + TRAIN + PAUSE * 6 + TRAIN


class WindowPrints(Fingerprints):
    """A clip's word is a digest of its whole window, so it shows if that was cut differently."""

    window_seconds = 20

    def transcribe(self, clips, hints):
        own = yield from super().transcribe(clips, hints)
        windows = list(itertools.accumulate(not each.joined for each in hints))
        members = [
            tuple(each.words[0].word for each, other in zip(own, windows, strict=True) if other == n) for n in windows
        ]
        return [
            Hypothesis([Word(str(hash(window)), 0, len(clip) / RATE, 1)])
            for window, clip in zip(members, clips, strict=True)
        ]


def finals_of(rig, job):
    return [event for event in rig.results(job) if isinstance(event, Final)]


def test_windows_are_bounded_and_depend_on_neither_frames_nor_a_neighbours_failure():
    rig = Rig(WindowPrints())
    rig.start("alone", Audio(RECORDING, live=False), End(), recording=True)
    rig.run()
    rig.start("broken", Audio(TRAIN[:40000] + POISON + TRAIN[40000:], live=False), End(), recording=True)
    rig.start("among", *(Audio(frame, live=False) for frame in cut(RECORDING, 7001)), End(), recording=True)
    rig.run()
    assert rig.results("among") == rig.results("alone") and isinstance(rig.results("broken")[-1], Failure)
    windows = [list(same) for _, same in itertools.groupby(finals_of(rig, "alone"), lambda final: final.text)]
    assert len(windows) == 4 and max(map(len, windows)) >= 4
    for window in windows:
        assert sum(final.end - final.start for final in window) <= 20
        assert window[-1].end - window[0].start <= MAX_SPAN / RATE


def test_a_recording_resumes_from_every_final():
    rig = Rig(WindowPrints())
    rig.start("whole", Audio(RECORDING), End(), recording=True)
    rig.run()
    finals = finals_of(rig, "whole")
    for number, final in enumerate(finals, 1):
        (saved,) = checkpoints.read(checkpoints.write([final.checkpoint]))
        rig.start(str(number), Audio(RECORDING[2 * saved.offset(RATE) :]), End(), recording=True, resume=saved)
        rig.run()
        assert finals_of(rig, str(number)) == finals[number:]


@pytest.mark.parametrize("seed", range(3))
def test_a_recording_that_moves_between_workers_has_the_same_finals(seed):
    rng = random.Random(seed)
    script = [each for frame in cut(RECORDING, 40001) for each in (Audio(frame), *[Flush()] * (rng.random() < 0.03))]
    request = SpeechRequest(model="asr", correlation_id="a", recording=True)
    expected, _ = test_moving.hear([*script, End()], request, rng, 0, WindowPrints())
    moved, _ = test_moving.hear([*script, End()], request, rng, 0.2, WindowPrints())
    assert moved == expected and len(moved) > 10 and isinstance(moved[-1], Done)


class Scripted(Fingerprints):
    def __init__(self, *results):
        self.results = list(results)
        self.heard = []

    def transcribe(self, clips, hints):
        yield
        self.heard += [(len(clip) / RATE, each.script) for clip, each in zip(clips, hints, strict=True)]
        return [Hypothesis(self.results.pop(0)) for _ in clips]


def test_words_go_back_to_their_segments_and_speech_without_any_is_heard_alone():
    window = [Word("My", 0.25, 0.5, 1), Word("debit", 1.9, 2.25, 1), Word("card.", 2.5, 2.75, 1)]
    model = Scripted(window, [Word("Yes.", 0.25, 0.5, 0.6)], [Word("Mm", 0, 0.1, 0.5)])
    speech, noise = ((4000, 12000),), ((4000, 5000),)
    hints = [Hints(voiced=voiced, joined=bool(at)) for at, voiced in enumerate([speech, noise, speech, speech])]
    results = finish(JoinedSpeech(model).transcribe([np.zeros(RATE, np.float32)] * 4, hints))
    assert [[(word.word, word.start, word.end) for word in each.words] for each in results] == [
        [("My", 0.25, 0.5)],
        [],
        [("Yes.", 0.25, 0.5)],
        [("debit", 0, 0.25), ("card.", 0.5, 0.75)],
    ]
    assert [seconds for seconds, _ in model.heard] == [3, 1, 1]


def test_a_short_turn_in_another_script_is_heard_again_and_a_clear_one_changes_the_script():
    texts = ["How can I help", "Да", "Какая погода", "Yeah", "Duh", "Я"]
    model = Scripted(*([Word(word, 0, 1, 0.95) for word in text.split()] for text in texts))
    rig = Rig(model)
    rig.start("call", Audio((TRAIN + PAUSE) * 4, live=False), End())
    model.pass_seconds = 100
    rig.run()
    finals = finals_of(rig, "call")
    assert [final.text for final in finals] == ["How can I help", "Duh", "Какая погода", "Я"]
    assert [script for _, script in model.heard[4:]] == ["LATIN", "CYRILLIC"]
    assert [final.checkpoint.script for final in finals] == ["LATIN", "LATIN", "CYRILLIC", "CYRILLIC"]
