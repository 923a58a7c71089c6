"""The speech engine's order of work and its bounds, step by step, with the real detector."""

import functools
import random
import time
import tracemalloc
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import soxr
from hypothesis import assume, given
from hypothesis import strategies as st

from parley.app.api.native import checkpoints
from parley.bench.recordings import cut
from parley.engines.runtime.compute import Urgency
from parley.engines.speech.engine import SpeechEngine
from parley.engines.speech.load import load_frontend
from parley.engines.speech.recogniser import Hypothesis
from parley.engines.speech.streaming.detector import FRESH_STATE, Scored
from parley.engines.speech.streaming.stream import Stream
from parley.engines.speech.types import (
    Audio,
    Checkpoint,
    Credit,
    Done,
    End,
    Final,
    Flush,
    Partial,
    Pausing,
    Saved,
    SpeechRequest,
    Started,
    Word,
)
from parley.engines.types import Failure
from tests.support.driver import is_ending
from tests.support.models import CLIPS

HARBOUR, TRAIN = (CLIPS[name].samples.tobytes() for name in ("harbour", "train"))
POISON = np.int16(-32768).tobytes()


@functools.cache
def frontend():
    return load_frontend(use_kernels=True)


class Fingerprints:
    """Hears one word in each clip: a digest of its samples and of where it is voiced. A full-scale sample breaks it."""

    path, pass_seconds, mute, languages, detects_language = "fingerprints", 12.0, False, {"en"}, False
    context_seconds = 0
    window_seconds = 0

    def transcribe(self, clips, hints):
        for _ in range(5):
            yield
        if any(clip.min() == -1 for clip in clips):
            raise RuntimeError("injected")
        return [Hypothesis([self._digest(*each)] * (not self.mute)) for each in zip(clips, hints, strict=True)]

    def _digest(self, clip, hints):
        return Word(str(hash((clip.tobytes(), hints.voiced, hints.cut_start, hints.cut_end))), 0, len(clip) / 16000, 1)


class Rig:
    def __init__(self, recogniser=None):
        self.recogniser, self.events, self.order = recogniser or Fingerprints(), defaultdict(list), []
        compute = SimpleNamespace(
            add=lambda stepper: None, wake=lambda: None, poll_again_in=lambda seconds: None, busy_seconds=0
        )
        self.engine = SpeechEngine(self.recogniser, frontend(), compute, self._receive)

    def start(self, job, *inputs, **request):
        self.engine.start(job, SpeechRequest(model="asr", correlation_id=job, **request))
        self.send(job, *inputs)

    def send(self, job, *inputs):
        for message in inputs:
            self.engine.send(job, message)

    def run(self, slices=10**6):
        while slices and self.engine.poll() is not Urgency.IDLE:
            self.engine.advance()
            slices -= 1

    def results(self, job):
        return [event for event in self.events[job] if not isinstance(event, Partial | Pausing | Credit | Saved)]

    def _receive(self, events):
        for job, event in events:
            self.events[job].append(event)
            self.order.append((job, type(event)))


@pytest.fixture
def rig():
    return Rig()


@pytest.mark.parametrize("seed", range(4))
def test_finals_do_not_depend_on_frames_pace_or_neighbours(rig, seed):
    rng = random.Random(seed)
    rates = {f"job-{index}": rng.choice([16000, 16000, 14000, 22050]) for index in range(8)}
    scripts = {}
    for job, rate in rates.items():
        parts = [HARBOUR[:70001], HARBOUR[70001:] + TRAIN[:9000] + (POISON if job == "job-0" else b"") + TRAIN[9000:]]
        rig.start(f"solo-{job}", Audio(parts[0]), Flush(), Audio(parts[1]), End(), sample_rate=rate)
        rig.run()
        rig.start(job, sample_rate=rate)
        scripts[job] = []
        for part, mark in zip(parts, (Flush(), End()), strict=True):
            while part:
                size = rng.choice([1, 333, 3200, 3200, 100_000])
                scripts[job].append(Audio(part[:size], live=rng.random() < 0.5))
                part = part[size:]
            scripts[job].append(mark)
    while waiting := [job for job in scripts if scripts[job]]:
        job = rng.choice(waiting)
        rig.send(job, scripts[job].pop(0))
        rig.run(rng.choice([0, 1, 20]))
        if job == "job-1" and len(scripts[job]) == 3:
            rig.engine.cancel(job)
    rig.run()

    for job in rates.keys() - {"job-0", "job-1"}:
        assert rig.results(job) == rig.results(f"solo-{job}") and len(rig.results(job)) > 3
        assert [is_ending(event) for event in rig.events[job]].index(True) == len(rig.events[job]) - 1
    assert not any(map(is_ending, rig.events["job-1"]))
    assert sum(map(is_ending, rig.events["job-0"])) == 1
    assert not rig.engine._streams


