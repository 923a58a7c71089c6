"""A queue of clips for the recogniser, and its passes in progress."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

from parley.engines.runtime.compute import Pass, Pending, Urgency
from parley.engines.speech.streaming.clips import Clip
from parley.engines.speech.streaming.stream import Stream

MAX_PASSES = 2  # of a lane at once
MAX_WAIT_SECONDS = 5  # for the device. Then a pass goes on and blocks, so that a hung GPU stops the heartbeat

Batch = list[Clip]  # what a pass is recognising, filled in by the pass itself


@dataclass(slots=True, eq=False)
class Running:
    """A pass in progress."""

    work: Pass[None]
    batch: Batch
    pending: Pending | None = None  # what it waits for
    paused_at: float = 0.0

    @property
    def can_go_on(self) -> bool:
        return not self.pending or self.pending() or time.monotonic() - self.paused_at > MAX_WAIT_SECONDS


@dataclass(slots=True, eq=False)
class Lane:
    """Work of one urgency. A pass pauses between layers while a more urgent lane has work.

    While a pass waits for the device, the lane may begin another, so that the device does not wait for the host.
    """

    urgency: Urgency
    turn: Callable[[Batch], Pass[None]]  # makes its next pass
    max_passes: int = MAX_PASSES
    has_work: Callable[[], bool] = bool  # of some other kind than clips and streams
    streams: dict[Stream, None] = field(default_factory=dict)  # waiting for a turn, longest first
    clips: deque[Clip] = field(default_factory=deque)  # waiting for the recogniser
    passes: list[Running] = field(default_factory=list)
    rests_until: float = 0.0  # its streams get no turn before this time
    spent: float = 0.0  # seconds of computing, and of waiting for the device

    @property
    def ready(self) -> bool:
        if any(running.can_go_on for running in self.passes):
            return True
        if len(self.passes) >= self.max_passes:
            return False
        return bool(self.clips) or self.has_work() or (bool(self.streams) and time.monotonic() >= self.rests_until)

    @property
    def batch(self) -> Batch:
        """Of all its passes."""
        return [clip for running in tuple(self.passes) for clip in running.batch]

    @property
    def oldest(self) -> Clip | None:
        """Of the clips that have no result yet."""
        return next((clip for clip in chain(self.batch, self.clips) if clip.awaited), None)

    def holds(self, seconds: float) -> bool:
        """Whether the waiting clips have this much audio."""
        for clip in self.clips:
            seconds -= clip.seconds
            if seconds <= 0:
                return True
        return False

    def next_clips(self, seconds: float) -> list[Clip]:
        clips = []
        while self.clips and (seconds > 0 or self.clips[0].joined):
            clips.append(self.clips.popleft())
            seconds -= clips[-1].seconds
        return clips

    def advance(self) -> None:
        """One slice, of the oldest pass that can go on or else of a new one."""
        running = next((running for running in self.passes if running.can_go_on), None) or self._begin()
        began = time.monotonic()
        if running.pending:
            self.spent += began - running.paused_at  # now, since a pass may read it in its last slice
        try:
            running.pending = next(running.work)
        except StopIteration:
            self.passes.remove(running)
        running.paused_at = time.monotonic()
        self.spent += running.paused_at - began

    def _begin(self) -> Running:
        batch: Batch = []
        running = Running(self.turn(batch), batch)
        self.passes.append(running)
        return running


def pop_first(streams: dict[Stream, None]) -> Stream:
    stream = next(iter(streams))
    del streams[stream]
    return stream
