"""What travels on the link: frames of typed MessagePack messages, each for one job."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, get_args

import msgspec
from websockets import ConnectionClosed
from websockets.asyncio.connection import Connection

from app.backend import Terms
from engines.interface import Event
from engines.speech.types import SpeechInput, SpeechRequest
from engines.text.types import TextRequest
from engines.types import Failure, Task

BEAT_SECONDS = 0.5
FRAME_BYTES = 1 << 20  # a frame takes no further message once it is this large
# Credit and admission bound what is in flight, so frames need no limit of their own.
SOCKET_OPTIONS: dict[str, Any] = {"compression": None, "max_size": None, "ping_interval": 10, "ping_timeout": 60}


@dataclass(frozen=True, slots=True)
class Ask:
    """For a lease. Workers are named by their replicas' IDs."""

    job: str
    model: str
    task: Task
    terms: Terms
    language: str | None = None
    refused_by: tuple[str, ...] = ()
    given_up: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Refusal:
    worker: str
    failure: Failure


@dataclass(frozen=True, slots=True)
class Grant:
    address: str
    secret: str = field(repr=False)
    worker: str = ""
    actor: str = ""  # Ray's name for it

    @property
    def authorization(self) -> str:
        return f"Bearer {self.secret}"

    def admits(self, authorization: str) -> bool:
        return secrets.compare_digest(authorization.encode(errors="replace"), self.authorization.encode())


@dataclass(frozen=True, slots=True)
class Cancel:
    pass


@dataclass(frozen=True, slots=True)
class Beat:
    """The compute thread has a pulse."""


@dataclass(frozen=True, slots=True)
class Evicted:
    """The job must go on elsewhere, through no fault of its own."""


@dataclass(frozen=True, slots=True)
class TrialOver:
    """The job no longer has the worker to itself."""


Order = TextRequest | SpeechRequest | SpeechInput | Cancel
Report = Event | Beat | Evicted | TrialOver

_DECODERS = {kind.__name__: msgspec.msgpack.Decoder(kind) for kind in (*get_args(Order), *get_args(Report))}
_FRAME = msgspec.msgpack.Decoder(list[tuple[str, str, msgspec.Raw]])


class Wire:
    """One end of a link. What is posted in one turn of the event loop shares a frame, and nothing waits to fill one."""

    def __init__(self, socket: Connection) -> None:
        self._socket = socket
        self._outbox: deque[msgspec.Raw] = deque()
        self._posted = asyncio.Event()

    def post(self, job: str, message: Order | Report) -> None:
        self._outbox.append(msgspec.Raw(msgspec.msgpack.encode((job, type(message).__name__, message))))
        self._posted.set()

    async def run(self, deliver: Callable[[str, Any], None]) -> None:
        """Until the link closes."""
        writer = asyncio.create_task(self._write())
        try:
            with suppress(ConnectionClosed):
                async for frame in self._socket:
                    assert isinstance(frame, bytes)
                    for job, kind, payload in _FRAME.decode(frame):
                        deliver(job, _DECODERS[kind].decode(payload))
        finally:
            writer.cancel()

    async def _write(self) -> None:
        with suppress(ConnectionClosed):
            while await self._posted.wait():
                messages, size = [], 0
                while self._outbox and size < FRAME_BYTES:
                    messages.append(self._outbox.popleft())
                    size += len(messages[-1])
                if not self._outbox:
                    self._posted.clear()
                await self._socket.send(msgspec.msgpack.encode(messages))