@pytest.mark.parametrize(
    ("rate", "pause", "context"), [(16000, 500, 10), (16000, 20000, 0), (11025, 0, 3), (44100, 500, 0)]
)
def test_a_stream_goes_on_from_any_checkpoint_as_it_would_have(rig, rate, pause, context):
    rig.recogniser.context_seconds = context
    said = np.frombuffer(HARBOUR * 3 + bytes(1_500_000) + TRAIN, np.int16)
    audio, flushes = soxr.resample(said, 16000, rate).tobytes(), [6 * rate + 2, 6 * rate + 1000]

    def hear(job, resume=None):
        start = 2 * resume.offset(rate) if resume else 0
        rig.start(job, sample_rate=rate, endpointing_ms=pause, resume=resume)
        for flush in (flush for flush in flushes if flush >= start):
            rig.send(job, Audio(audio[start:flush]), Flush())
            start = flush
        for message in (*map(Audio, cut(audio[start:], 4 * rate)), End()):
            rig.send(job, message)
            rig.run()
        return rig.results(job)

    whole = hear("whole")
    saved = [event.checkpoint for event in rig.events["whole"] if isinstance(event, Final | Saved)]
    assert len(saved) > len(whole) - 1 >= 3 and [each.origin for each in saved] == sorted(each.origin for each in saved)
    for number, checkpoint in enumerate(saved):
        assert (
            hear(f"resumed-{number}", *checkpoints.read(checkpoints.write([checkpoint]))) == whole[checkpoint.segment :]
        )


def test_a_clip_that_breaks_the_model_fails_alone(rig):
    for job, audio in {"before": TRAIN, "bad": TRAIN[:40000] + POISON + TRAIN[40000:], "after": TRAIN}.items():
        rig.start(job, Audio(audio), End())
    rig.run()
    assert [type(event) for event in rig.results("bad")] == [Failure]
    assert [type(event) for event in rig.results("before") + rig.results("after")] == [Final, Done] * 2


def test_a_fault_in_one_streams_state_fails_it_alone(rig):
    for job in ("bad", "good"):
        rig.start(job, Audio(TRAIN), End())
    rig.engine.poll()
    rig.engine._streams["bad"]._segmenter.pause = None
    rig.run()
    assert [type(event) for event in rig.results("bad") + rig.results("good")] == [Failure, Final, Done]


def test_a_stream_that_cannot_start_or_take_its_input_fails_alone(rig):
    places = {"origin": 0, "position": 0, "floor": 0, "start": None, "quiet_since": None}
    rig.start("unstarted", Audio(TRAIN), End(), resume=Checkpoint(detector=b"odd", scores=b"", **places))
    rig.start("unread", Audio(None), End())
    rig.start("good", Audio(TRAIN), End())
    rig.run()
    assert [type(event) for event in rig.results("unstarted") + rig.results("unread")] == [Failure, Failure]
    assert [type(event) for event in rig.results("good")] == [Final, Done] and not rig.engine._streams


def test_a_live_caller_overtakes_an_upload_in_mid_pass(rig):
    rig.start("upload", Audio(HARBOUR * 3, live=False), End())
    while not rig.engine._bulk.clips:
        rig.run(1)
    assert rig.engine.poll() is Urgency.PATIENT
    rig.start("live", Audio(TRAIN), End())
    assert rig.engine.poll() is Urgency.DEADLINE
    rig.run()
    assert [job for job, kind in rig.order if kind is Final][:2] == ["live", "upload"]


@pytest.mark.parametrize(("busy_share", "tenths_apart"), [(0.1, 3), (1, 10)])
def test_partials_come_as_often_as_there_is_time_and_never_behind_a_backlog(rig, busy_share, tenths_apart):
    for second in range(1, 5):  # which lie ahead, so that the test's own pace changes nothing
        rig.engine._cadence.adjust(busy_share * 1000 * second, time.monotonic() + 1000 * second)
    rig.start("backlog", Audio(HARBOUR), End())
    rig.start("live")
    rig.start("unwanted", partials=False)
    sent_by_partial = []
    for tenths, frame in enumerate(CLIPS["harbour"].frames(0.1)[:50], 1):
        rig.send("live", Audio(frame))
        rig.send("unwanted", Audio(frame))
        rig.engine._partials.rests_until = 0  # the test outruns the clock
        rig.run()
        sent_by_partial += [tenths] * (rig.order.count(("live", Partial)) - len(sent_by_partial))
    assert sent_by_partial[0] <= 13 and len(sent_by_partial) >= 4 and set(np.diff(sent_by_partial)) == {tenths_apart}
    assert ("backlog", Partial) not in rig.order and ("unwanted", Partial) not in rig.order


