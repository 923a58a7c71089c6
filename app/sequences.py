"""The ingress's half of a speech sequence, whatever the protocol: its ID, its order, and the audio not yet sent on."""

import time
from collections import deque
from collections.abc import Callable

from app.backend import Backend, Call, Directory, Key
from app.backlog import Backlog, Disk
from app.settings import Limits
from app.validation import shown
from engines.speech.types import (
    CREDIT_BYTES,
    WINDOW_BYTES,
    Audio,
    Credit,
    Done,
    End,
    Final,
    Flush,
    Partial,
    Reached,
    SpeechRequest,
)
from engines.types import Code, Failure, ParleyError

# A sender is live while it is no further ahead of the clock than this.
LIVE_PACE, LIVE_LEAD_SECONDS = 1.25, 3.0
MOST_WAITING_FLUSHES = 100_000


class Sequence:
    def __init__(
        self, request: SpeechRequest, call: Call, backlog: Backlog, free_id: Callable[[Failure | None], None]
    ) -> None:
        self.request, self._call, self._backlog, self._free_id = request, call, backlog, free_id
        self._began = time.monotonic()
        self._credit = WINDOW_BYTES
        self._received = self._forwarded = 0
        self._marks: deque[tuple[int, Flush | End]] = deque()  # each is due after this many bytes
        self._failure: Failure | None = None
        self.ended = False

    @property
    def lagging(self) -> bool:
        """Its audio is waiting for us, which is not the client's idleness."""
        return WINDOW_BYTES - self._credit >= CREDIT_BYTES

    def feed(self, data: bytes) -> None:
        if self.ended:
            return
        self._received += len(data)
        if not self._backlog and not self._marks:
            now, data = data[: self._credit], data[self._credit :]
            self._forward(now)
        if data:
            try:
                self._backlog.push(data)
            except ParleyError as error:
                self._abandon_backlog(error.failure)

    def flush(self) -> None:
        if len(self._marks) >= MOST_WAITING_FLUSHES:
            self._abandon_backlog(Failure(Code.TOO_LARGE, f"More than {MOST_WAITING_FLUSHES} flushes are waiting."))
        elif not self.ended:
            self._marks.append((self._received, Flush()))
            self._pump()

    def end(self, failure: Failure | None = None) -> None:
        """With a failure, the audio so far still gets its finals, and the failure then stands in for `Done`."""
        if not self.ended:
            self.ended, self._failure = True, failure
            self._free_id(failure)
            self._marks.append((self._received, End()))
            self._pump()

    async def receive(self) -> Partial | Final | Reached | Done | Failure:
        """Credit is taken up only here, so a client that stops reading stalls itself and nobody else."""
        while isinstance(event := await self._call.receive(), Credit):
            self._credit += event.size
            self._pump()
        assert isinstance(event, Partial | Final | Reached | Done | Failure)
        if isinstance(event, Done | Failure):
            self.close(event if isinstance(event, Failure) else None)
        return self._failure if self._failure and isinstance(event, Done) else event

    def close(self, cause: Failure | None = None) -> None:
        if not self.ended:
            self.ended = True
            self._free_id(cause)
        self._marks.clear()
        self._backlog.clear()
        self._call.close()

    def _abandon_backlog(self, failure: Failure) -> None:
        if self.ended:
            return
        self._backlog.clear()
        self._marks.clear()
        self._received = self._forwarded
        seconds = self._forwarded / self.request.bytes_per_second
        self.end(Failure(failure.code, f"{failure.message} The first {seconds:.2f} s were transcribed."))

    def _pump(self) -> None:
        while self._credit >= Flush.COST:
            if self._marks and self._marks[0][0] == self._forwarded:
                self._credit -= Flush.COST
                self._call.send(self._marks.popleft()[1])
            elif self._backlog:
                until = self._marks[0][0] if self._marks else self._received
                self._forward(self._backlog.pop(min(self._credit, until - self._forwarded)))
            else:
                return

    def _forward(self, data: bytes) -> None:
        if data:
            self._credit -= len(data)
            self._forwarded += len(data)
            allowed = LIVE_PACE * (time.monotonic() - self._began) + LIVE_LEAD_SECONDS
            self._call.send(Audio(data, live=self._received <= allowed * self.request.bytes_per_second))


class Sequences:
    """The open sequences of one ingress."""

    def __init__(self, backend: Backend, directory: Directory, limits: Limits) -> None:
        self._backend, self._directory = backend, directory
        self._disk = Disk(int(limits.backlog_mb * 2**20), int(limits.total_backlog_mb * 2**20))
        self._held: set[Key] = set()

    def holds(self, key: Key) -> bool:
        return key in self._held

    async def open(self, request: SpeechRequest) -> Sequence:
        """It must be closed."""
        key = request.model, request.correlation_id
        if key in self._held:
            raise in_use(key)
        self._held.add(key)
        try:
            if not await self._directory.claim(key):
                raise in_use(key)
            call = await self._backend.open(request)
        except BaseException as error:
            self._free(key, error.failure if isinstance(error, ParleyError) else None)
            raise
        return Sequence(request, call, Backlog(self._disk), lambda cause: self._free(key, cause))

    def _free(self, key: Key, cause: Failure | None) -> None:
        self._held.remove(key)
        self._directory.release(key, cause)


def in_use(key: Key) -> ParleyError:
    return ParleyError(Code.CORRELATION_ID_IN_USE, f"Another connection holds correlation ID {shown(key[1])}.")
