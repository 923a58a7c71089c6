"""What the ingress remembers of a sequence, so that another worker can carry on and the client cannot tell."""

from dataclasses import replace

from parley.app.backend import Event
from parley.app.tasks.transcribe.buffer import AudioBuffer
from parley.app.tasks.usage import Amounts, Unit
from parley.engines.speech.types import Audio, CaughtUp, Credit, Done, Final, Saved, SpeechInput, SpeechRequest, Started


class SpeechJournal:
    """The last checkpoint, and the sequence's buffer from there on. Credit and the longest segment bound its size."""

    def __init__(self, request: SpeechRequest) -> None:
        self._request = request
        self._buffer: AudioBuffer | None = None
        self._live = True
        self._is_done = False
        self._first_byte = 0
        self._last_speech_start = -1.0
        # Offsets, as `AudioBuffer.sent_cost` counts them.
        self._worker_credited = 0  # how far the present worker has given credit
        self._credited = 0  # how far any worker has

    def open(self, request: SpeechRequest, buffer: AudioBuffer) -> None:
        """The audio's format is decided. Until now, a worker only keeps a place for the sequence."""
        self._request = request
        self._buffer = buffer
        self._first_byte = buffer.start
        self._worker_credited = buffer.start_cost
        self._credited = buffer.start_cost

    @property
    def outstanding(self) -> bool:
        return self._buffer is not None and self._buffer.sent_cost > self._buffer.start_cost

    def sent(self, message: SpeechRequest | SpeechInput) -> None:
        """The buffer already holds it."""
        if isinstance(message, Audio):
            self._live = message.live

    def heard(self, event: Event) -> Event | None:
        if isinstance(event, Credit):
            return self._credit_until(self._worker_credited + event.size)
        if isinstance(event, CaughtUp):
            return None
        if isinstance(event, Started):
            if event.start <= self._last_speech_start:  # an earlier worker has announced it
                return None
            self._last_speech_start = event.start
        elif isinstance(event, Final | Saved):
            self._move_checkpoint(event)
        elif isinstance(event, Done):
            self._is_done = True
        return event

    def used(self, ended: bool) -> Amounts:
        """A live caller is heard as the audio comes. Faster audio queues, and counts up to the checkpoint."""
        if self._buffer is None:
            return {}
        keeps_pace = self._live and not self._request.recording
        heard_until = self._buffer.sent if keeps_pace or self._is_done else self._buffer.start
        return {Unit.HEARD_SECONDS: (heard_until - self._first_byte) / self._request.bytes_per_second}

    def restart(self) -> tuple[SpeechRequest | None, list[SpeechInput], list[Event]]:
        buffer = self._buffer
        if buffer is None:
            return None, [], []
        inputs = [Audio(piece, self._live) if isinstance(piece, bytes) else piece for piece in buffer.replay()]
        request = replace(self._request, catch_up=buffer.sent if inputs else None)
        # No worker will read what lies before the checkpoint again, so credit that is still due for it is given now.
        owed = self._credit_until(buffer.start_cost)
        return request, inputs, [owed] if owed else []

    def _credit_until(self, offset: int) -> Credit | None:
        """A new worker gives credit again for input that the old one had taken. Only the rest is passed on."""
        self._worker_credited = offset
        fresh = offset - self._credited
        if fresh <= 0:
            return None
        self._credited = offset
        return Credit(fresh)

    def _move_checkpoint(self, event: Final | Saved) -> None:
        assert self._buffer
        self._request = replace(self._request, resume=event.checkpoint)
        self._buffer.discard_before(self._request.offset * self._request.bytes_per_sample)
        if event.ended_by == "flush":
            self._buffer.discard_mark()
