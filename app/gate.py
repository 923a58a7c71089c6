"""What every HTTP request and websocket passes first, but for the health routes and the web page's files."""

import asyncio
import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app import page
from app.access import SCHEMES, Access
from app.settings import Limits
from engines.types import Code, Failure, ParleyError

_OPEN = re.compile("|".join([r"/v2/health/(live|ready)", r"/v2/models/.+/ready", *map(re.escape, page.FILES)]))
_ESCAPED = "bearer-escaped"  # a subprotocol cannot hold `/`, `=` and the like, so this one's key is percent-encoded


def tenant(connection: HTTPConnection) -> str:
    return connection.scope["parley.tenant"]


class _NotReading(Exception):
    pass


class Gate:
    def __init__(
        self, app: ASGIApp, access: Access, limits: Limits, refuse: Callable[[str, Failure], Response]
    ) -> None:
        self._app, self._access, self._limits, self._refuse = app, access, limits, refuse
        self._connections = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] == "lifespan" or (scope.get("method") == "GET" and _OPEN.fullmatch(path)):
            await self._app(scope, receive, send)
            return
        subprotocol, authorization = _offered_key(scope.get("subprotocols", []))
        try:
            scope["parley.tenant"] = self._admit(scope, authorization)
        except ParleyError as error:
            await self._refuse(path, error.failure)(scope, receive, send)
            return

        async def send_in_time(message: Message) -> None:
            if subprotocol and message["type"] == "websocket.accept":
                message["subprotocol"] = subprotocol  # or a browser would close the socket
            try:
                async with asyncio.timeout(self._limits.idle_seconds):
                    await send(message)
            except TimeoutError:
                raise _NotReading from None

        self._connections += 1
        try:
            with suppress(_NotReading):
                await self._app(scope, receive, send_in_time)
        finally:
            self._connections -= 1

    def _admit(self, scope: Scope, offered: str) -> str:
        headers = Headers(scope=scope)
        if scope.get("method") not in ("GET", "HEAD"):
            self._access.check_origin(headers.get("origin"), headers.get("host", ""))
        asker = self._access.tenant(headers.get("authorization", offered))
        if self._connections >= self._limits.connections:
            limit = f"{self._limits.connections} connections"
            raise self._access.refusal(Code.OVERLOADED, f"The server is at its limit of {limit}.")
        return asker


def _offered_key(subprotocols: list[str]) -> tuple[str, str]:
    """Browsers cannot set a websocket's headers, so they offer the two subprotocols `bearer` and the key."""
    offered = [each.strip() for entry in subprotocols for each in entry.split(",")]
    for scheme, key in itertools.pairwise(offered):
        if scheme.lower() in SCHEMES:
            return scheme, f"{scheme} {key}"
        if scheme == _ESCAPED:
            return scheme, f"bearer {unquote(key)}"
    return "", ""
