"""Turns away, from its head alone, a request for which there is no place.

In a burst, each refusal waits for all those before it. Most of what one costs is Serve's own work, routing, parsing and
the directory, so the door comes before these. What it cannot judge goes on to its route.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from parley.app.api.deepgram.websocket import DeepgramDialect
from parley.app.api.native.websocket import NativeDialect
from parley.app.http.frames import send_json
from parley.app.http.gate import Refuse, route_path
from parley.app.jobs.admission import Asker, Jobs
from parley.app.metrics.ingress import Metrics
from parley.app.settings import Settings
from parley.app.speech.sockets import Dialect
from parley.app.tracing.record import note_outcome
from parley.engines.types import Failure

# The routes that start a job whatever they are sent. Without a model in the path, any of the task's may be meant.
_TEXT = re.compile(r"/v2/models/(?P<model>.+?)(/versions/1)?/generate(_stream)?|/v1/(chat/)?completions|/v1/responses")
_SPEECH = re.compile(r"/v2/models/(?P<model>.+)/stream|/v1/listen")
# In a query. A resume frees a place, and no lag keeps it or a recording out.
_MAY_BE_EXEMPT = re.compile(rb"resume|recording|options|%")

# A job is counted a few turns of the loop after it has passed, so a whole burst must not pass in one.
ENTRIES_PER_TURN = 4


class _Wish(NamedTuple):
    asked: str | None  # the model's name in the path
    models: frozenset[str]  # that it may be for
    live: bool


class Door:
    def __init__(
        self, settings: Settings, jobs: Jobs, metrics: Metrics, guards: Sequence[Middleware], refuse: Refuse
    ) -> None:
        """`guards` are the middleware of the routes, outermost first, which check here too who is asking."""
        self._settings = settings
        self._jobs = jobs
        self._refusals = metrics.refusals
        self._refuse = refuse
        self._text_models = settings.names("generate")
        self._speech_models = settings.names("transcribe")
        self._entries = asyncio.Semaphore(ENTRIES_PER_TURN)
        self._waiting = Counter[tuple[str, _Wish]]()  # by tenant. Each counts against `limits.connections`
        self._guarded: ASGIApp = self._judge
        for guard, arguments, options in reversed(guards):
            self._guarded = guard(self._guarded, *arguments, **options)

    async def turns_away(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """If not, nothing has been read or sent."""
        wish = self._wish(scope)
        if wish is None:
            return False
        if not self._entries.locked() and not self._jobs.crowded:
            await self._enter()
            return False
        own_scope = {**scope, "parley.wish": wish}
        await self._guarded(own_scope, receive, send)
        return "parley.let_in" not in own_scope

    def _wish(self, scope: Scope) -> _Wish | None:
        live = scope["type"] == "websocket"
        if live and not _MAY_BE_EXEMPT.search(scope["query_string"]):
            route = _SPEECH.fullmatch(route_path(scope))
        elif scope.get("method") == "POST":
            route = _TEXT.fullmatch(route_path(scope))
        else:
            return None
        if route is None:
            return None
        names = self._speech_models if live else self._text_models
        asked = route["model"]
        models = frozenset(model for name, model in names.items() if asked in (None, name))
        return _Wish(asked, models, live) if models else None

    async def _enter(self) -> None:
        await self._entries.acquire()
        asyncio.get_running_loop().call_soon(self._entries.release)

    async def _verdict(self, tenant: str, wish: _Wish) -> Failure | None:
        """One for which those that wait leave no place is refused at once, and not after they have been admitted."""
        one_pool = len({self._settings.model(model).pool for model in wish.models}) == 1
        ahead = self._waiting[tenant, wish] if one_pool else 0
        if refusal := self._refusal(tenant, wish, ahead):
            return refusal
        self._waiting[tenant, wish] += 1
        try:
            await self._enter()
        finally:
            self._waiting[tenant, wish] -= 1
        return self._refusal(tenant, wish, 0)

    def _refusal(self, tenant: str, wish: _Wish, ahead: int) -> Failure | None:
        """Only if it is the same whichever model is meant."""
        refusals = {self._jobs.refusal(Asker(tenant, model, wish.live), ahead) for model in wish.models}
        return refusals.pop() if len(refusals) == 1 else None

    async def _judge(self, scope: Scope, receive: Receive, send: Send) -> None:
        wish: _Wish = scope["parley.wish"]
        refusal = await self._verdict(scope["parley.tenant"], wish)
        if refusal is None:
            scope["parley.let_in"] = True
            return
        self._refusals.labels(min(wish.models) if len(wish.models) == 1 else "", refusal.code).inc()
        note_outcome(refusal.code)
        if wish.live:
            websocket = WebSocket(scope, receive, send)
            await _refuse_socket(websocket, self._dialect(websocket, wish.asked), refusal)
        else:
            await self._refuse(scope, refusal)(scope, receive, send)

    def _dialect(self, websocket: WebSocket, asked: str | None) -> Dialect:
        if asked is None:
            return DeepgramDialect(self._settings, websocket)
        return NativeDialect(self._settings, websocket, asked)


async def _refuse_socket(websocket: WebSocket, dialect: Dialect, refusal: Failure) -> None:
    with suppress(WebSocketDisconnect):
        await websocket.accept()
        await send_json(websocket, *dialect.tell(0, refusal))
        await websocket.close(dialect.close_code(refusal))
