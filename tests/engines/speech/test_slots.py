"""Streams that share the slots of a recogniser that streams."""

import random

import pytest

from parley.engines.speech import engine
from parley.engines.speech.load import load_recogniser
from parley.engines.speech.types import Audio, Done, End, Final, Flush, Partial, SpeechRequest, Word, text_of
from parley.engines.types import Failure
from tests.engines.speech.test_chunked import CPU, ENGLISH, saved  # noqa: F401
from tests.engines.speech.test_engine import HARBOUR, TRAIN, Rig
from tests.engines.speech.test_moving import hear
from tests.support.local import LocalServer
from tests.support.models import CLIPS

SILENCE = bytes(32000)
FRAME = 640  # bytes: 20 ms
UNBROKEN = HARBOUR[16000:80000] * 12  # longer than a segment may be


@pytest.fixture
def load(saved, monkeypatch):  # noqa: F811
    monkeypatch.setattr(engine, "GATHER_SECONDS", 0)
    return lambda kernels=True, **options: load_recogniser(saved(ENGLISH), CPU, kernels, **options)


def speak(rig, job, audio):
    for start in range(0, len(audio), FRAME):
        rig.send(job, Audio(audio[start : start + FRAME]))
        rig.run()


def recorded_rows(recogniser):
    rows = []
    hear_rows = recogniser.model.hear
    recogniser.model.hear = lambda step: rows.extend(step) or hear_rows(step)
    return rows


@pytest.mark.parametrize(
    ("seed", "kernels", "chunk_ms", "slots"),
    [(0, True, 80, 4), (1, True, 160, 64), (2, True, 560, 4), (3, True, 1120, 4), (4, False, 560, 4)],
)
def test_a_result_is_the_same_alone_and_among_others_under_any_framing(load, seed, kernels, chunk_ms, slots):
    rng = random.Random(seed)
    crowd = Rig(load(kernels, chunk_ms=chunk_ms, slots=slots))
    scripts = {}
    alone = {}
    for job in map(str, range(10)):
        first = UNBROKEN if job == "9" else rng.choice([HARBOUR, TRAIN])[: 2 * rng.randrange(20_000, 50_000)]
        parts = first, TRAIN + bytes(2 * rng.randrange(16000)) + HARBOUR
        options = {"sample_rate": rng.choice([16000, 14000]), "alternatives": rng.random() < 0.3}
        fresh = Rig(load(kernels, chunk_ms=chunk_ms, slots=4))
        fresh.start(job, Audio(parts[0], live=False), Flush(), Audio(parts[1], live=False), End(), **options)
        fresh.run()
        alone[job] = fresh.results(job)
        crowd.start(job, partials=rng.random() < 0.5, **options)
        scripts[job] = []
        for part, mark in zip(parts, (Flush(), End()), strict=True):
            while part:
                size = rng.choice([1, 333, 3200, 3200, 9000])
                scripts[job].append(Audio(part[:size], live=rng.random() < 0.98))
                part = part[size:]
            scripts[job].append(mark)
    most_in_use = 0
    while waiting := [job for job in scripts if scripts[job]]:
        job = rng.choice(waiting)
        crowd.send(job, scripts[job].pop(0))
        crowd.run(rng.choice([0, 1, 3, 50]))
        most_in_use = max(most_in_use, crowd.recogniser.slots.in_use)
        if job == "0" and len(scripts[job]) == 20:
            crowd.engine.cancel(job)
    crowd.run()

    for job in alone.keys() - {"0"}:
        assert crowd.results(job) == alone[job]
        assert isinstance(alone[job][0], Final) and isinstance(alone[job][-1], Done)
    assert alone["9"][0].ended_by == "length"
    assert most_in_use >= 4 and crowd.recogniser.slots.in_use == 0


@pytest.mark.parametrize("partials", [True, False])
def test_each_chunk_is_heard_once_and_silence_not_at_all(load, partials):
    rig = Rig(load(chunk_ms=160))
    rows = recorded_rows(rig.recogniser)
    rig.start("call", partials=partials)
    speak(rig, "call", SILENCE * 2)
    assert not rows and rig.recogniser.slots.in_use == 0
    speak(rig, "call", HARBOUR[:80000])
    assert rig.recogniser.slots.in_use == 1
    before_the_final = len(rows)
    rig.send("call", Flush())
    rig.run()
    assert len(rows) - before_the_final <= 3  # the last chunk, and the silence after a flush
    whole = [row.start for row in rows if row.is_whole]
    assert whole == list(range(0, 2 * len(whole), 2))
    assert rig.recogniser.slots.in_use == 0

    (final,) = rig.results("call")
    shown = [event.words for event in rig.events["call"] if isinstance(event, Partial)]
    assert len(shown) > 2 if partials else not shown
    for words in shown:
        assert text_of(final.words).startswith(text_of(words))
        assert [word.start for word in words] == [word.start for word in final.words[: len(words)]]


