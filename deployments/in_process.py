"""Carries httpx's requests to an ASGI application in the same process.

httpx's own `ASGITransport` will not do: it holds a reply back until its end.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

import httpx
from starlette.types import ASGIApp, Message

logger = logging.getLogger("parley")


class StreamingTransport(httpx.AsyncBaseTransport):
    def __init__(self, app: ASGIApp, headers: Callable[[], dict[str, str]] = dict) -> None:
        """`headers` gives those to add, in the task that makes the request."""
        self._app = app
        self._headers = headers

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request.headers.update(self._headers())
        exchange = _Exchange(self._app, request)
        try:
            start = await exchange.next_message()
        except BaseException:
            await exchange.aclose()
            raise
        return httpx.Response(start["status"], headers=start.get("headers"), stream=exchange)


class _Exchange(httpx.AsyncByteStream):
    """One request, and the body of its reply. To close it is to leave, as a client does."""

    def __init__(self, app: ASGIApp, request: httpx.Request) -> None:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        self._body: AsyncIterator[bytes] | None = aiter(request.stream)
        self._messages = asyncio.Queue[Message | None](1)  # None once the application has returned
        self._left = asyncio.Event()
        self._is_whole = False
        self._running = asyncio.create_task(self._run(app, request))

    async def next_message(self) -> Message:
        message = await self._messages.get()
        if message is None:
            raise httpx.RemoteProtocolError("the reply was cut short")
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self._is_whole:
            message = await self.next_message()
            self._is_whole = not message.get("more_body")
            yield message.get("body", b"")

    async def aclose(self) -> None:
        self._left.set()
        if not self._is_whole:
            self._running.cancel()

    async def _run(self, app: ASGIApp, request: httpx.Request) -> None:
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": request.url.scheme,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        try:
            await app(scope, self._receive, self._messages.put)
        except Exception:
            logger.exception("A call through the handle failed")
        if not self._left.is_set():
            await self._messages.put(None)

    async def _receive(self) -> Message:
        if self._body is None:
            await self._left.wait()
            return {"type": "http.disconnect"}
        await asyncio.sleep(0)  # or a large recording would hold the event loop
        part = await anext(self._body, None)
        if part is None:
            self._body = None
        return {"type": "http.request", "body": part or b"", "more_body": part is not None}
