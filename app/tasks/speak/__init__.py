"""Text to speech."""

from typing import get_args

from parley.app.backend import Event
from parley.app.tasks.speak.journal import VoiceJournal
from parley.app.tasks.speak.metrics import VoiceMetrics
from parley.app.tasks.speak.settings import VoiceModel
from parley.app.tasks.task import Task
from parley.app.tasks.usage import Unit
from parley.engines.voice.types import (
    Done,
    End,
    Flushed,
    Piece,
    Text,
    VoiceEvent,
    VoiceInput,
    VoiceModelSpec,
    VoiceRequest,
)


class Speak(Task):
    name = "speak"
    settings_type = VoiceModel
    spec_type = VoiceModelSpec
    request_type = VoiceRequest
    input_types = get_args(VoiceInput)
    event_types = get_args(VoiceEvent)
    journal_type = VoiceJournal
    metrics_type = VoiceMetrics
    units = Unit.SPOKEN_SECONDS, Unit.SPOKEN_CHARACTERS
    jobs_name = "syntheses"
    jobs_help = "Texts being spoken, and open sockets for that."
    default_limit = 512

    def is_result(self, event: Event) -> bool:
        return isinstance(event, Done)

    def is_progress(self, event: Event) -> bool:
        return isinstance(event, Piece | Flushed)

    def probe(self) -> tuple[VoiceRequest, list[VoiceInput]]:
        """Nobody takes its pieces, so it is short enough to need no `Taken`."""
        return VoiceRequest(""), [Text("Hi."), End()]

    def asks_as_live(self, request: VoiceRequest) -> bool:
        return request.live

    def is_admitted(self, request: VoiceRequest) -> bool:
        return request.in_conversation
