"""One of Triton's sequences: its chunks are separate requests, and each waits for its own answer."""

import asyncio
import contextvars
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager

from parley.app import idle
from parley.app.api.triton.kaldi.chunks import Chunk, Options, bare_words
from parley.app.api.triton.kaldi.scale import Scale
from parley.app.directory import Key
from parley.app.options.validation import invalid, shown
from parley.app.speech.sequences import Sequence, in_use
from parley.app.speech.wording.bare import bare
from parley.app.tracing.record import current
from parley.engines.speech.types import Done, Final, Partial, Reached, Word
from parley.engines.types import Code, Failure, ParleyError

MAX_WORDS = 200_000  # about 20 hours, which are kept for the last chunk's lattice
MAX_REFUSED = 4096  # starts that a stream remembers until their END


class StreamConnection:
    """A gRPC stream. It holds the IDs that it starts, and can be told of a failure that no request is waiting for."""

    def __init__(self, send_failure: Callable[[str, Failure], Awaitable[None]]) -> None:
        self.send_failure = send_failure
        self.utterances: set[Utterance] = set()
        self._stalled_since: float | None = None
        self._stalled = 0.0  # seconds in all
        self._refused: dict[Key, None] = {}  # oldest first

    def refuse(self, start: Chunk) -> None:
        """Remembers a refused start: its later chunks must not join the sequence that holds the ID."""
        if not start.end:
            self._refused[start.key] = None
        if len(self._refused) > MAX_REFUSED:
            del self._refused[next(iter(self._refused))]

    def check_not_refused(self, chunk: Chunk) -> None:
        if chunk.key not in self._refused:
            return
        if chunk.start or chunk.end:
            del self._refused[chunk.key]
        if not chunk.start:
            raise in_use(chunk.key)

    def clock(self) -> float:
        """The clock of the idle timeout. It does not run while the server has paused reading the stream."""
        return (self._stalled_since or time.monotonic()) - self._stalled

    @contextmanager
    def stalled(self) -> Iterator[None]:
        self._stalled_since = time.monotonic()
        try:
            yield
        finally:
            self._stalled += time.monotonic() - self._stalled_since
            self._stalled_since = None


class Utterance:
    def __init__(
        self, sequence: Sequence, connection: StreamConnection | None, idle_seconds: float, options: Options
    ) -> None:
        self.connection = connection
        self.words: list[Word] = []
        self.seconds = 0.0
        self._sequence = sequence
        self._idle_seconds = idle_seconds
        self._idle = idle.Timer(idle_seconds, self._expire, connection.clock if connection else time.monotonic)
        self._options = options
        self._scale = Scale(sequence.request.sample_rate)
        self._request_id = ""
        self._final_text = ""
        self._partial_text = ""
        self._sent = 0  # bytes
        self._reached = 0  # bytes that the worker is past
        self._waiting: deque[tuple[float, asyncio.Future[str]]] = deque()  # each until this many bytes are reached
        self._ending: Done | Failure | None = None
        # It outlives the request that started it, and takes over that request's record.
        self._record = current.get()
        if self._record:
            self._record.hold()
        self.task = asyncio.create_task(self._listen(), context=contextvars.Context())
        self.task.add_done_callback(self._finish)
        if connection:
            connection.utterances.add(self)

    @property
    def ended(self) -> bool:
        return self._sequence.ended

    def take(self, chunk: Chunk) -> asyncio.Future[str]:
        """The text so far, once the worker is past this chunk. After the last one, `words` is complete."""
        for name, value in chunk.options.items():
            if value != self._options.get(name):
                raise invalid(f"{name}: it can be set only with the START flag, and later requests may repeat it.")
        audio = self._scale.convert(chunk.audio, last=chunk.end)
        self._request_id = chunk.request_id
        self._sent += len(audio)
        self._sequence.feed(audio)
        chunk.audio = b""  # what must wait does so on disk
        if chunk.end:
            self._sequence.end()
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._waiting.append((math.inf if chunk.end else self._sent, answer))
        self._answer_up_to(self._reached)
        return answer

    def end(self, code: Code, cause: str) -> None:
        """Ends it without a result. The chunks that it has taken still get their answers."""
        self._sequence.end(self._failure(code, cause))

    def cancel(self) -> None:
        self._sequence.close(self._failure(Code.INVALID_REQUEST, "was cancelled along with one of its requests"))
        self.task.cancel()

    def _failure(self, code: Code, cause: str) -> Failure:
        return Failure(code, f"Sequence {shown(self._sequence.request.correlation_id)} {cause}.")

    async def _listen(self) -> None:
        with closing(self._sequence):
            while True:
                event = await self._sequence.receive()
                if isinstance(event, Done | Failure):
                    break
                if isinstance(event, Final):
                    self._add_final(bare_words(event.words))
                elif isinstance(event, Partial):
                    self._partial_text = " ".join(filter(None, (bare(word.word) for word in event.words)))
                elif isinstance(event, Reached):
                    self._reached = event.position
                    self._answer_up_to(event.position)
        self._ending = event
        if isinstance(event, Done):
            self.seconds = event.duration
            self._answer_up_to(math.inf)
        elif self._waiting:
            self._fail_waiting(event)
        elif self.connection:
            await self.connection.send_failure(self._request_id, event)

    def _add_final(self, words: list[Word]) -> None:
        self.words += words
        self._final_text += "".join(f"{word.word} " for word in words)
        self._partial_text = ""
        if len(self.words) > MAX_WORDS:
            self.end(Code.TOO_LARGE, f"has more than the limit of {MAX_WORDS:,} words")

    def _answer_up_to(self, position: float) -> None:
        text = None
        while self._waiting and self._waiting[0][0] <= position:
            if text is None:
                text = (self._final_text + self._partial_text).rstrip()
            _, answer = self._waiting.popleft()
            if not answer.done():
                answer.set_result(text)
            self._idle.restart()

    def _fail_waiting(self, failure: Failure) -> None:
        while self._waiting:
            _, answer = self._waiting.popleft()
            if not answer.done():
                answer.set_exception(ParleyError(failure.code, failure.message))

    def _expire(self) -> None:
        if not self._waiting:  # or else the client is waiting for us, and its answer restarts the timer
            self.end(Code.IDLE_TIMEOUT, f"expired: no chunk arrived for {self._idle_seconds:g} s")

    def _finish(self, _task: asyncio.Task[None]) -> None:
        self._idle.cancel()
        self._fail_waiting(self._failure(Code.UNAVAILABLE, "was cancelled"))
        if self.connection:
            self.connection.utterances.discard(self)
        if self._record:
            if not isinstance(self._ending, Done):  # in place of its first chunk's outcome
                self._record.outcome = self._ending.code if self._ending else "cancelled"
            self._record.release()
