"""Relays a reply to an HTTP client, until it ends or the client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from typing import Any, NamedTuple

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from parley.app.tracing.record import note_outcome
from parley.engines.runtime.concurrency import first_of, together
from parley.engines.types import Failure, ParleyError

logger = logging.getLogger("parley")

MAX_UNSENT = 32  # events of one reply, if they are small


class NamedEvent(NamedTuple):
    name: str
    data: Any


class Relay(Response):
    """Sends one reply, as JSON unless it is a response already, or sends them all as server-sent events.

    The status waits for the first reply, so a refusal is the same whether or not the request streams.
    """

    def __init__(
        self,
        replies: AsyncGenerator[Any],
        events: bool,
        error_body: Callable[[Failure], Any],
        max_unsent: int = MAX_UNSENT,
    ) -> None:
        super().__init__()
        self._max_unsent = max_unsent
        self._replies = replies
        self._events = events
        self._error_body = error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await first_of(self._relay(scope, receive, send), _wait_for_disconnect(receive))

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._replies) as replies:
            first = await anext(replies)
            if not self._events:
                if not isinstance(first, Response):
                    first = Response(msgspec.json.encode(first), media_type="application/json")
                await first(scope, receive, send)
                return
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            unsent = asyncio.Queue[bytes](self._max_unsent)
            unsent.put_nowait(_event(first))
            await together([self._encode(replies, unsent), _send_all(unsent, send)])

    async def _encode(self, replies: AsyncGenerator[Any], unsent: asyncio.Queue[bytes]) -> None:
        try:
            async for reply in replies:
                await unsent.put(_event(reply))
        except ParleyError as error:
            note_outcome(error.failure.code)
            await unsent.put(_event(self._error_body(error.failure)))
        await unsent.put(b"")


class ClosingRelay(Relay):
    """Keeps what the request holds until the reply has ended."""

    def __init__(
        self, replies: AsyncGenerator[Any], events: bool, error_body: Callable[[Failure], Any], held: AsyncExitStack
    ) -> None:
        super().__init__(replies, events, error_body)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


async def chunked(parts: AsyncGenerator[bytes], headers: dict[str, str]) -> AsyncGenerator[Response]:
    """For `Relay`: one response, whose body is sent as its parts come. There must be one at least."""
    async with aclosing(parts):
        yield _Chunked(await anext(parts), parts, headers)


class _Chunked(Response):
    def __init__(self, first: bytes, rest: AsyncGenerator[bytes], headers: dict[str, str]) -> None:
        super().__init__(headers=headers)
        del self.headers["content-length"]
        self._first = first
        self._rest = rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._first, "more_body": True})
        try:
            async for part in self._rest:
                await send({"type": "http.response.body", "body": part, "more_body": True})
        except ParleyError as error:
            # Such a body has no place for an error. Without its last chunk, the client knows that it is not whole.
            note_outcome(error.failure.code)
            logger.warning("A reply was cut short: %s", error)
            return
        await send({"type": "http.response.body"})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(data: Any) -> bytes:
    if isinstance(data, NamedEvent):
        return f"event: {data.name}\n".encode() + _event(data.data)
    return b"data: " + (data if isinstance(data, bytes) else msgspec.json.encode(data)) + b"\n\n"


async def _send_all(unsent: asyncio.Queue[bytes], send: Send) -> None:
    """Sends the queue's events up to an empty one, which marks the end. Events that came together share a write."""
    more = True
    while more:
        events = [await unsent.get()]
        while not unsent.empty():
            events.append(unsent.get_nowait())
        more = bool(events[-1])
        await send({"type": "http.response.body", "body": b"".join(events), "more_body": more})
