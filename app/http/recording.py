"""Opens the record of each HTTP request and websocket, and gives the client its ID."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from parley.app.http.gate import is_last, route_path
from parley.app.tracing.record import note_outcome
from parley.app.tracing.recorder import Recorder
from parley.app.tracing.request_id import REQUEST_ID

_WEBSOCKET_HEADS = "websocket.accept", "websocket.http.response.start"
_HEADS = "http.response.start", *_WEBSOCKET_HEADS


class Recording:
    def __init__(self, app: ASGIApp, recorder: Recorder, behind_serve: bool) -> None:
        """Serve itself returns the ID, but not to a websocket."""
        self._app = app
        self._recorder = recorder
        self._heads_without_id = _WEBSOCKET_HEADS if behind_serve else _HEADS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        method = scope.get("method", "WS")
        route = route_path(scope)

        async def send_and_note(message: Message) -> None:
            if message["type"] in _HEADS:
                record.status = message.get("status")
                if message["type"] in self._heads_without_id:
                    header = REQUEST_ID.encode(), record.request_id.encode()
                    message["headers"] = [*message.get("headers", ()), header]
            elif is_last(message):
                note_outcome("done")
            await send(message)

        with self._recorder.recording(method, route, Headers(scope=scope)) as record:
            record.is_routine = method not in ("POST", "WS") or route == "/v2/repository/index"
            try:
                await self._app(scope, receive, send_and_note)
            except Exception:
                note_outcome("internal")
                if scope["type"] == "http":
                    record.status = record.status or 500  # which Starlette sends, further out
                raise
            record.is_routine |= "parley.let_in" in scope  # by the door, and its route will open another
