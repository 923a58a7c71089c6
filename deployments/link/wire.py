"""What travels on the link: frames of typed MessagePack messages, each for one job."""

import asyncio
import gc
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from websockets import ConnectionClosed
from websockets.asyncio.connection import Connection

from parley.app.backend import Event, Input, Leaving, Terms, Work
from parley.app.tasks import TASKS
from parley.engines.types import Code, Failure

# Raise it with any change to what travels on the link, the tasks' own types included. A new task needs no change.
LINK_VERSION = 6
VERSION_HEADER = "Parley-Link-Version"  # both ends send it as the websocket opens. Parley's first release sends none

HEARTBEAT_SECONDS = 0.5
FRAME_BYTES = 256 << 10  # a frame takes no further small message once it is this large
SMALL_BYTES = 32 << 10  # a larger message gives way to those of other jobs
PIECE_BYTES = 256 << 10  # and a frame carries no more of it than this
# Credit and admission bound what is in flight, so frames need no limit of their own.
SOCKET_OPTIONS: dict[str, Any] = {"compression": None, "max_size": None, "ping_interval": 10, "ping_timeout": 60}

NOT_NOW = Failure(Code.UNAVAILABLE, "This worker cannot take the work now.")
NOT_HERE = Failure(Code.UNAVAILABLE, "This worker is draining, or does not have the model.")
IN_QUARANTINE = Failure(Code.UNAVAILABLE, "This worker runs only suspects now.")
NO_ROOM_FOR_BACKGROUND = Failure(Code.OVERLOADED, "The server keeps its last places for requests that are not `flex`.")
OTHER_WEIGHTS = Failure(
    Code.UNAVAILABLE,
    "The model was updated, and no worker has the weights that this work began on. Send it again to use the new ones.",
)
OTHER_VERSION = Failure(
    Code.UNAVAILABLE,
    "The server is being updated, and this ingress and the workers run different versions of Parley. Try again.",
)


@dataclass(frozen=True, slots=True)
class Grant:
    """Where a process listens, and its secret. Its fields must never change, since it comes before the versions."""

    address: str
    secret: str = field(repr=False)
    worker: str = ""  # its replica's ID
    actor: str = ""  # Ray's name for it

    @property
    def authorization(self) -> str:
        return f"Bearer {self.secret}"

    def admits(self, authorization: str) -> bool:
        return secrets.compare_digest(authorization.encode(errors="replace"), self.authorization.encode())


@dataclass(frozen=True, slots=True)
class Ask:
    """For a place, which is kept until the job ends. The answer is `Admitted` or a `Failure`."""

    model: str
    task: str
    terms: Terms
    language: str | None = None
    tenant: str = ""
    weights: str | None = None  # that the model must have
    max_group_size: int = 1  # in quarantine
    live: bool = False  # an engine that lags does not take it as new work
    background: bool = False  # it gets none of the last places
    patient: bool = False  # it waits for a quarantine to end
    key_count: int = 0  # among which places are shared. A worker is not told the keys, and so outlives their changes


@dataclass(frozen=True, slots=True)
class Admitted:
    weights: str  # of the model that was asked for
    group_size: int | None  # if the job is in quarantine
    jobs_of_others: int  # as in a heartbeat


@dataclass(frozen=True, slots=True)
class Cancel:
    pass


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """The compute thread is not stuck. One also comes as the link opens."""

    jobs_of_others: int  # that the worker holds for other ingresses


@dataclass(frozen=True, slots=True)
class Evicted:
    """The job must go on elsewhere, through no fault of its own."""


@dataclass(frozen=True, slots=True)
class Broken:
    """The model has stopped working under this job, which counts as the worker's death."""


@dataclass(frozen=True, slots=True)
class QuarantineOver:
    """The job has left its group of suspects, and goes on as any other."""


@dataclass(frozen=True, slots=True)
class _Piece:
    """Of a large message, as it would stand in a frame."""

    data: bytes
    last: bool


Order = Ask | Work | Input | Cancel  # from the ingress
Report = Admitted | Event | Heartbeat | Evicted | Broken | Leaving | QuarantineOver  # from the worker


