"""Speech recognition."""

from typing import get_args

import numpy as np

from parley.app.backend import Event
from parley.app.tasks.task import Task
from parley.app.tasks.transcribe.journal import SpeechJournal
from parley.app.tasks.transcribe.metrics import SpeechMetrics
from parley.app.tasks.transcribe.settings import SpeechModel
from parley.app.tasks.usage import Unit
from parley.engines.speech.types import (
    Audio,
    CaughtUp,
    Checkpoint,
    Done,
    End,
    Final,
    Saved,
    SpeechEvent,
    SpeechInput,
    SpeechRequest,
)
from parley.engines.types import SpeechModelSpec

PROBE_FRAMES = 32  # of the detector's: about a second


class Transcribe(Task):
    name = "transcribe"
    settings_type = SpeechModel
    spec_type = SpeechModelSpec
    request_type = SpeechRequest
    input_types = get_args(SpeechInput)
    event_types = get_args(SpeechEvent)
    journal_type = SpeechJournal
    metrics_type = SpeechMetrics
    units = (Unit.HEARD_SECONDS,)
    jobs_name = "sequences"
    jobs_help = "Live speech sequences."
    default_limit = 2560

    def is_result(self, event: Event) -> bool:
        return isinstance(event, Done)

    def is_progress(self, event: Event) -> bool:
        return isinstance(event, Final | Saved | CaughtUp)

    def probe(self) -> tuple[SpeechRequest, list[SpeechInput]]:
        """It resumes in the middle of a segment, so the recogniser gets its noise whatever the detector makes of it."""
        mid_segment = Checkpoint(
            origin=0,
            detector=np.zeros(Checkpoint.DETECTOR_FLOATS, "<f4").tobytes(),
            position=PROBE_FRAMES * Checkpoint.FRAME,
            floor=0,
            start=0,
            quiet_since=None,
            scores=np.ones(PROBE_FRAMES, "<f4").tobytes(),
        )
        request = SpeechRequest(model="", correlation_id="probe", partials=False, resume=mid_segment)
        noise = np.random.default_rng(0).integers(-1000, 1000, (PROBE_FRAMES + 2) * Checkpoint.FRAME)
        return request, [Audio(noise.astype("<i2").tobytes()), End()]

    def label(self, request: SpeechRequest) -> str:
        return request.correlation_id

    def language(self, request: SpeechRequest) -> str | None:
        return request.language

    def asks_as_live(self, request: SpeechRequest) -> bool:
        return request.is_new_caller

    def is_admitted(self, request: SpeechRequest) -> bool:
        return request.admitted
