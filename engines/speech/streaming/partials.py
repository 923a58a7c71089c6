"""The running guess at an open segment, and how often it is renewed."""

import time

from parley.engines.speech.streaming.stitch import stitch
from parley.engines.speech.types import RATE, Span, Word

# In samples of audio.
MIN_INTERVAL = RATE // 4
MAX_INTERVAL = RATE  # under more load, partials wait for their turn
FIRST_AFTER = 3 * RATE // 4  # less is a segment's margin and half a word
WINDOW = 3 * RATE
OVERLAP = 2 * RATE  # with the window before
MAX_WINDOW = 8 * RATE

SPARE_BELOW = 0.5  # the share of its time for which the compute thread may be busy, if partials come more often
ADJUST_SECONDS = 0.5


class Cadence:
    """The interval between partials. It shrinks only into time that no other work of the worker wants."""

    def __init__(self) -> None:
        self.interval = MIN_INTERVAL
        self._since = time.monotonic()
        self._busy_seconds = 0.0

    def adjust(self, busy_seconds: float, now: float) -> None:
        """`busy_seconds` is the compute thread's total."""
        if now - self._since < ADJUST_SECONDS:
            return
        busy_share = (busy_seconds - self._busy_seconds) / (now - self._since)
        fitting = round(self.interval * busy_share / SPARE_BELOW)
        self.interval = min(max(fitting, MIN_INTERVAL), MAX_INTERVAL)
        self._since = now
        self._busy_seconds = busy_seconds


class Partials:
    """Of one stream."""

    def __init__(self) -> None:
        self.shown = False  # the client has one that no final has replaced
        self._words: list[Word] = []
        self._until = 0  # where the last window ended

    def is_due(self, segment_start: int, end: int, interval: int) -> bool:
        return end - segment_start >= FIRST_AFTER and end - max(segment_start, self._until) >= interval

    def next_window(self, segment_start: int, end: int) -> Span:
        """The last few seconds; more if partials were skipped, so that their words have no hole."""
        start = min(end - WINDOW, self._until - OVERLAP)
        self._until = end
        return max(start, segment_start, end - MAX_WINDOW), end

    def join(self, segment_start: int, window: Span, words: list[Word]) -> list[Word]:
        """A window's words after those so far. Empty if there is nothing to show, as when it is outdated."""
        start, end = window
        if end < self._until:
            return []
        earlier = []
        if start > segment_start:
            earlier = [word for word in self._words if word.start >= segment_start / RATE]
        self._words = stitch(earlier, words, start / RATE)
        self._until = end
        self.shown |= bool(self._words)
        return self._words
