"""Rewords the events of one sequence. Every protocol gets its events through this, so none can miss a secret."""

from dataclasses import replace
from typing import TypeVar

from parley.app.speech.wording import forms, redaction, tokens
from parley.engines.speech.types import (
    RATE,
    Done,
    Final,
    Partial,
    Saved,
    SpeechRequest,
    Tentative,
    Word,
    Wording,
    text_of,
)
from parley.engines.types import Failure

# In a recording, two segments become one if a number goes on from the first into the second.
MAX_PAUSE_SECONDS = 3
MAX_JOINED_WORDS = 200

Event = TypeVar("Event")


class Editor:
    def __init__(self, request: SpeechRequest) -> None:
        self.wording = request.wording
        self._is_recording = request.recording
        # Nothing is known of the words before a checkpoint, or of those in a conversation's earlier sequence.
        self._follows_number = request.resume is not None or request.admitted
        self._held: Final | None = None  # a recording's last final, until the next shows whether they join
        self._joins = 0  # by which later finals' numbers are lower

    def edit(self, event: Event) -> list[Event | Partial | Tentative | Final | Saved]:
        """The events to pass on in its place."""
        if self.wording == Wording():
            return [event]
        match event:
            case Partial(segment, words):
                return [Partial(segment, self._reworded(words, is_final=False))]
            case Tentative(text):
                return [Tentative(text_of(self._reworded([Word(word, 0, 0, 1) for word in text.split()])))]
            case Final():
                return [*self._take(event)]
            case Saved() if self._may_go_on_past(event):
                return []  # to resume from its checkpoint would lose the final that is held
            case Saved(checkpoint):
                renumbered = checkpoint and replace(checkpoint, segment=checkpoint.segment - self._joins)
                return [*self._release(), replace(event, checkpoint=renumbered)]
            case Done() | Failure():
                return [*self._release(), event]
        return [event]

    def _may_go_on_past(self, saved: Saved) -> bool:
        """Whether the final that is held may yet be joined by the next."""
        if not (self._held and saved.checkpoint) or saved.ended_by == "flush":
            return False
        return saved.checkpoint.origin / RATE - self._held.end <= MAX_PAUSE_SECONDS

    def _take(self, final: Final) -> list[Final]:
        held = self._held
        ready = []
        if held and self._go_together(held.words, final.words):
            final = replace(final, words=held.words + final.words)
            self._joins += 1
        else:
            ready = self._release()
        self._held = final
        if not self._is_recording or final.ended_by == "flush":
            ready += self._release()
        return ready

    def _release(self) -> list[Final]:
        final = self._held
        if not final:
            return []
        self._held = None
        words = self._reworded(final.words)
        self._follows_number = bool(self.wording.redact) and redaction.ends_within_number(final.words)
        checkpoint = replace(final.checkpoint, segment=final.checkpoint.segment - self._joins)
        return [Final(final.segment - self._joins, words, final.ended_by, checkpoint)]

    def _go_together(self, first: list[Word], second: list[Word]) -> bool:
        if second[0].start - first[-1].end > MAX_PAUSE_SECONDS or len(first) + len(second) > MAX_JOINED_WORDS:
            return False
        before = tokens.read(first)
        after = tokens.read(second)
        if before[-1].is_number and after[0].is_number:
            return True
        if not (self.wording.numerals or self.wording.smart_format):
            return False
        # The other words are there so that a number does not stand alone in its segment.
        filler = [Word("so", 0, 0, 1)]
        apart = self._written(filler + first) + self._written(second + filler)
        return self._written(filler + first + second + filler) != apart

    def _reworded(self, words: list[Word], is_final: bool = True) -> list[Word]:
        if self.wording.redact:
            words = redaction.redacted(words, self.wording.redact, self._follows_number, is_final)
        return self._written(words)

    def _written(self, words: list[Word]) -> list[Word]:
        if not (self.wording.numerals or self.wording.smart_format):
            return words
        return tokens.write(forms.written(tokens.read(words), small_numbers=self.wording.numerals))
