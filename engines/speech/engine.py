"""Runs all speech sequences of one model.

Live audio is read as it comes, between the layers of any pass. The recogniser has four lanes. In order of urgency:

1. live: the finals of callers who are waiting
2. early: finals that are begun during a pause, before it is long enough to end the segment, and guesses at them
3. partials, which for a recogniser that streams are the chunks of open segments
4. bulk: the finals of recordings, whose audio is read only as fast as it is recognised

With a recogniser that streams, the passes of the first three only wait. A lane after them runs the steps they share.
"""

import functools
import time
from collections import deque
from dataclasses import replace
from itertools import chain

import numpy as np

from parley.engines.interface import Emit, Event
from parley.engines.runtime.compute import ComputeThread, Pass, Urgency, isolating
from parley.engines.runtime.lag import Lag
from parley.engines.speech.chunked.recogniser import StreamingRecogniser
from parley.engines.speech.lanes import MAX_PASSES, Batch, Lane, pop_first
from parley.engines.speech.recogniser import Hints, Hypothesis, Recogniser
from parley.engines.speech.streaming.clips import Clip, by_window
from parley.engines.speech.streaming.detector import FRAME, NOTHING_SCORED, Frontend
from parley.engines.speech.streaming.partials import Cadence
from parley.engines.speech.streaming.stream import Stream
from parley.engines.speech.types import Done, SpeechInput, SpeechRequest
from parley.engines.types import Failure, Load, report

FRAMES_PER_READ = 2048  # of the detector's: a slice's worth
READS_PER_PASS = 16  # so that hours of silence cannot keep an upload's segment waiting
PARTIALS_SHARE = 0.5  # of the device's time at most: under load they thin out
GATHER_SECONDS = 0.08  # between the passes of a recogniser that streams, so that more chunks share each
MAX_WAITING_PASSES = 64  # of a lane, for those steps
SHORT_PASS_SECONDS = 100  # of audio. A GPU cannot pause a pass, so a live final may have to wait behind all of it
LIVE_FOR_SECONDS = 5  # after live audio, uploads keep to one short pass at a time
RESAMPLED_SECONDS = 20  # of audio: a slice's worth
DEVICE_POLL_SECONDS = 0.001


