"""A speech websocket from its upgrade to its close, whatever protocol it speaks."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable

from fastapi import WebSocket, WebSocketDisconnect

from parley.app import idle
from parley.app.http.frames import read_json, receive_frame, send_json
from parley.app.options.validation import invalid, shown
from parley.app.settings import Limits
from parley.app.speech.channels import Channels, Checkpoints
from parley.app.speech.decoders import Decoders
from parley.app.speech.intake import Intake
from parley.app.speech.sequences import SequenceEvent, Sequences
from parley.app.speech.shortcut import shortcut_of
from parley.app.tracing.record import note_outcome
from parley.engines.runtime.concurrency import first_of
from parley.engines.speech.types import Done, SpeechRequest
from parley.engines.types import Code, Failure, ParleyError

Control = Literal["flush", "end", "keepalive", "configure"]
Messages = Iterable[dict[str, Any]]


class Opening(NamedTuple):
    """What a connection asks for."""

    request: SpeechRequest
    checkpoints: Checkpoints  # one for each channel that is heard apart
    never_raw: bool = False  # the audio is taken for a container, whatever its first bytes


class Dialect(Protocol):
    """Translates between one connection's protocol and Parley's request and events."""

    controls: ClassVar[Mapping[str, Control]]  # by the `type` of a text frame
    empty_frame_ends: ClassVar[bool]
    options_follow: bool  # in a first message, since many proxies allow a request line only 8 KB

    def opening(self, options: dict[str, Any] | None = None) -> Opening:
        """Raises ParleyError."""

    def greet(self, channels: Channels) -> Messages:
        """The first messages, once the connection is admitted. Its audio may not have begun."""

    def tell(self, channel: int, event: SequenceEvent) -> Messages:
        """The messages for an event. A failure can also come in place of the greeting."""

    def close_code(self, ending: Done | Failure) -> int: ...


@runtime_checkable
class Configurable(Protocol):
    """A dialect that has the control `configure`."""

    def configure(self, message: dict[str, Any], channels: Channels, begun: bool) -> Messages:
        """Its answer. `begun` says whether audio, a flush or the end has come."""


class Sockets:
    def __init__(self, sequences: Sequences, decoders: Decoders, limits: Limits) -> None:
        self._sequences = sequences
        self._decoders = decoders
        self._limits = limits

    async def attend(self, websocket: WebSocket, dialect: Dialect) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            await websocket.accept()
            try:
                ending = await self._converse(websocket, dialect)
            except ParleyError as error:
                ending = error.failure
            note_outcome(ending.code if isinstance(ending, Failure) else "done")
            await send_json(websocket, *dialect.tell(0, ending))
            await websocket.close(dialect.close_code(ending))

    async def _converse(self, websocket: WebSocket, dialect: Dialect) -> Done | Failure:
        """The socket is read from the start, also while no worker has been found: Serve's own queue has no bound."""
        options = await self._read_options(websocket) if dialect.options_follow else None
        request, checkpoints, never_raw = dialect.opening(options)
        with (
            contextlib.closing(await Channels.hold(self._sequences, request, checkpoints)) as channels,
            contextlib.closing(Intake(channels, self._decoders, self._sequences.disk, never_raw)) as intake,
        ):
            listener = _Listener(websocket, dialect, channels, intake, self._limits)
            return await first_of(self._send_events(websocket, dialect, channels), listener.run())

    async def _send_events(self, websocket: WebSocket, dialect: Dialect, channels: Channels) -> Done | Failure:
        """All but the ending, which is returned."""
        await channels.admit()
        await send_json(websocket, *dialect.greet(channels))
        while True:
            channel, event = await channels.receive()
            if isinstance(event, Done | Failure):
                return event
            await send_json(websocket, *dialect.tell(channel, event))

    async def _read_options(self, websocket: WebSocket) -> dict[str, Any]:
        try:
            async with idle.timeout(self._limits.idle_seconds):
                frame = await receive_frame(websocket)
        except TimeoutError:
            raise _idle_timeout(self._limits) from None
        shortcut_of(websocket.scope).count_handled()
        options = read_json(frame) if isinstance(frame, str) else {}
        if options.pop("type", None) != "options":
            raise invalid('With options=message, the first frame should be the text {"type": "options", ...}.')
        return options


class _Listener:
    """Reads a client's frames."""

    def __init__(
        self, websocket: WebSocket, dialect: Dialect, channels: Channels, intake: Intake, limits: Limits
    ) -> None:
        self._websocket = websocket
        self._dialect = dialect
        self._channels = channels
        self._intake = intake
        self._limits = limits
        self._begun = False
        self._lagged = False

    async def run(self) -> Failure:
        """It ends only by raising."""
        self._idle = idle.Timer(self._limits.idle_seconds, self._expire)
        shortcut = shortcut_of(self._websocket.scope)
        shortcut.open(self._take_audio)
        try:
            while True:
                frame = await receive_frame(self._websocket)
                if isinstance(frame, str):
                    await self._take_text(frame)
                else:
                    self._take_audio(frame)
                shortcut.count_handled()
        finally:
            shortcut.close()
            self._idle.cancel()

    def _take_audio(self, audio: bytes) -> None:
        self._idle.restart()
        try:
            self._feed(audio)
        except ParleyError as error:
            self._intake.end(error.failure)

    async def _take_text(self, text: str) -> None:
        self._idle.restart()
        try:
            await self._obey(text)
        except ParleyError as error:
            self._intake.end(error.failure)

    def _feed(self, audio: bytes) -> None:
        limit = self._limits.frame_mb
        if len(audio) > limit * 2**20:
            raise ParleyError(Code.TOO_LARGE, f"A frame of {len(audio)} bytes is over the limit of {limit:g} MiB.")
        self._begun = True
        if not audio and self._dialect.empty_frame_ends:
            self._intake.end()
        else:
            self._intake.feed(audio)

    async def _obey(self, text: str) -> None:
        message = read_json(text)
        controls = self._dialect.controls
        match controls.get(str(message.get("type"))):
            case "flush":
                self._begun = True
                self._intake.flush()
            case "end":
                self._begun = True
                self._intake.end()
            case "configure" if isinstance(self._dialect, Configurable):
                await send_json(self._websocket, *self._dialect.configure(message, self._channels, self._begun))
            case None:
                expected = f'Text frames are {{"type": ...}} with one of {", ".join(controls)}'
                raise invalid(f"Unknown control message {shown(text)}. {expected}; audio goes in binary frames.")

    def _expire(self) -> None:
        # After a lag the client gets one whole period again, from when we caught up at the earliest.
        if not self._intake.lagging and not self._lagged:
            self._intake.end(_idle_timeout(self._limits).failure)
        self._lagged = self._intake.lagging
        self._idle.restart()


def _idle_timeout(limits: Limits) -> ParleyError:
    return ParleyError(Code.IDLE_TIMEOUT, f"Nothing arrived for {limits.idle_seconds:g} s.")
