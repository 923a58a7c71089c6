"""What the HTTP protocols share: reading a body, and relaying a reply until it ends or its client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec
import pydantic_core
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from app.options import MOST_KEYS, invalid
from app.settings import Limits
from engines.types import Code, Failure, ParleyError

STATUS = {
    Code.UNKNOWN_MODEL: 404,
    Code.IDLE_TIMEOUT: 408,
    Code.TOO_LARGE: 413,
    Code.OVERLOADED: 429,
    Code.INTERNAL: 500,
    Code.UNAVAILABLE: 503,
}


def status_of(failure: Failure) -> int:
    return STATUS.get(failure.code, 400)


async def read_json(request: Request, limits: Limits) -> dict[str, Any]:
    """The body as a JSON object, whatever its Content-Type says."""
    body, most = bytearray(), limits.body_mb * 2**20
    try:
        async with asyncio.timeout(limits.idle_seconds):
            async for part in request.stream():
                body += part
                if max(len(body), int(request.headers.get("content-length", 0))) > most:
                    raise ParleyError(Code.TOO_LARGE, f"The body is larger than the limit of {limits.body_mb:g} MiB.")
    except TimeoutError:
        raise ParleyError(Code.IDLE_TIMEOUT, f"The body did not arrive within {limits.idle_seconds:g} s.") from None
    try:
        data = pydantic_core.from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise invalid(f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(data, dict):
        raise invalid("The body must be a JSON object.")
    if len(data) > MOST_KEYS:
        raise invalid(f"The body has {len(data)} keys, and the limit is {MOST_KEYS}.")
    return data


class Relay(Response):
    """Sends replies as one JSON body or as server-sent events.

    The status waits for the first reply, so a refusal is the same whether or not the request streams.
    """

    def __init__(self, replies: AsyncGenerator[Any], events: bool, error_body: Callable[[Failure], Any]) -> None:
        super().__init__()
        self._replies, self._events, self._error_body = replies, events, error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        relaying, watching = asyncio.create_task(self._relay(scope, receive, send)), asyncio.create_task(disconnect())
        try:
            await asyncio.wait([relaying, watching], return_when=asyncio.FIRST_COMPLETED)
            if relaying.done():
                relaying.result()
        finally:
            relaying.cancel()
            watching.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_event(data: Any) -> None:
            payload = data if isinstance(data, bytes) else msgspec.json.encode(data)
            await send({"type": "http.response.body", "body": b"data: " + payload + b"\n\n", "more_body": True})

        async with aclosing(self._replies) as replies:
            first = await anext(replies)
            if not self._events:
                await Response(msgspec.json.encode(first), media_type="application/json")(scope, receive, send)
                return
            headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_event(first)
            try:
                async for reply in replies:
                    await send_event(reply)
            except ParleyError as error:
                await send_event(self._error_body(error.failure))
            await send({"type": "http.response.body", "body": b""})
