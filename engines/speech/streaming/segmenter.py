"""Where segments begin and end. It sees only the detector's scores, so load and chunking cannot move a boundary."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from parley.engines.speech.streaming.detector import FRAME
from parley.engines.speech.types import MAX_SEGMENT_SAMPLES, RATE, Span

SPEECH_ABOVE = 0.5
QUIET_BELOW = 0.35  # a score between the two changes nothing
MARGIN = RATE // 4  # kept on both sides of the speech
MIN_PAUSE_SAMPLES = RATE // 4  # a shorter one cuts words apart
MIN_VOICED_FRAMES = 2
CUT_FRAMES = 300  # an overlong segment is cut at the quietest place among this many last frames
CUT_SMOOTHING = 5  # frames
CUT_WITHIN = RATE // 8  # speech this near a segment's edge was cut there


@dataclass(frozen=True, slots=True)
class Segment:
    span: Span
    voiced: tuple[Span, ...] = ()  # where in it the detector is sure of speech

    @property
    def cut_start(self) -> bool:
        return bool(self.voiced) and self.voiced[0][0] - self.span[0] < CUT_WITHIN

    @property
    def cut_end(self) -> bool:
        return bool(self.voiced) and self.span[1] - self.voiced[-1][1] < CUT_WITHIN


@dataclass(slots=True)
class Segmenter:
    """Positions are samples from the stream's start."""

    pause: int  # how much quiet ends a segment
    position: int = 0  # the end of the last frame scored
    floor: int = 0  # the end of the last segment
    start: int | None = None  # of the open segment
    quiet_since: int | None = None
    scores: list[float] = field(default_factory=list)  # of the open segment's frames

    @property
    def needs_from(self) -> int:
        """No later segment or frame reaches before this, and it never moves back."""
        earliest_start = max(self.floor, self.position - MARGIN) if self.start is None else self.start
        return min(self.position, earliest_start)

    @property
    def certain_until(self) -> int:
        """The open segment reaches so far at least, unless it is cut for length."""
        return self.position if self.quiet_since is None else min(self.position, self.quiet_since + MARGIN)

    @property
    def is_speech(self) -> bool:
        """The open segment is more than a click."""
        return self.has_frames(MIN_VOICED_FRAMES, SPEECH_ABOVE)

    def has_frames(self, count: int, above: float) -> bool:
        """In the open segment."""
        voiced = 0
        for score in self.scores:
            voiced += score >= above
            if voiced >= count:
                return True
        return False

    @property
    def deadlines(self) -> tuple[int, ...]:
        """If the present pause lasts: the positions at which `expected_span` is known, and the segment ends."""
        assert self.quiet_since is not None
        frames = {math.ceil(quiet / FRAME) for quiet in (MARGIN, max(self.pause, MIN_PAUSE_SAMPLES))}
        return tuple(self.quiet_since + count * FRAME for count in sorted(frames))

    @property
    def expected_span(self) -> Span | None:
        """The span that the open segment will have if its pause lasts. None until the pause's margin has passed."""
        if self.start is None or self.quiet_since is None or self.position < self.quiet_since + MARGIN:
            return None
        end = self.quiet_since + MARGIN
        return (self.start, end) if self.is_speech and end - self.start >= FRAME else None

    def segment(self, span: Span) -> Segment:
        """The open segment, as far as `span` goes."""
        voiced = []
        position = self.position - len(self.scores) * FRAME
        for is_voiced, run in itertools.groupby(score >= SPEECH_ABOVE for score in self.scores):
            start = max(position, span[0])
            position += len(list(run)) * FRAME
            end = min(position, span[1])
            if is_voiced and start < end:
                voiced.append((start, end))
        return Segment(span, tuple(voiced))

    def step(self, score: float) -> Segment | None:
        """Take the next frame's score. Returns the segment that it ends, if any."""
        frame_start = self.position
        self.position += FRAME
        if self.start is None:
            if score < SPEECH_ABOVE:
                return None
            self.start = max(self.floor, frame_start - MARGIN)
        self.scores.append(score)
        if score >= SPEECH_ABOVE:
            self.quiet_since = None
        elif score < QUIET_BELOW and self.quiet_since is None:
            self.quiet_since = frame_start

        if self.quiet_since is not None and self.position - self.quiet_since >= max(self.pause, MIN_PAUSE_SAMPLES):
            return self.close(self.position)
        if self.position + FRAME - self.start > MAX_SEGMENT_SAMPLES:
            return self._cut()
        return None

    def close(self, limit: int) -> Segment | None:
        """End the open segment at `limit` at the latest."""
        if self.start is None:
            return None
        start = self.start
        end = limit if self.quiet_since is None else min(limit, self.quiet_since + MARGIN)
        is_speech = self.is_speech
        segment = self.segment((start, end))
        self.start = None
        self.quiet_since = None
        self.scores = []
        if not is_speech or end - start < FRAME:  # a resumed stream can end before its segment
            return None
        self.floor = end
        return segment

    def _cut(self) -> Segment:
        """End an overlong segment. The frames after the cut are carried over, and open the next."""
        assert self.start is not None
        loudness = np.convolve(self.scores[-CUT_FRAMES:], np.ones(CUT_SMOOTHING), "valid")
        carried = int(loudness[::-1].argmin()) + CUT_SMOOTHING // 2
        end = self.position - carried * FRAME
        segment = self.segment((self.start, end))
        self.floor = end
        self.start = end
        self.scores = self.scores[-carried:]
        return segment
