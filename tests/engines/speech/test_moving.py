"""A stream moves from engine to engine at random moments, through the ingress's journal."""

import random

import pytest

from parley.app.tasks.transcribe.buffer import AudioBuffer
from parley.app.tasks.transcribe.disk import Disk
from parley.app.tasks.transcribe.journal import SpeechJournal
from parley.engines.speech.types import (
    CREDIT_BYTES,
    WINDOW_BYTES,
    Audio,
    Credit,
    Done,
    End,
    Final,
    Flush,
    SpeechRequest,
)
from tests.engines.speech.test_engine import HARBOUR, TRAIN, Rig


def hear(script, request, rng, deaths, recogniser=None):
    """Sends within the window, as a sequence does. Returns the results, and the most audio that was ever kept."""
    rig = Rig(recogniser)
    script = list(script)
    buffer = AudioBuffer(Disk(each=1 << 20, total=1 << 20), "")
    journal = SpeechJournal(request)
    journal.open(request, buffer)
    results = []
    credit = WINDOW_BYTES
    job = None
    max_kept = 0
    while not (results and isinstance(results[-1], Done)):
        events = []
        if job is None or rng.random() < deaths:
            rig.engine.cancel(job)
            job = str(rng.random())
            again, inputs, events = journal.restart()
            rig.engine.start(job, again)
            rig.send(job, *inputs)
            max_kept = max(max_kept, sum(len(each.data) for each in inputs if isinstance(each, Audio)))
        for _ in range(rng.choice([1, 50])):
            if script and credit > 0:
                message = script.pop(0)
                if isinstance(message, Audio):
                    buffer.append_sent(message.data)
                else:
                    buffer.append_mark(message)
                    buffer.take(1)
                journal.sent(message)
                rig.send(job, message)
                credit -= len(message.data) if isinstance(message, Audio) else Flush.COST
        rig.run(rng.choice([0, 3, 30]))
        for event in [*events, *filter(None, map(journal.heard, rig.events.pop(job, [])))]:
            credit += event.size if isinstance(event, Credit) else 0
            results += [event] if isinstance(event, Final | Done) else []
        assert credit <= WINDOW_BYTES
        if not rig.engine.poll().value:
            assert credit > WINDOW_BYTES - CREDIT_BYTES or isinstance(results[-1], Done), "credit was lost"
    return results, max_kept


@pytest.mark.parametrize("seed", range(6))
def test_nothing_is_lost_or_repeated_and_what_is_kept_is_bounded(seed):
    rng = random.Random(seed)
    script = []
    request = SpeechRequest(model="asr", correlation_id="a", sample_rate=rng.choice([16000, 14000]))
    audio = HARBOUR * 2 + bytes(3_000_000) + (TRAIN + HARBOUR) * 2
    while audio:
        size = rng.choice([1, 3201, 40_000])
        script += [Audio(audio[:size]), *[Flush()] * (rng.random() < 0.1)]
        audio = audio[size:]
    script.append(End())
    expected, _ = hear(script, request, rng, deaths=0)
    moved, max_kept = hear(script, request, rng, deaths=0.3)
    assert moved == expected and len(moved) > 6 and 0 < max_kept < WINDOW_BYTES + 1_100_000
