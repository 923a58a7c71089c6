"""When a sequence's audio arrived: whether somebody is waiting for it, and how long they waited."""

import time
from array import array
from bisect import bisect_left

from parley.app.metrics.ingress import Metrics
from parley.engines.speech.types import NATURAL_PACE_SECONDS, SpeechRequest

# A sender is live while it is no further ahead of the clock than this. After a stall it may catch up, within bounds.
LIVE_PACE = 1.25
LIVE_LEAD_SECONDS = 3.0
CATCHING_UP_SECONDS = 60.0
STAMP_SECONDS = 0.05  # of audio between two stamps, at least
MAX_STAMPS = 600


class _Arrivals:
    """When recent audio came. In arrays, since an object for each stamp would make the garbage collector pause."""

    def __init__(self) -> None:
        self._audio_seconds = array("d")
        self._began = array("d")  # when the audio since the stamp before began to arrive
        self._ended = array("d")  # and when it was all here

    def stamp(self, audio_seconds: float, began: float, ended: float) -> None:
        if self._audio_seconds and audio_seconds - self._audio_seconds[-1] < STAMP_SECONDS:
            return
        self._audio_seconds.append(audio_seconds)
        self._began.append(began)
        self._ended.append(ended)
        if len(self._audio_seconds) > MAX_STAMPS:
            for column in (self._audio_seconds, self._began, self._ended):
                del column[0]

    def of(self, audio_seconds: float) -> float | None:
        """When that moment of the audio arrived. None before any has."""
        if not self._audio_seconds:
            return None
        number = min(bisect_left(self._audio_seconds, audio_seconds), len(self._audio_seconds) - 1)
        audio_after = max(0, self._audio_seconds[number] - audio_seconds)
        return max(self._began[number], self._ended[number] - audio_after)


class Pace:
    def __init__(self, request: SpeechRequest, metrics: Metrics) -> None:
        self.live = not request.recording
        self._recording = request.recording
        self._opened_at = time.monotonic()
        self._last_arrival = self._opened_at
        self._audio_seconds = request.offset / request.sample_rate
        self._allowed_lead = CATCHING_UP_SECONDS if request.resume else LIVE_LEAD_SECONDS
        self._arrivals = _Arrivals()
        self._audio_counter = metrics.audio.labels(request.model)
        self._final_delays = metrics.final.labels(request.model)

    @property
    def natural(self) -> bool:
        """It has been live for long enough to be somebody speaking."""
        return self.live and self._last_arrival - self._opened_at >= NATURAL_PACE_SECONDS

    def received(self, seconds: float, since: float) -> None:
        """This much more audio has arrived, from the time `since` until now."""
        now = time.monotonic()
        self._audio_counter.inc(seconds)
        self._audio_seconds += seconds
        earned = LIVE_PACE * (now - self._last_arrival)
        self._allowed_lead = min(self._allowed_lead + earned, CATCHING_UP_SECONDS) - seconds
        self._last_arrival = now
        self.live = self._allowed_lead >= 0 and not self._recording
        self._arrivals.stamp(self._audio_seconds, since, now)

    def finalised(self, end: float) -> None:
        """Measure the delay of a final whose last word ends at `end`."""
        arrival = self._arrivals.of(end)
        if self.live and arrival is not None:
            self._final_delays.observe(time.monotonic() - arrival)
