"""The state of one sequence: made at its start, shared with nobody, and gone at its end."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from engines.speech.audio import Decoder, Resampler
from engines.speech.detector import CONTEXT, FRAME, Scored, fresh_state
from engines.speech.segmenter import Segmenter, Span
from engines.speech.stitch import stitch
from engines.speech.types import (
    CREDIT_BYTES,
    RATE,
    CaughtUp,
    Checkpoint,
    Credit,
    Done,
    End,
    Final,
    Flush,
    Partial,
    Reached,
    Saved,
    SpeechEvent,
    SpeechInput,
    SpeechRequest,
    Word,
)
from engines.types import Failure

READ_SECONDS = 2  # of one stream at a turn
SAVE_EVERY = 4 * RATE  # without a final; the ingress keeps the audio since
PARTIAL_EVERY = RATE
PARTIAL_WINDOW, PARTIAL_OVERLAP, LONGEST_PARTIAL_WINDOW = 3 * RATE, 2 * RATE, 8 * RATE


@dataclass(slots=True, eq=False)
class Clip:
    """A stretch of a stream for the recogniser: a whole segment, or the window of a partial."""

    stream: "Stream"
    start: int
    samples: np.ndarray
    with_rivals: bool = False
    words: list[Word] | None = None
    reached: int = 0  # bytes of the stream that had been read before the segment closed
    after: Checkpoint | None = None

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    def heard(self, words: list[Word]) -> None:
        offset = self.start / RATE
        self.words = [
            replace(word, start=round(word.start + offset, 3), end=round(word.end + offset, 3)) for word in words
        ]


class Stream:
    def __init__(self, job: str, request: SpeechRequest) -> None:
        self.job, self.request = job, request
        self.inputs: deque[memoryview | Flush | End] = deque()
        self.detector_state = fresh_state()
        self.dropped = False
        self._decoder, self._resampler = Decoder(request), Resampler(request.sample_rate)
        self._segmenter = Segmenter(pause=request.endpointing_ms * RATE // 1000)
        self._audio, self._origin = bytearray(4 * CONTEXT), -CONTEXT  # float32 samples from `_origin` on
        self._flushing = self._ended = False
        self._owed = self._read = self._segmented = self._acknowledged = 0  # in bytes
        self._segments: deque[Clip] = deque()  # closed, and not yet sent
        self._finals = 0
        self._guess: list[Word] = []
        self._guessed_until = 0
        self._partial_shown = False
        self._unsent: Checkpoint | None = None
        self._saved_from, self._catch_up = 0, request.catch_up
        if request.resume:
            self._restore(request.resume)

    def _restore(self, saved: Checkpoint) -> None:
        self._finals, self._saved_from, offset = saved.segment, saved.origin, self.request.offset
        self.detector_state = np.frombuffer(saved.detector, "<f4").reshape(self.detector_state.shape)
        scores = np.frombuffer(saved.scores, "<f4").tolist()
        self._segmenter = Segmenter(
            self._segmenter.pause, saved.position, saved.floor, saved.start, saved.quiet_since, scores
        )
        self._origin = min(saved.origin, self._segmenter.needs_from) - CONTEXT
        self._audio = bytearray(4 * (saved.origin - self._origin))
        self._decoder.samples = self._resampler.received = offset
        self._resampler.produced = saved.origin
        self._read = self._segmented = self._acknowledged = offset * self.request.bytes_per_sample

    def _checkpoint(self, detector_state: np.ndarray) -> Checkpoint:
        """Its segment number is filled in when it is sent."""
        segmenter, self._unsent = self._segmenter, None
        self._saved_from = max(0, segmenter.needs_from - CONTEXT)
        return Checkpoint(
            segment=0,
            origin=self._saved_from,
            detector=detector_state.astype("<f4").tobytes(),
            position=segmenter.position,
            floor=segmenter.floor,
            start=segmenter.start,
            quiet_since=segmenter.quiet_since,
            scores=np.array(segmenter.scores, "<f4").tobytes(),
        )

    def receive(self, message: SpeechInput) -> None:
        if not self._ended:
            self.inputs.append(message if isinstance(message, Flush | End) else memoryview(message.data))

    def read(self) -> np.ndarray:
        """Take in some input, up to a flush at most. Returns the new frames, whose scores go to `segment`."""
        room, parts = READ_SECONDS * self.request.bytes_per_second, []
        while self.inputs and room and not self._flushing:
            item = self.inputs.popleft()
            if isinstance(item, memoryview):
                if len(item) > room:
                    self.inputs.appendleft(item[room:])
                parts.append(item[:room])
                room -= len(parts[-1])
                self._owed += len(parts[-1])
                self._read += len(parts[-1])
            else:
                self._flushing, self._ended = True, isinstance(item, End)
                self._owed += Flush.COST
        samples = self._decoder.decode(b"".join(parts))
        if self._decoder.failure:  # what came before the bad sample is still transcribed
            self._flushing = self._ended = True
        if self._ended:
            self.inputs.clear()
        self._audio += self._resampler.resample(samples, last=self._ended).tobytes()

        position = self._segmenter.position
        starts = np.arange((self._length - position) // FRAME) * FRAME
        return self._samples(position - CONTEXT, self._length)[starts[:, None] + np.arange(CONTEXT + FRAME)]

    def segment(self, scored: Scored) -> list[Clip]:
        """The segments that end in the frames from `read`."""
        clips = [
            self._close(span, scored.states[frame])
            for frame, score in enumerate(scored.scores.tolist())
            if (span := self._segmenter.step(score))
        ]
        if len(scored.states):
            self.detector_state = scored.states[-1].copy()
        obeyed = self._length < self._segmenter.position and not self._ended  # a flush from before the checkpoint
        if self._flushing and not obeyed and (span := self._segmenter.close(self._length)):
            clips.append(self._close(span, self.detector_state))
        self._flushing = False
        if self._segmenter.needs_from - self._saved_from >= SAVE_EVERY:
            self._unsent = self._checkpoint(self.detector_state)
        self._segments += clips
        self._segmented = self._read
        spent = self._segmenter.needs_from - CONTEXT - self._origin
        if spent > 0:
            del self._audio[: 4 * spent]
            self._origin += spent
        return clips

    def _close(self, span: Span, detector_state: np.ndarray) -> Clip:
        after = self._checkpoint(detector_state)
        return Clip(self, span[0], self._samples(*span), self.request.rivals, reached=self._segmented, after=after)

    def events(self) -> list[SpeechEvent | Failure]:
        """Whatever is ready to send, in order."""
        events: list[SpeechEvent | Failure] = []
        if self._owed >= CREDIT_BYTES:
            events.append(Credit(self._owed))
            self._owed = 0
        while self._segments and (words := self._segments[0].words) is not None:
            after = self._segments.popleft().after
            assert after
            after = replace(after, segment=self._finals + bool(words))
            if words:
                text = " ".join(word.word for word in words)
                events.append(Final(self._finals, text, words[0].start, words[-1].end, words, after))
                self._finals += 1
                self._partial_shown = False
            else:
                events.append(Saved(after))
        if self._unsent and not self._segments:
            events.append(Saved(replace(self._unsent, segment=self._finals)))
            self._unsent = None
        if self._partial_shown and not self._segments and self._segmenter.start is None:
            events.append(Partial(self._finals, ""))  # the segment held no words after all
            self._partial_shown = False
        reached = self._segments[0].reached if self._segments else self._segmented
        if self.request.acknowledge and reached > self._acknowledged:
            events.append(Reached(reached))
            self._acknowledged = reached
        if self._catch_up is not None and reached >= self._catch_up and not (self._segments or self.wants_partial):
            events.append(CaughtUp())
            self._catch_up = None
        if self._ended and not self._segments:
            events.append(self._decoder.failure or Done(self._decoder.samples / self.request.sample_rate))
        return events

    @property
    def wants_partial(self) -> bool:
        start = self._segmenter.start
        if start is None or not self.request.partials or self.inputs or self._segments:
            return False
        return self._length - max(start, self._guessed_until) >= PARTIAL_EVERY

    def partial_window(self) -> Clip:
        """The last few seconds; more if partials were skipped, so that the guess has no hole."""
        assert self._segmenter.start is not None
        start = min(self._length - PARTIAL_WINDOW, self._guessed_until - PARTIAL_OVERLAP)
        start = max(start, self._segmenter.start, self._length - LONGEST_PARTIAL_WINDOW)
        self._guessed_until = self._length
        return Clip(self, start, self._samples(start, self._length))

    def partial(self, window: Clip) -> Partial | None:
        """Join a window's words to the guess so far. None if its segment has closed meanwhile."""
        start, words = self._segmenter.start, window.words or []
        if start is None or start > window.start or self._segments:
            return None
        earlier = [word for word in self._guess if word.start >= start / RATE] if window.start > start else []
        self._guess = stitch(earlier, words, window.start / RATE)
        if not self._guess:
            return None
        self._partial_shown = True
        return Partial(self._finals, " ".join(word.word for word in self._guess))

    @property
    def _length(self) -> int:
        return self._origin + len(self._audio) // 4

    def _samples(self, start: int, end: int) -> np.ndarray:
        assert start >= self._origin
        return np.frombuffer(self._audio[4 * (start - self._origin) : 4 * (end - self._origin)], np.float32)
