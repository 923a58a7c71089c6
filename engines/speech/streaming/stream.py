"""The state of one sequence: made at its start, shared with nobody, and gone at its end."""

from collections import deque
from dataclasses import replace

import numpy as np

from parley.engines.speech.chunked.recogniser import StreamingRecogniser
from parley.engines.speech.recogniser import Hints, Recogniser
from parley.engines.speech.streaming.anticipation import Anticipation
from parley.engines.speech.streaming.clips import Clip, Closed
from parley.engines.speech.streaming.detector import CONTEXT, FRAME, FRESH_STATE, STATE_SHAPE, Scored
from parley.engines.speech.streaming.listener import Listener
from parley.engines.speech.streaming.partials import MAX_INTERVAL, Partials
from parley.engines.speech.streaming.resampling import Excerpt
from parley.engines.speech.streaming.script import script_after, strays
from parley.engines.speech.streaming.segmenter import MARGIN, Segment, Segmenter
from parley.engines.speech.streaming.waveform import Waveform
from parley.engines.speech.streaming.window import Window
from parley.engines.speech.types import (
    CREDIT_BYTES,
    NATURAL_PACE_SECONDS,
    RATE,
    TELEPHONE_RATE,
    Audio,
    CaughtUp,
    Checkpoint,
    Credit,
    Done,
    End,
    EndedBy,
    Final,
    Flush,
    Partial,
    Pausing,
    Reached,
    Saved,
    SpeechEvent,
    SpeechInput,
    SpeechRequest,
    Started,
)
from parley.engines.types import Failure

SAVE_EVERY = 4 * RATE  # without a final; the ingress keeps the audio since
MAX_UNSENT = 6  # events of a live stream that wait for the recogniser, before its audio does too
MAX_UNSENT_BYTES = 2 << 20  # likewise, of their audio


