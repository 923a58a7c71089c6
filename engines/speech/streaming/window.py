"""Gathers a recording's segments, to be heard together. It sees only positions, so load cannot change a window."""

from dataclasses import replace

from parley.engines.speech.streaming.clips import Closed
from parley.engines.speech.types import RATE, Checkpoint

# The ingress keeps the audio that a window spans, silences too, in case it must be heard again elsewhere.
MAX_SPAN = 60 * RATE
MAX_SPAN_INPUTS = 2 << 20  # samples at the sender's rate


class Window:
    def __init__(self, seconds: float, sample_rate: int, resume: Checkpoint | None) -> None:
        """It takes `seconds` of segments."""
        self.segments: list[Closed] = []
        self.opening = resume and replace(resume, skip=0)  # the stream's state when its last segment opened
        self._start: Checkpoint | None = None  # the same, for the first segment here
        self._seconds = seconds
        self._max_span = min(MAX_SPAN, MAX_SPAN_INPUTS * RATE // sample_rate)

    def has_room_for(self, closed: Closed) -> bool:
        return sum(each.clip.seconds for each in (*self.segments, closed) if each.clip) <= self._seconds

    def is_overdue(self, position: int) -> bool:
        return self._start is not None and position - self._start.position >= self._max_span

    def add(self, closed: Closed) -> None:
        if not self.segments:
            self._start = self.opening
        elif closed.clip:
            closed.clip.joined = True
        self.segments.append(closed)

    def take(self) -> list[Closed]:
        """A stream that resumes within a window must hear all of it again, or its words would differ."""
        segments = self.segments
        for sent, closed in enumerate(segments[:-1], 1):
            assert self._start
            closed.after = replace(self._start, skip=sent)
        self.segments = []
        self._start = None
        return segments