class SpeechEngine:
    ready = True

    def __init__(self, recogniser: Recogniser, frontend: Frontend, compute: ComputeThread, emit: Emit) -> None:
        self.path = recogniser.path
        self.languages = recogniser.languages
        self._recogniser = recogniser
        self._steps = recogniser.steps if isinstance(recogniser, StreamingRecogniser) else None
        self._frontend = frontend
        self._compute = compute
        self._emit = emit
        self._inbox: deque[tuple[str, SpeechRequest | SpeechInput | None]] = deque()  # None cancels
        self._streams: dict[str, Stream] = {}
        self._unread: dict[Stream, None] = {}  # live streams with input, longest waiting first
        self._live = Lane(Urgency.DEADLINE, self._live_turn)
        self._early = Lane(Urgency.DEADLINE, self._early_turn)
        self._partials = Lane(Urgency.DEADLINE, self._partials_turn, max_passes=1)
        self._bulk = Lane(Urgency.PATIENT, self._bulk_turn)
        self._stepping = Lane(Urgency.DEADLINE, self._stepping_turn, max_passes=1)
        self._lanes = self._live, self._early, self._partials, self._stepping, self._bulk
        if self._steps:
            self._stepping.has_work = self._steps.has_live_work
            for lane in self._live, self._early, self._partials:
                lane.max_passes = MAX_WAITING_PASSES
        self._cadence = Cadence()
        self._finals_first_until = 0.0
        self._live_until = 0.0
        self._reading_lag = Lag()
        self._finals_lag = Lag()
        self._steps_lag = Lag()
        self._events: list[tuple[str, Event]] = []
        compute.add(self)

    # Called from the event loop.

    @property
    def load(self) -> Load:
        batch = sum(len(lane.batch) for lane in self._lanes)
        is_full = self._steps is not None and self._steps.is_full
        lags = self._reading_lag, self._finals_lag, self._steps_lag
        return Load(batch, lagging=is_full or any(lag.lagging for lag in lags))

    def start(self, job: str, request: SpeechRequest) -> None:
        self.send(job, request)

    def cancel(self, job: str) -> None:
        self.send(job, None)

    def send(self, job: str, message: SpeechRequest | SpeechInput | None) -> None:
        self._inbox.append((job, message))
        self._compute.wake()

    async def close(self) -> None:
        pass

    # Called from the compute thread.

    def poll(self) -> Urgency:
        self._take_messages()
        self._bulk.max_passes = 1 if self._has_live_callers else MAX_PASSES
        if not (self._live.clips or self._live.passes):
            self._finals_lag.clear()
        if not (self._live.passes or self._early.passes or self._partials.passes):
            self._steps_lag.clear()
        if self._unread:
            return Urgency.DEADLINE
        self._reading_lag.clear()
        for lane in self._lanes:
            if lane.ready:
                return lane.urgency
        if any(lane.passes for lane in self._lanes):
            self._compute.poll_again_in(DEVICE_POLL_SECONDS)
        elif self._partials.streams:
            self._compute.poll_again_in(self._partials.rests_until - time.monotonic())
        return Urgency.IDLE

    def advance(self) -> None:
        lane = self._next_lane()
        if lane:
            lane.advance()
        else:
            began = time.monotonic()
            self._cadence.adjust(self._compute.busy_seconds, began)
            self._read(self._unread)
            ended = time.monotonic()
            has_more = self._unread or self._inbox
            self._finals_first_until = ended + (ended - began) if has_more else 0.0
            self._live_until = ended + LIVE_FOR_SECONDS
        if self._events:
            events = self._events
            self._events = []
            self._emit(events)

    @property
    def _has_live_callers(self) -> bool:
        return time.monotonic() < self._live_until

    @property
    def _has_time_to_guess(self) -> bool:
        return not (self._live.clips or self._live.passes or self._early.clips)

    def _next_lane(self) -> Lane | None:
        """None to read. When there is no end to the reading, live finals get half of the time and the rest waits."""
        lanes: tuple[Lane, ...] = self._lanes
        if self._unread:
            lanes = (self._live, self._early, self._stepping) if time.monotonic() < self._finals_first_until else ()
        ready = [lane for lane in lanes if lane.ready]
        if self._live in ready and self._early in ready and self._early_has_waited_longer():
            return self._early
        return ready[0] if ready else None

    def _early_has_waited_longer(self) -> bool:
        """Once its pause has lasted, an early final takes its turn among the live ones."""
        confirmed = [clip.heard_at for clip in (*self._early.batch, *self._early.clips) if _is_confirmed(clip)]
        live = self._live.oldest
        return bool(confirmed) and (live is None or min(confirmed) <= live.heard_at)

    def _take_messages(self) -> None:
        now = time.monotonic()
        for _ in range(len(self._inbox)):
            job, message = self._inbox.popleft()
            try:
                self._deliver(job, message, now)
            except Exception as error:
                if job in self._streams:
                    self._drop(self._streams[job])
                self._emit([(job, report(job, error))])

    def _deliver(self, job: str, message: SpeechRequest | SpeechInput | None, now: float) -> None:
        if isinstance(message, SpeechRequest):
            self._streams[job] = Stream(job, message, self._recogniser)
            return
        stream = self._streams.get(job)
        if stream is None:
            return
        if message is None:
            self._drop(stream)
            return
        was_live = stream.live
        stream.receive(message, now)
        if stream.live != was_live:
            (self._unread if was_live else self._bulk.streams).pop(stream, None)
        self._queue_read(stream)

    def _queue_read(self, stream: Stream) -> None:
        # What is not read earns no credit, so the rest stays with its sender. That bounds memory.
        if not stream.waveform.unread:
            return
        if not stream.live:
            self._bulk.streams[stream] = None
        elif not stream.backlogged:
            self._unread[stream] = None

    def _queue(self, stream: Stream) -> None:
        """Put the stream in line for the first that it needs of: a read, an early final, a guess, a partial."""
        if stream.waveform.unread:
            self._queue_read(stream)
        elif stream.wants_early_final and not self._early.holds(self._recogniser.pass_seconds):
            self._early.clips.append(stream.begin_early_final())
        elif self._has_time_to_guess and (guess := stream.begin_guess()):
            self._early.clips.append(guess)
        elif stream.wants_partial(self._cadence.interval):
            self._partials.streams[stream] = None

    def _live_turn(self, batch: Batch) -> Pass[None]:
        clips = self._live.next_clips(self._recogniser.pass_seconds)
        for clip in clips:
            if clip.stream.at_natural_pace:
                self._finals_lag.observe(clip.heard_at, time.monotonic())
        yield from self._recognise(batch, clips)

    def _early_turn(self, batch: Batch) -> Pass[None]:
        """Starts on a final while its pause is still being waited out. Meanwhile it serves as a partial."""
        lane = self._early
        wanted = [clip for clip in lane.clips if clip.wanted]
        lane.clips = deque(sorted(wanted, key=_is_confirmed, reverse=True))
        yield from self._recognise(batch, lane.next_clips(self._recogniser.pass_seconds), send_partials=True)

    def _partials_turn(self, batch: Batch) -> Pass[None]:
        lane = self._partials
        windows = []
        room = min(self._recogniser.pass_seconds, SHORT_PASS_SECONDS)
        while lane.streams and room > 0:
            stream = pop_first(lane.streams)
            try:
                if stream.wants_partial(self._cadence.interval):
                    windows.append(stream.partial_window())
                    room -= windows[-1].seconds
            except Exception as error:
                self._fail(stream, error)
        if self._steps and not lane.streams:  # every chunk must be heard some time, so these do not thin out
            lane.rests_until = time.monotonic() + GATHER_SECONDS
        lane.spent = 0.0
        yield from self._recognise(batch, windows, send_partials=True)
        if not self._steps:
            lane.rests_until = time.monotonic() + lane.spent * (1 / PARTIALS_SHARE - 1)

    def _stepping_turn(self, batch: Batch) -> Pass[None]:
        assert self._steps
        return self._steps.step_live()

    def _bulk_turn(self, batch: Batch) -> Pass[None]:
        lane = self._bulk
        seconds = self._recogniser.pass_seconds
        if self._has_live_callers:
            seconds = min(seconds, SHORT_PASS_SECONDS)
        for _ in range(READS_PER_PASS):
            if not lane.streams or lane.holds(seconds):
                break
            self._read(lane.streams)
            if lane.streams:
                yield None
        yield from self._recognise(batch, lane.next_clips(seconds))

    def _read(self, waiting: dict[Stream, None]) -> None:
        """Take in audio from the waiting streams, run the detector on all of it at once, and find their segments."""
        now = time.monotonic()
        streams = []
        excerpts = {}
        room = FRAMES_PER_READ
        while waiting and room > 0:
            stream = pop_first(waiting)
            if stream.at_natural_pace:
                self._reading_lag.observe(stream.unread_since, now)
            try:
                excerpt = stream.read()
            except Exception as error:
                self._fail(stream, error)
                continue
            streams.append(stream)
            room -= (excerpt.end - excerpt.start) // FRAME if excerpt else 1
            if excerpt:
                excerpts[stream] = excerpt

        scores = {}
        try:
            states = [stream.detector_state for stream in excerpts]
            scores = dict(zip(excerpts, self._frontend.detector.score(list(excerpts.values()), states), strict=True))
        except Exception as error:
            for stream in excerpts:
                self._fail(stream, error)

        for stream in streams:
            try:
                if not stream.dropped:
                    stream.segment(scores.get(stream, NOTHING_SCORED))
                    self._report(stream)
            except Exception as error:
                self._fail(stream, error)

    def _recognise(self, batch: Batch, clips: list[Clip], send_partials: bool = False) -> Pass[None]:
        def deliver(clip: Clip, hypothesis: Hypothesis) -> None:
            try:
                if clip.awaited:
                    self._take_result(clip, hypothesis, send_partials)
            except Exception as error:
                self._fail(clip.stream, error)

        def compute(windows: list[list[Clip]]) -> Pass[list[Hypothesis]]:
            part = list(chain(*windows))
            samples = yield from self._resample(part)
            hints = [replace(clip.hints or Hints(), deliver=functools.partial(deliver, clip)) for clip in part]
            return (yield from self._recogniser.transcribe(samples, hints))

        def succeeded(windows: list[list[Clip]], results: list[Hypothesis]) -> None:
            for clip, hypothesis in zip(chain(*windows), results, strict=True):
                deliver(clip, hypothesis)

        def failed(window: list[Clip], error: Exception) -> None:
            if any(clip.hypothesis is None for clip in window):
                self._fail(window[0].stream, error)

        batch += [clip for clip in clips if clip.wanted]
        if not batch:
            return
        for pending in isolating(by_window(batch), compute, succeeded, failed):
            yield pending
            if not any(clip.awaited for clip in batch):
                break

    def _resample(self, clips: list[Clip]) -> Pass[list[np.ndarray]]:
        samples = []
        seconds = 0.0
        for clip in clips:
            if seconds >= RESAMPLED_SECONDS:
                yield None
                seconds = 0.0
            samples.append(self._frontend.resample(clip.audio))
            seconds += clip.seconds
        return samples

    def _take_result(self, clip: Clip, hypothesis: Hypothesis, send_partial: bool) -> None:
        stream = clip.stream
        clip.set_hypothesis(hypothesis)
        if self._steps and stream.at_natural_pace:  # its pass began at once, so the wait shows only now
            self._steps_lag.observe(clip.heard_at, time.monotonic())
        partial = stream.partial(clip) if send_partial else None
        if partial:
            self._events.append((stream.job, partial))
        self._report(stream)

    def _report(self, stream: Stream) -> None:
        """Collect the stream's events, and then queue its next work or drop it."""
        for event in stream.events():
            self._events.append((stream.job, event))
            if isinstance(event, Done | Failure):
                self._drop(stream)
                return
        stream.free_slots()
        (self._live if stream.live else self._bulk).clips += stream.due()
        self._queue(stream)

    def _fail(self, stream: Stream, error: Exception) -> None:
        """An error ends its own stream, and no other."""
        if not stream.dropped:
            self._events.append((stream.job, report(stream.job, error)))
            self._drop(stream)

    def _drop(self, stream: Stream) -> None:
        stream.dropped = True
        stream.free_slots()
        del self._streams[stream.job]
        for waiting in (self._unread, self._partials.streams, self._bulk.streams):
            waiting.pop(stream, None)


def _is_confirmed(early: Clip) -> bool:
    """Its pause has lasted, so a client is waiting for it now."""
    return early.awaited and early is not early.stream.early and bool(early.hints and early.hints.final)
