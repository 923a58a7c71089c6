"""What every HTTP request and websocket passes first."""

import itertools
import re
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import quote, unquote

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from parley.app import idle
from parley.app.http.access import SCHEMES, Access
from parley.app.http.connections import Connections, Purpose
from parley.app.http.forwarding import forwarded_from_outside
from parley.app.settings import Limits
from parley.app.tracing.record import note_tenant
from parley.engines.types import Failure, ParleyError

Refuse = Callable[[Scope, Failure], Response]

_PROBES = re.compile(r"/v2/health/(live|ready)|/v2/models/.+/ready")
_OPENAIS = "openai-insecure-api-key."
_ESCAPED = "bearer-escaped"  # a subprotocol cannot hold `/`, `=` and the like, so this one's key is percent-encoded


def tenant(connection: HTTPConnection) -> str:
    return connection.scope["parley.tenant"]


def holdings(connection: HTTPConnection) -> ExitStack:
    """What the request holds. The stack is closed when its reply ends."""
    return connection.scope["parley.holdings"]


def granted_session(connection: HTTPConnection) -> dict[str, Any]:
    """What its client secret was made for, if it came with one."""
    return connection.scope.get("parley.granted_session", {})


def allow_slow_reading(connection: HTTPConnection, seconds: float) -> None:
    """Buffers on the way hold minutes of audio, so a client that reads as it plays is silent for that long."""
    connection.scope["parley.send_seconds"] = seconds


def route_path(scope: Scope) -> str:
    """Without Serve's `route_prefix`."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


class NotReadingError(Exception):
    """The client has stopped reading its reply."""


class SourceCheck:
    """Comes before everything else, on every port and for every route."""

    def __init__(self, app: ASGIApp, access: Access, refuse: Refuse) -> None:
        self._app = app
        self._access = access
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder = self._app
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            try:
                self._access.check_source(headers.get("host", ""), forwarded_from_outside(headers.items()))
            except ParleyError as error:
                responder = self._refuse(scope, error.failure)
        await responder(scope, receive, send)


class Gate:
    """Checks keys and origins, and counts connections, but for the health routes and the web page's files."""

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        connections: Connections,
        limits: Limits,
        refuse: Refuse,
        page_files: Container[str],
    ) -> None:
        self._app = app
        self._access = access
        self._connections = connections
        self._limits = limits
        self._refuse = refuse
        self._page_files = page_files

    def _is_open(self, path: str) -> bool:
        return path in self._page_files or bool(_PROBES.fullmatch(path))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_get = scope.get("method") == "GET"
        if scope["type"] == "lifespan" or (is_get and self._is_open(route_path(scope))):
            await self._app(scope, receive, send)
        elif is_get and not route_path(scope):  # the page's links are relative, so it needs its last slash
            last_segment = scope["path"].rpartition("/")[2]
            redirect = RedirectResponse(f"./{quote(last_segment)}/")
            await redirect(scope, receive, send)
        else:
            await self._guard(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        subprotocol, authorization = _offered_key(scope.get("subprotocols", []))
        held = ExitStack()
        try:
            asker = self._identify(scope, authorization)
            note_tenant(asker)
            held.enter_context(self._connections.one("http", asker, _purpose(scope)))
        except ParleyError as error:
            refusal = self._refuse(scope, error.failure)
            await refusal(scope, receive, send)
            return
        scope["parley.tenant"] = asker
        scope["parley.holdings"] = held

        async def send_in_time(message: Message) -> None:
            if subprotocol and message["type"] == "websocket.accept":
                message["subprotocol"] = subprotocol  # or a browser would close the socket
            if is_last(message):
                held.close()  # first, so that the client's next request finds its place free
            try:
                async with idle.timeout(scope.get("parley.send_seconds", self._limits.idle_seconds)):
                    await send(message)
            except TimeoutError:
                raise NotReadingError from None

        with held, suppress(NotReadingError):
            await self._app(scope, receive, send_in_time)

    def _identify(self, scope: Scope, offered: str) -> str:
        headers = Headers(scope=scope)
        if scope.get("method") not in ("GET", "HEAD"):
            self._access.check_origin(headers.get("origin"), headers.get("host", ""))
        authorization = headers.get("authorization", offered)
        is_realtime = scope["type"] == "websocket" and route_path(scope) == "/v1/realtime"
        if is_realtime and (grant := self._access.redeem(authorization)):
            scope["parley.granted_session"] = grant.session
            return grant.tenant
        return self._access.tenant(authorization, forwarded_from_outside(headers.items()))


def _purpose(scope: Scope) -> Purpose:
    if scope["type"] == "websocket":
        return "websocket"
    if scope["method"] != "POST" or route_path(scope) == "/v2/repository/index":
        return "query"
    return "inference" if scope["path"].endswith("/infer") else "work"


def is_last(message: Message) -> bool:
    if message["type"] == "http.response.body":
        return not message.get("more_body")
    return message["type"] == "websocket.close"


def _offered_key(subprotocols: list[str]) -> tuple[str, str]:
    """Browsers cannot set a websocket's headers, so they offer the two subprotocols `bearer` and the key.

    Returns the subprotocol to accept, and the key as an `Authorization` header would have it.
    """
    offered = [each.strip() for entry in subprotocols for each in entry.split(",")]
    if "realtime" in offered:  # as OpenAI's clients do it
        keys = [each.removeprefix(_OPENAIS) for each in offered if each.startswith(_OPENAIS)]
        return "realtime", f"bearer {keys[0]}" if keys else ""
    for scheme, key in itertools.pairwise(offered):
        if scheme.lower() in SCHEMES:
            return scheme, f"{scheme} {key}"
        if scheme == _ESCAPED:
            return scheme, f"bearer {unquote(key)}"
    return "", ""
