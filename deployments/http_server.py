"""How connections are accepted, and what one may do before its request. Serve starts uvicorn with no such settings."""

import asyncio
import socket
import uuid
from typing import Any

import uvicorn
import websockets.http11
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from parley.app.tracing.request_id import REQUEST_ID, usable_id

ACCEPTS_PER_TURN = 32  # of the event loop

# A request's head is its line and its headers.
HEAD_SECONDS = 10
MAX_HEAD_BYTES = 64 * 1024
BAD_HEAD = (
    f"The request is not valid HTTP, or its line and headers are over {MAX_HEAD_BYTES // 1024} KiB. "
    "Send long options in the body, or in a websocket's first message."
)
_REQUEST_ID = REQUEST_ID.encode()


def configure_uvicorn() -> None:
    """For every server that this process starts from now on."""
    uvicorn.Config = _Config  # type: ignore[misc]
    uvicorn.Server = _Server  # type: ignore[misc]
    websockets.http11.MAX_LINE_LENGTH = MAX_HEAD_BYTES


def use_websocket_protocol(protocol: type[asyncio.Protocol]) -> None:
    """Likewise."""
    _Config.websocket_protocol = protocol


class _Config(uvicorn.Config):
    websocket_protocol: type[asyncio.Protocol] | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Compression saves little on audio, and one read of compressed silence unpacks to hundreds of megabytes.
        options["ws_per_message_deflate"] = False
        options["http"] = _BoundedHeads
        if self.websocket_protocol:
            options["ws"] = self.websocket_protocol
        super().__init__(*arguments, **options)


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvloop accepts one connection a turn from each listener, so a busy loop would leave a burst unseen."""
        if sockets:  # in place, since uvicorn closes what is in this list
            sockets += [each.dup() for each in sockets for _ in range(ACCEPTS_PER_TURN - 1)]
        await super().startup(sockets)


class _BoundedHeads(HttpToolsProtocol):
    """uvicorn itself waits for a head for ever, and keeps all of it."""

    _head_timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # of a head that is on its way

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_head_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._start_head_timer()
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(BAD_HEAD)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._stop_head_timer()
        self._head_bytes = None
        header_bytes = sum(len(name) + len(value) for name, value in self.headers)
        if len(self.url) + header_bytes > MAX_HEAD_BYTES:
            raise ValueError(BAD_HEAD)  # which stops the parser, and ends in `send_400_response`
        self._make_request_id_usable()
        super().on_headers_complete()

    def _make_request_id_usable(self) -> None:
        """Serve returns it as it stands here, and fails on one that is not UTF-8."""
        for index, (name, value) in enumerate(self.headers):
            if name == _REQUEST_ID:
                self.headers[index] = name, (usable_id(value) or str(uuid.uuid4())).encode()

    def send_400_response(self, _message: str) -> None:
        super().send_400_response(BAD_HEAD)

    def _start_head_timer(self) -> None:
        if self._head_timer is None:
            self._head_timer = self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _stop_head_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None
