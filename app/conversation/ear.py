"""A conversation's incoming audio: one sequence, or one after another if the client changes how it is heard."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from parley.app.conversation.endings import Patience
from parley.app.conversation.items import new_id
from parley.app.conversation.turns import Added, Began, Ended, TurnEvent, Turns
from parley.app.speech import files
from parley.app.speech.sequences import Sequence, Sequences
from parley.engines.speech.types import Done, Final, SpeechRequest
from parley.engines.types import Failure, ParleyError, report


@dataclass(frozen=True, slots=True)
class Listening:
    """How a session's audio is heard."""

    request: SpeechRequest  # but for its correlation ID
    patience: Patience | None  # None if the client ends the turns itself


class Ear:
    """It must be closed."""

    def __init__(
        self, sequences: Sequences, heard: Callable[[TurnEvent], None], failed: Callable[[Failure], None]
    ) -> None:
        self.seconds = 0.0  # of all the audio so far
        self._sequences = sequences
        self._heard = heard
        self._failed = failed
        self._listening: Listening | None = None
        self._sequence: Sequence | None = None
        self._turns: Turns | None = None  # from the sequence's first audio on
        self._receiving: asyncio.Task[None] | None = None
        self._flushed: asyncio.Future[Ended] | None = None
        self._is_discarding = False  # what that flush ends
        self._carried: str | None = None  # the words of a turn that was open when its sequence was replaced

    async def listen(self, listening: Listening) -> None:
        """The first call admits the conversation. If a later one raises ParleyError, nothing has changed."""
        if not self._can_change_to(listening.request):
            await self._change_to(await self._open(replace(listening.request, admitted=bool(self._sequence))))
        self._listening = listening
        if self._turns:
            self._turns.patience = listening.patience

    def feed(self, audio: bytes) -> None:
        assert self._sequence and self._listening
        if not self._turns:
            self._start(self._sequence, self._listening)
        self._sequence.feed(audio)
        self.seconds += len(audio) / self._listening.request.bytes_per_second

    async def flush(self, discards: bool = False) -> Ended:
        """Ends the turn here. Any that a pause has ended before are reported first."""
        if not (self._sequence and self._turns):
            ended = Ended(self._carried or "", self.seconds)
            self._carried = None
            return ended
        self._is_discarding = discards
        self._flushed = asyncio.get_running_loop().create_future()
        self._sequence.flush()
        return await self._flushed

    async def transcribe(self, audio: bytes) -> str:
        """A recording apart from the stream, in the same format."""
        assert self._listening
        request = replace(self._listening.request, admitted=True, correlation_id=new_id("item"))
        return await files.text_of_samples(audio, self._sequences, request)

    def close(self) -> None:
        if self._receiving:
            self._receiving.cancel()
        if self._sequence:
            self._sequence.close()

    def _can_change_to(self, request: SpeechRequest) -> bool:
        """Until its first audio, a sequence is bound only to what it was admitted for."""
        if not self._listening:
            return False
        present = self._listening.request
        is_same_place = (request.model, request.language) == (present.model, present.language)
        return request == present or (is_same_place and not self._turns)

    async def _open(self, request: SpeechRequest) -> Sequence:
        sequence = await self._sequences.hold(replace(request, correlation_id=new_id("sess")))
        try:
            await sequence.admit()
        except BaseException:
            sequence.close()
            raise
        return sequence

    async def _change_to(self, sequence: Sequence) -> None:
        """The one before it is heard out first."""
        previous = self._sequence
        self._sequence = sequence  # at once, so that `close` finds it
        if previous and self._receiving:
            with closing(previous):
                self._sequences.hand_over(previous, sequence)
                previous.end()
                await self._receiving
        if self._turns:
            self._carried = self._turns.open_text
            self._turns = None
        self._receiving = asyncio.create_task(self._receive(sequence))

    def _start(self, sequence: Sequence, listening: Listening) -> None:
        request = replace(listening.request, correlation_id=sequence.request.correlation_id)
        self._turns = Turns(request, listening.patience, origin=self.seconds)
        if self._carried is not None:
            self._turns.take_over(self._carried)
            self._carried = None
            request = replace(request, acknowledge=True)  # or silence could not end that turn
        sequence.start(request)

    async def _receive(self, sequence: Sequence) -> None:
        try:
            await self._report_all(sequence)
        except Exception as error:
            self._failed(report(sequence.request.correlation_id, error))

    async def _report_all(self, sequence: Sequence) -> None:
        while True:
            event = await sequence.receive()
            if isinstance(event, Failure):
                raise ParleyError(event.code, event.message)
            if isinstance(event, Done):
                return
            is_discarded = self._is_discarding and isinstance(event, Final) and event.ended_by == "flush"
            for each in self._turns.hear(event) if self._turns else ():
                if not (is_discarded and isinstance(each, Began | Added)):
                    self._report(each)

    def _report(self, event: TurnEvent) -> None:
        if isinstance(event, Ended) and event.by_flush and self._flushed:
            self._flushed.set_result(event)
            self._flushed = None
        else:
            self._heard(event)