class Stream:
    """The engine calls `receive`, `read` and `segment` in turn, has the `due` clips recognised, and takes `events`."""

    def __init__(self, job: str, request: SpeechRequest, recogniser: Recogniser) -> None:
        self.job = job
        self.request = request
        self.waveform = Waveform(request)
        self.detector_state = FRESH_STATE
        self.live = True  # as its last audio said
        self.at_natural_pace = False  # it has been live for long enough to be somebody speaking
        self.unread_since = 0.0  # when its oldest unread input arrived
        self.dropped = False
        self.early: Clip | None = None  # the open segment as it will be if its pause lasts
        self.anticipation = Anticipation() if request.tentative else None
        self._segmenter = Segmenter(pause=request.endpointing_ms * RATE // 1000)
        self._mark: Flush | End | None = None  # what the last read stopped at
        self._live_since: float | None = None
        self._told_pause: int | None = None  # where the pause began that had the last `Pausing`
        self._language = request.language
        self._detects_language = recogniser.detects_language
        self._script: str | None = None  # only where the language is neither given nor detected
        self._context = int(recogniser.context_seconds * RATE)  # of what came before a segment, in its clip
        self._window: Window | None = None
        if request.recording and recogniser.window_seconds:
            self._window = Window(recogniser.window_seconds, request.sample_rate, request.resume)

        self._unsent: deque[tuple[int, Closed | Started]] = deque()  # each after this many bytes
        self._segmented = self.waveform.bytes_read  # bytes that the segmenter has seen
        self._acknowledged = self.waveform.bytes_read  # bytes that `Reached` has reported
        self._catch_up = request.catch_up
        self._finals = 0  # how many have been sent
        self._saved_from = 0  # the origin of the last checkpoint
        self._silent_checkpoint: Checkpoint | None = None  # one to send without a final
        self._skip = 0  # segments whose results were sent before it resumed
        self._listener = Listener(recogniser.chunking) if isinstance(recogniser, StreamingRecogniser) else None
        self._partials = self._listener or Partials()
        if request.resume:
            self._restore(request.resume)
        self._announced = self._has_onset  # the open segment has had its `Started`

    def _restore(self, saved: Checkpoint) -> None:
        self._finals = saved.segment
        self._skip = saved.skip
        self._script = None if self.request.language or self._listener else saved.script
        self._saved_from = saved.origin
        self._language = self.request.language or saved.language
        self.detector_state = np.frombuffer(saved.detector, "<f4").reshape(STATE_SHAPE).tobytes()
        self._segmenter = Segmenter(
            pause=self._segmenter.pause,
            position=saved.position,
            floor=saved.floor,
            start=saved.start,
            quiet_since=saved.quiet_since,
            scores=np.frombuffer(saved.scores, "<f4").tolist(),
        )

    @property
    def backlogged(self) -> bool:
        if not self._unsent:
            return False
        held = sum(len(clip.audio.data) for clip in self._unsent_clips())
        return len(self._unsent) >= MAX_UNSENT or held >= MAX_UNSENT_BYTES

    @property
    def _has_onset(self) -> bool:
        return self._segmenter.has_frames(self.request.onset.frames, self.request.onset.above)

    def _unsent_clips(self) -> list[Clip]:
        return [each.clip for _, each in self._unsent if isinstance(each, Closed) and each.clip]

    def receive(self, message: SpeechInput, now: float) -> None:
        waveform = self.waveform
        if waveform.ended:
            return
        if not waveform.unread:
            self.unread_since = now
        if not isinstance(message, Audio):
            waveform.unread.append(message)
            return
        waveform.unread.append(memoryview(message.data))
        self.live = message.live
        if self._live_since is None or not message.live:
            self._live_since = now
        self.at_natural_pace = now - self._live_since >= NATURAL_PACE_SECONDS

    def read(self) -> Excerpt | None:
        """Take in some input. Returns the new frames, if any, whose scores go to `segment`."""
        self._mark = self.waveform.read()
        position = self._segmenter.position
        frames = (self.waveform.length - position) // FRAME
        return self.waveform.excerpt(position - CONTEXT, position + frames * FRAME) if frames > 0 else None

    def segment(self, scored: Scored) -> None:
        """Take the scores of the frames just read, and close the segments that they or the read's mark end."""
        segmenter = self._segmenter
        for frame, score in enumerate(scored.scores):
            follows_a_cut = segmenter.floor > 0 and segmenter.start == segmenter.floor
            was_open = segmenter.start is not None
            ended = segmenter.step(score)
            # What a cut for length has left may be only the pause, and that must still end the turn.
            # So must a click that was announced as speech.
            if ended or ((follows_a_cut or self._announced) and segmenter.start is None):
                self._close(ended, "pause" if segmenter.start is None else "length", scored.state_after(frame))
            elif self.request.speech_events and not self._announced and self._has_onset:
                self._announced = True
                start = round((segmenter.position - self.request.onset.frames * FRAME) / RATE, 3)
                self._unsent.append((self._segmented, Started(start)))
            if self._window and segmenter.start is not None and (ended or not was_open):
                self._window.opening = self._state(scored.state_after(frame))
            if self._window and self._window.is_overdue(segmenter.position):
                self._release_window()
        if scored.scores:
            self.detector_state = scored.state_after(len(scored.scores) - 1)

        if isinstance(self._mark, Flush):
            # A flush before the checkpoint that this stream resumed from has been obeyed.
            already_obeyed = self.waveform.length < segmenter.position
            ended = None if already_obeyed else segmenter.close(self.waveform.length)
            self._close(ended, "flush", self.detector_state)
        elif isinstance(self._mark, End):
            ended = segmenter.close(self.waveform.length)
            if ended:
                self._close(ended, "end", self.detector_state)
        if self._mark:
            self._release_window()

        if self.early and self.early.span != segmenter.expected_span:
            self.early.abandoned = True
            self.early = None
        needed_from = segmenter.needs_from - self._context
        is_within_window = self._skip or (self._window and (self._window.segments or segmenter.start is not None))
        if needed_from - self._saved_from >= SAVE_EVERY and not is_within_window:
            self._silent_checkpoint = self._checkpoint(self.detector_state)
        self._segmented = self.waveform.bytes_read
        self.waveform.forget_before(needed_from - CONTEXT - MARGIN)

    def due(self) -> list[Clip]:
        """Closed segments that may now go to the recogniser.

        If it detects the language they go one by one, since each is given the language of the one before.
        """
        if not self._unsent:
            return []
        clips = self._unsent_clips()
        waiting = clips[:1] if self._detects_language and not self.request.language else clips
        return [self._hinted(clip, final=True) for clip in waiting if not clip.hints]

    @property
    def wants_early_final(self) -> bool:
        """Once the margin of a pause has passed, the segment's samples are known, unless speech goes on."""
        if self._segmenter.quiet_since is None or self.early or self._unsent or not self.live:
            return False
        span = self._segmenter.expected_span
        return span is not None and span[1] <= self.waveform.length

    def begin_early_final(self) -> Clip:
        span = self._segmenter.expected_span
        assert span
        self.early = self._hinted(self._clip(self._segmenter.segment(span)), final=True)
        return self.early

    def begin_guess(self) -> Clip | None:
        """For a conversation, as soon as a pause begins."""
        segmenter = self._segmenter
        if not (self.anticipation and self.live and not self._unsent and self.anticipation.wants_guess(segmenter)):
            return None
        assert segmenter.start is not None
        guess = self._hinted(self._clip(Segment((segmenter.start, self.waveform.length))), final=False)
        self.anticipation.begin(guess, segmenter)
        return guess

    def events(self) -> list[SpeechEvent | Failure]:
        """Whatever is ready to send, in order."""
        events: list[SpeechEvent | Failure] = []
        waveform = self.waveform
        unsent = self._unsent
        if waveform.owed >= CREDIT_BYTES:
            events.append(Credit(waveform.owed))
            waveform.owed = 0
        while unsent:
            _, first = unsent[0]
            if isinstance(first, Closed) and not self._settle(first):
                break
            unsent.popleft()
            if isinstance(first, Started):
                events.append(first)
            elif self._skip and first.ended_by != "flush":
                self._skip -= 1
            else:
                events.append(self._result(first))
        if self._silent_checkpoint and not unsent:
            events.append(Saved(self._numbered(self._silent_checkpoint)))
            self._silent_checkpoint = None
        if self._partials.shown and not unsent and self._segmenter.start is None:
            events.append(Partial(self._finals, []))  # the segment held no words after all
            self._partials.shown = False
        if self.anticipation and not unsent and (tentative := self.anticipation.news(self.early, self._segmenter)):
            events.append(tentative)
        pause = self._segmenter.quiet_since
        if pause != self._told_pause and pause is not None and self.live:
            events.append(Pausing(tuple(map(waveform.bytes_to_reach, self._segmenter.deadlines))))
            self._told_pause = pause
        reached = unsent[0][0] if unsent else self._segmented
        if self.request.acknowledge and reached > self._acknowledged:
            events.append(Reached(reached))
            self._acknowledged = reached
        if self._catch_up is not None and reached >= self._catch_up and not (unsent or self.wants_partial()):
            events.append(CaughtUp())
            self._catch_up = None
        if waveform.ended and not unsent:
            events.append(waveform.failure or Done(waveform.seconds))
        return events

    def wants_partial(self, interval: int = MAX_INTERVAL) -> bool:
        start = self._segmenter.start
        is_followed = self.request.partials or (self._listener and self.live)  # so that its final has little to hear
        if start is None or not is_followed or self.waveform.unread or self._unsent or self.early:
            return False
        return self._partials.is_due(start, self._partials_end, interval)

    def partial_window(self) -> Clip:
        assert self._segmenter.start is not None
        span = self._partials.next_window(self._segmenter.start, self._partials_end)
        window = Clip(self, Segment(span), self.waveform.excerpt(*span), self.unread_since)
        return self._hinted(window, final=False, skipped=span[0] - self._segmenter.start)

    @property
    def _partials_end(self) -> int:
        return self._segmenter.certain_until if self._listener else self.waveform.length

    def free_slots(self) -> None:
        """Those of the segments that need no more hearing."""
        if self._listener:
            awaited = [clip.span[0] for clip in self._unsent_clips() if clip.awaited]
            self._listener.keep_only(() if self.dropped else (self._segmenter.start, *awaited))

    def partial(self, window: Clip) -> Partial | None:
        """None if the window's segment has closed meanwhile, or there is nothing to show."""
        segment_start = self._segmenter.start
        if segment_start is None or segment_start > window.span[0] or self._unsent or not self.request.partials:
            return None
        assert window.hypothesis
        if strays(window.hypothesis.words, self._script):
            return None
        words = self._partials.join(segment_start, window.span, window.hypothesis.words)
        return Partial(self._finals, words) if words else None

    def _clip(self, segment: Segment) -> Clip:
        start, end = segment.span
        first = max(start - self._context, min(start, self.waveform.first))
        return Clip(self, segment, self.waveform.excerpt(first, end), self.unread_since)

    def _hinted(self, clip: Clip, final: bool, skipped: int | None = None) -> Clip:
        request = self.request
        segment = clip.segment
        first = clip.audio.start
        clip.hints = Hints(
            language=self._language,
            strict=request.language is not None,
            script=clip.script,
            hotwords=request.hotwords,
            prompt=request.prompt,
            alternatives=final and request.alternatives,
            final=final,
            lead=clip.span[0] - first,
            joined=clip.joined,
            narrowband=request.sample_rate <= TELEPHONE_RATE,
            voiced=tuple((start - first, end - first) for start, end in segment.voiced),
            cut_start=segment.cut_start,
            cut_end=segment.cut_end,
        )
        if self._listener:
            hearing = self._listener.hearing(first - (skipped or 0), clip.span[1])
            clip.hints = replace(clip.hints, hearing=hearing, live=self.live, skipped=skipped)
        return clip

    def _close(self, segment: Segment | None, ended_by: EndedBy, detector_state: bytes) -> None:
        clip: Clip | None
        if self.early and self.early.segment == segment:
            clip = self.early
            self.early = None
        else:
            clip = self._clip(segment) if segment else None
        closed = Closed(clip, ended_by, self._checkpoint(detector_state))
        if self._segmenter.start is None:
            self._announced = False
        window = self._window
        if not (window and (clip or window.segments)):
            self._unsent.append((self._segmented, closed))
            return
        if not window.has_room_for(closed):
            self._release_window()
        window.add(closed)

    def _release_window(self) -> None:
        if self._window:
            self._unsent += [(self._segmented, closed) for closed in self._window.take()]

    def _settle(self, closed: Closed) -> bool:
        """Whether its words are known. If they stray from the stream's script, it becomes due once more."""
        clip = closed.clip
        if (
            clip
            and clip.hypothesis
            and self._script
            and not clip.script
            and strays(clip.hypothesis.words, self._script)
        ):
            closed.clip = clip.again_in(self._script)
        return closed.clip is None or closed.clip.hypothesis is not None

    def _result(self, closed: Closed) -> Final | Saved:
        hypothesis = closed.clip.hypothesis if closed.clip else None
        if hypothesis is None or not hypothesis.words:
            return Saved(self._numbered(closed.after), closed.ended_by, wordless=closed.clip is not None)
        self._language = self.request.language or hypothesis.language or self._language
        if not (self._language or self._listener):  # a streaming model would have to hear a stray turn twice
            self._script = script_after(hypothesis.words, self._script)
        self._partials.shown = False
        number = self._finals
        self._finals += 1
        return Final(number, hypothesis.words, closed.ended_by, self._numbered(closed.after))

    def _checkpoint(self, detector_state: bytes) -> Checkpoint:
        """The state now. It replaces any silent checkpoint that has not been sent."""
        state = self._state(detector_state)
        self._silent_checkpoint = None
        self._saved_from = state.origin
        return state

    def _state(self, detector_state: bytes) -> Checkpoint:
        segmenter = self._segmenter
        return Checkpoint(
            origin=max(self.waveform.first, segmenter.needs_from - self._context - CONTEXT - self.waveform.lead),
            detector=detector_state,
            position=segmenter.position,
            floor=segmenter.floor,
            start=segmenter.start,
            quiet_since=segmenter.quiet_since,
            scores=np.array(segmenter.scores, "<f4").tobytes(),
        )

    def _numbered(self, checkpoint: Checkpoint) -> Checkpoint:
        """With what is known only once all before it has been recognised."""
        return replace(checkpoint, segment=self._finals, language=self._language, script=self._script)