def test_a_final_is_ready_when_its_pause_ends_and_is_the_same_for_that(rig):
    audio = HARBOUR + bytes(32000)
    rig.start("ahead", Audio(audio), End(), endpointing_ms=800)
    rig.run()
    rig.start("live", endpointing_ms=800, partials=False)
    slices = []
    for frame in cut(audio, 1024):
        rig.send("live", Audio(frame))
        rig.run(1)  # enough to read, and not to recognise
        slices += [rig.order[-1]] if rig.order[-1] == ("live", Final) else []
        rig.order.append(None)
        rig.run()
    assert rig.results("live") == rig.results("ahead")[:-1] and len(slices) == len(rig.results("live")) > 0


def test_a_final_that_was_begun_early_is_given_up_when_speech_goes_on(rig):
    rig.start("job", Audio(TRAIN + bytes(8000)), endpointing_ms=5000, partials=False)
    while not rig.engine._early.batch:
        rig.run(1)
    (early,) = rig.engine._early.batch
    rig.send("job", Audio(TRAIN), End())
    rig.run()
    final, _ = rig.results("job")
    assert early.hypothesis is None and final.end > 5


def test_speech_is_announced_before_its_final_and_each_flush_is_answered(rig):
    rig.start("job", Flush(), Audio(HARBOUR[:40000]), Flush(), Audio(HARBOUR[40000:]), End(), speech_events=True)
    rig.run()
    events = [event for event in rig.events["job"] if not isinstance(event, Credit | Partial | Pausing)]
    assert [type(event) for event in events] == [Saved, *[Started, Final] * 3, Done]
    assert [event.ended_by for event in events[0:5:2]] == ["flush", "flush", "pause"]
    assert 0 < events[1].start < 0.5


@given(st.data())
def test_no_checkpoint_that_the_ingress_accepts_can_harm_the_engine(data):
    position = data.draw(st.integers(0, 400_000))
    near, frames = st.integers(max(0, position - 20_000), position + 2000), data.draw(st.integers(0, 30))
    start = data.draw(st.integers(max(0, position - 20_000), position)) if frames else None
    saved = Checkpoint(
        origin=max(0, (position if start is None else start) - data.draw(st.integers(0, 16000))),
        detector=bytes(1024),
        position=position,
        floor=data.draw(near | st.just(0)),
        start=start,
        quiet_since=data.draw(st.none() | near),
        scores=np.full(frames, data.draw(st.sampled_from([0, 1])), "<f4").tobytes(),
    )
    assume(checkpoints._is_valid(saved))
    rig = Rig()
    rig.start("job", resume=saved)
    for message in [
        *data.draw(st.lists(st.sampled_from([Flush(), Audio(TRAIN[:3000]), Audio(TRAIN[9000:50000])]))),
        End(),
    ]:
        rig.send("job", message)
        rig.run()
    assert isinstance(rig.events["job"][-1], Done)


def test_a_partial_is_taken_back_if_its_segment_has_no_words(rig):
    rig.start("job", Audio(TRAIN[:60000]))
    rig.run()
    rig.recogniser.mute = True
    rig.send("job", End())
    rig.run()
    shown, taken_back, done = (event for event in rig.events["job"] if not isinstance(event, Saved | Pausing))
    assert shown.text and (taken_back, done) == (Partial(0, []), Done(1.875))


@pytest.mark.parametrize("audio", [HARBOUR, bytes(len(HARBOUR))], ids=["speech", "silence"])
def test_memory_does_not_grow_with_the_stream(rig, audio):
    rig.start("job")
    tracemalloc.start()
    for _ in range(40):  # six minutes, which as floats are 24 MB
        rig.send("job", Audio(audio))
        rig.run()
        rig.events.clear()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2e6


def test_a_cut_for_length_that_lands_in_the_pause_still_ends_the_turn():
    scores = [1.0] * 615 + [0.0] * 40 + [1.0] * 20 + [0.0] * 40
    stream = Stream("job", SpeechRequest(model="asr", correlation_id="job", speech_events=True), Fingerprints())
    stream.receive(Audio(bytes(2 * 512 * len(scores))), now=0)
    while excerpt := stream.read():
        count = (excerpt.end - excerpt.start) // 512
        stream.segment(Scored(scores[:count], memoryview(FRESH_STATE * count)))
        scores = scores[count:]
    for clip in stream.due():
        clip.set_hypothesis(Hypothesis([Word("word", 0, 1, 1)]))
    events = [event for event in stream.events() if not isinstance(event, Credit | Pausing)]
    assert [getattr(event, "ended_by", "start") for event in events] == ["start", "length", "pause", "start", "pause"]
