"""What the ingress remembers of a synthesis, so that another worker can carry on and the listener cannot tell."""

from collections import deque
from dataclasses import replace

from parley.app.backend import Event
from parley.app.tasks.usage import Amounts, Unit
from parley.engines.types import Failure
from parley.engines.voice.types import (
    Clear,
    Cleared,
    Done,
    End,
    Flush,
    Flushed,
    Piece,
    Position,
    Text,
    Unreadable,
    VoiceInput,
    VoiceRequest,
)

CLEAR_COST = 100  # in characters, so that a flood of empty ones is bounded too


class VoiceJournal:
    """The position after the last piece, and the inputs from that clause on."""

    def __init__(self, request: VoiceRequest) -> None:
        self._request = request
        self._position = request.resume
        self._inputs: deque[Text | Flush | End] = deque()
        self._sent = request.resume.offset  # where the text so far ends
        self._checked = 0  # and the last text that was reported as unreadable
        self._unconfirmed_clears: deque[int] = deque()  # how much each has dropped
        self._used: Amounts = {Unit.SPOKEN_SECONDS: 0, Unit.SPOKEN_CHARACTERS: 0}

    @property
    def unspoken(self) -> int:
        """In characters."""
        return self._sent - self._position.offset

    @property
    def outstanding(self) -> bool:
        """The space that clients leave after a sentence is no work."""
        return any(not isinstance(each, Text) or each.text.strip() for each in self._inputs)

    @property
    def cleared_on_the_way(self) -> int:
        """Characters that were dropped here, and that the worker may not have got through yet."""
        return sum(self._unconfirmed_clears)

    def sent(self, message: VoiceInput) -> None:
        if isinstance(message, Text):
            self._sent += len(message.text)
        if isinstance(message, Text | Flush | End):
            self._inputs.append(message)
        elif isinstance(message, Clear):
            self._unconfirmed_clears.append(self.unspoken + CLEAR_COST)
            self._inputs.clear()
            self._position = Position(self._sent)

    def heard(self, event: Event) -> Event | None:
        if isinstance(event, Piece):
            self._used[Unit.SPOKEN_SECONDS] += event.seconds
            self._used[Unit.SPOKEN_CHARACTERS] += event.end - event.start
        if isinstance(event, Cleared):
            self._unconfirmed_clears.popleft()
            return None
        if self._unconfirmed_clears and not isinstance(event, Done | Failure):  # it was on its way already
            return None
        if isinstance(event, Piece):
            self._move_to(event.next)
        elif isinstance(event, Flushed):
            self._inputs.popleft()
            self._position = Position(self._position.offset)
        elif isinstance(event, Unreadable):
            if event.end <= self._checked:  # by an earlier worker
                return None
            self._checked = event.end
        return event

    def used(self, ended: bool) -> Amounts:
        return self._used

    def restart(self) -> tuple[VoiceRequest, list[VoiceInput], list[Event]]:
        self._unconfirmed_clears.clear()
        return replace(self._request, resume=self._position), list(self._inputs), []

    def _move_to(self, position: Position) -> None:
        spoken = position.offset - self._position.offset
        self._position = position
        while spoken:
            oldest = self._inputs.popleft()
            assert isinstance(oldest, Text)
            if rest := oldest.text[spoken:]:
                self._inputs.appendleft(Text(rest))
            spoken -= min(spoken, len(oldest.text))