def test_with_every_slot_taken_the_worker_is_full_and_still_loses_no_final(load):
    rig = Rig(load(chunk_ms=560, slots=4))
    for job in "abcde":
        assert rig.engine.load.lagging == (job == "e")
        rig.start(job)
        speak(rig, job, HARBOUR[:64000])
    for job in "eabcd":
        speak(rig, job, HARBOUR[64000:] + SILENCE)
    assert rig.results("a") and all(rig.results(job) == rig.results("a") for job in "bcde")
    assert not rig.engine.load.lagging


def test_a_final_does_not_queue_behind_a_segment_that_is_heard_again(load):
    rig = Rig(load(chunk_ms=80))
    rig.start("short")
    speak(rig, "short", HARBOUR[:64000])
    rig.start("long", partials=False)
    speak(rig, "long", UNBROKEN[:630_000])
    rig.send("long", Audio(UNBROKEN[630_000:660_000]))
    rig.run(20)
    rows = recorded_rows(rig.recogniser)
    rig.send("short", Flush())
    while not rig.results("short"):
        rig.run(1)
    assert len(rows) < 20 and not rig.results("long")


def test_an_upload_takes_no_slot_from_a_caller_while_one_is_free(load):
    rig = Rig(load(chunk_ms=560, slots=8))
    for job in "abcdefg":
        rig.start(job)
        speak(rig, job, HARBOUR[:64000])
    rig.start("upload", Audio((TRAIN + SILENCE) * 8, live=False), End())
    rig.run()
    assert len(rig.results("upload")) > 8 and rig.recogniser.slots.in_use == 7


def test_a_turn_in_another_script_stays_as_it_was_heard(load):
    rig = Rig(load(chunk_ms=560))
    spoken = iter(["来週 東京 本社 会議", "はい"])
    rig.recogniser._speller.words = lambda *_, **__: [Word(word, 0, 1, 1) for word in next(spoken).split()]
    rig.start("call", Audio(HARBOUR[:40000] + SILENCE + TRAIN[:40000], live=False), End())
    rig.run()
    assert rig.results("call")[1].text == "はい"


def test_a_step_that_fails_ends_only_the_stream_that_fails_it(load):
    rig = Rig(load(chunk_ms=560))
    hear_rows = rig.recogniser.model.hear

    def fussy(rows):
        step = hear_rows(rows)
        yield next(step)
        yield next(step)  # by now a layer has written to its rings
        if any(row.window.min() == -1 for row in rows):
            raise RuntimeError("injected")
        return (yield from step)

    rig.recogniser.model.hear = fussy
    audio = {"good": HARBOUR, "bad": HARBOUR[:50000] + b"\0\x80" + HARBOUR[50002:], "alone": HARBOUR}
    for jobs in ("good", "bad"), ("alone",):
        for job in jobs:
            rig.start(job)
        for start in range(0, len(HARBOUR), 3200):
            for job in jobs:
                rig.send(job, Audio(audio[job][start : start + 3200]))
            rig.run()
        for job in jobs:
            rig.send(job, End())
        rig.run()
    assert rig.results("good") == rig.results("alone") and isinstance(rig.results("bad")[-1], Failure)
    assert rig.recogniser.slots.in_use == 0


@pytest.mark.parametrize("seed", range(2))
def test_a_failover_gives_the_same_words(load, seed):
    audio = HARBOUR + TRAIN + SILENCE + HARBOUR
    script = [*(Audio(audio[start : start + 1600]) for start in range(0, len(audio), 1600)), End()]
    request = SpeechRequest(model="asr", correlation_id="a")
    recogniser = load(chunk_ms=160)
    undisturbed, _ = hear(script, request, random.Random(seed), 0, recogniser)
    moved, _ = hear(script, request, random.Random(seed), 0.4, recogniser)
    assert moved == undisturbed and len(moved) > 2
    assert recogniser.slots.in_use == 0


def test_a_server_takes_its_settings_and_transcribes_a_file(saved):  # noqa: F811
    model = {"task": "transcribe", "source": str(saved(ENGLISH)), "chunk_ms": 560, "slots": 8}
    with LocalServer({"models": {"asr": model}}) as local:
        recogniser = local.host.engines["asr"]._recogniser
        assert (recogniser.chunking.frames, recogniser.slots.count) == (7, 8)
        files = {"file": CLIPS["harbour"].path.read_bytes()}
        reply = local.http.post("/v1/audio/transcriptions", data={"model": "asr"}, files=files)
        assert reply.json()["text"].startswith("w")
        local.assert_at_rest()