def _name_types() -> dict[type, str]:
    """What each type of message is called in a frame. Two tasks may each have a `Done`, so theirs are qualified."""
    own = Ask, Admitted, Cancel, Failure, Heartbeat, Evicted, Broken, Leaving, QuarantineOver, _Piece
    names: dict[type, str] = {kind: kind.__name__ for kind in own}
    for task in TASKS.values():
        for kind in (task.request_type, *task.input_types, *task.event_types):
            names.setdefault(kind, f"{task.name}.{kind.__name__}")
    return names


TYPE_NAMES = _name_types()
_DECODERS: dict[str, msgspec.msgpack.Decoder[Any]] = {
    name: msgspec.msgpack.Decoder(kind) for kind, name in TYPE_NAMES.items()
}
_MESSAGE = msgspec.msgpack.Decoder(tuple[str, str, msgspec.Raw])
_FRAME = msgspec.msgpack.Decoder(list[tuple[str, str, msgspec.Raw]])


class Wire:
    """One end of a link. What is posted in one turn of the event loop shares a frame, and nothing waits to fill one.

    Each job's messages keep their order. Between jobs, small ones go first, and then the large one with the least left.
    """

    def __init__(self, socket: Connection) -> None:
        self._socket = socket
        self._small: deque[msgspec.Raw] = deque()
        self._large: dict[str, deque[memoryview]] = {}  # by job: a large message, and all that was posted after it
        self._arriving: dict[str, bytearray] = defaultdict(bytearray)
        self._posted = asyncio.Event()

    def post(self, job: str, message: Order | Report) -> None:
        data = _encode(job, message)
        if len(data) > SMALL_BYTES or job in self._large:
            self._large.setdefault(job, deque()).append(memoryview(data))
        else:
            self._small.append(msgspec.Raw(data))
        self._posted.set()

    async def run(self, deliver: Callable[[str, Any], None], failed: Callable[[str, Exception], None]) -> None:
        """Until the link closes. If a job's message cannot be read or delivered, that goes to `failed`."""
        writer = asyncio.create_task(self._write())
        try:
            with suppress(ConnectionClosed):
                async for frame in self._socket:
                    assert isinstance(frame, bytes)
                    for job, kind, payload in _FRAME.decode(frame):
                        try:
                            self._read(job, kind, payload, deliver)
                        except Exception as error:
                            failed(job, error)
                    if len(frame) > SMALL_BYTES:
                        await asyncio.sleep(0)  # frames that have already arrived are read without a pause
        finally:
            writer.cancel()

    def _read(self, job: str, kind: str, payload: msgspec.Raw, deliver: Callable[[str, Any], None]) -> None:
        message = _DECODERS[kind].decode(payload)
        if not isinstance(message, _Piece):
            deliver(job, message)
            return
        self._arriving[job] += message.data
        if message.last:
            with _collector_paused():
                self._read(*_MESSAGE.decode(self._arriving.pop(job)), deliver)

    async def flush(self) -> None:
        """Sends all that has been posted, unless the link closes first."""
        with suppress(ConnectionClosed):
            while self._small or self._large:
                await self._socket.send(msgspec.msgpack.encode(self._next_frame()))
                if self._small or self._large:
                    await asyncio.sleep(0)  # sending pauses only when the socket is full

    async def _write(self) -> None:
        while await self._posted.wait():
            self._posted.clear()
            await self.flush()

    def _next_frame(self) -> list[msgspec.Raw]:
        messages = []
        size = 0
        while self._small and size < FRAME_BYTES:
            messages.append(self._small.popleft())
            size += len(messages[-1])
        # A job's small messages that came before its large one must not be overtaken.
        if self._large and not self._small:
            messages.append(self._next_piece())
        return messages

    def _next_piece(self) -> msgspec.Raw:
        job = min(self._large, key=lambda job: len(self._large[job][0]))
        waiting = self._large[job]
        data = waiting.popleft()
        rest = data[PIECE_BYTES:]
        if rest:
            waiting.appendleft(rest)
        piece = _Piece(bytes(data[:PIECE_BYTES]), last=not rest)
        if piece.last:
            while waiting and len(waiting[0]) <= SMALL_BYTES:
                self._small.append(msgspec.Raw(waiting.popleft()))
        if not waiting:
            del self._large[job]
        return msgspec.Raw(_encode(job, piece))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """It would go over a large message's objects again and again while they are made, which doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _encode(job: str, message: Order | Report | _Piece) -> bytes:
    return msgspec.msgpack.encode((job, TYPE_NAMES[type(message)], message))
